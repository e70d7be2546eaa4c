"""Run as a script, this file holds the LBP, HOG and chi-square kernels to their twins in the interpreter."""

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.feature import local_binary_pattern

from earsweep.core.ops import choose_op, load_kernel
from earsweep.features import handcrafted
from earsweep.features.handcrafted import block_axis, cell_axis
from earsweep.scoring.backend import chi_square_backend
from earsweep_kernels.cells import lbp_codes, uniform_bins
from earsweep_kernels.chi_square import chi_square_torch
from earsweep_kernels.segment_max import segment_max_torch
from earsweep_kernels.segment_max_numba import segment_max_numba
from tests.support import python


def noise(size, levels=256, count=2):
    return np.random.default_rng(size).integers(levels, size=(count, size, size, 3), dtype=np.uint8)


def check_cells(form, device="cpu"):
    for name in ("lbp", "hog"):
        op, twin = load_kernel(f"cells_{form}.{name}_{form}"), load_kernel(f"cells.{name}_torch")
        for size, levels, axis in ((19, 256, cell_axis(19)[::3]), (41, 3, block_axis(41, 4, 0)[2:5])):
            pixels = torch.tensor(noise(size, levels))
            found = op(pixels.to(device), axis.to(device)).cpu()
            torch.testing.assert_close(found, twin(pixels, axis), rtol=1e-4, atol=1e-3)
    check_flat(load_kernel(f"cells_{form}.lbp_{form}"), device)


def check_flat(op, device="cpu"):
    flat = torch.tensor([0, 1, 77, 255], dtype=torch.uint8)[:, None, None, None].expand(-1, 16, 16, 3)
    votes = op(flat.to(device), torch.ones(1, 16, device=device)).cpu()[:, 0, 0]
    assert (votes[:, 57] == 14 * 14).all() and (votes.sum(1) == 14 * 14).all()  # 57 is the code 255


def check_chi_square(op, device="cpu"):
    wide = torch.randn(140, 45, generator=torch.Generator().manual_seed(0)).relu().to(device)
    for a, b in ((wide[:70, :37], wide[70:75, :37]), (wide[:35], wide[:35]), (wide[:1, :1], wide[3:, :1])):
        p, q = a.cpu().double().numpy()[:, None], b.cpu().double().numpy()
        expected = -((p - q) ** 2 / np.where(p + q > 0, p + q, 1)).sum(2)
        padded = torch.full((len(a), len(b) + 3), 7.0, device=device)
        op(a, b, padded[:, : len(b)], False)
        op(a, b, padded[:, : len(b)], True)
        np.testing.assert_allclose(padded[:, : len(b)].cpu(), 2 * expected, rtol=1e-5)
        assert (padded[:, len(b) :] == 7).all()


def test_lbp_codes_agree_with_scikit_image_away_from_ties():
    pixels = noise(96, count=1)
    grey = np.asarray(Image.fromarray(pixels[0]).convert("L"))
    theirs = local_binary_pattern(grey, 8, 1)[1:-1, 1:-1]
    # scikit-image rounds its sampling points, so a sample within 0.01 of the centre counts as a tie.
    rise, tied = np.lib.stride_tricks.sliding_window_view(grey.astype(float), (3, 3)), False
    rise = rise - rise[..., 1:2, 1:2]
    for y, x in ((0, 0), (0, 2), (2, 0), (2, 2)):
        tied |= abs(rise[..., y, x] / 2 + (0.5**0.5 - 0.5) * (rise[..., y, 1] + rise[..., 1, x])) < 0.01
    assert tied.mean() < 0.01
    np.testing.assert_array_equal(lbp_codes(torch.tensor(pixels))[0].numpy()[~tied], theirs[~tied])
    assert len(uniform_bins(torch.device("cpu")).unique()) == 59


def test_lbp_follows_its_definition(device):
    pixels, expected = torch.tensor(noise(24, count=1)), np.zeros((10, 10, 59))
    bins = uniform_bins(torch.device("cpu"))[lbp_codes(pixels)[0]].numpy()
    for (y, x), code in np.ndenumerate(bins):
        (row, down), (column, across) = (divmod((place + 1.5) / 3 + 0.5, 1) for place in (y, x))
        expected[int(row) : int(row) + 2, int(column) : int(column) + 2, code] += np.outer(
            [1 - down, down], [1 - across, across]
        )
    expected = expected[1:-1, 1:-1]
    expected /= np.linalg.norm(expected, axis=2, keepdims=True)
    np.testing.assert_allclose(handcrafted.lbp(pixels.to(device))[0].cpu(), expected, atol=1e-5)


@pytest.mark.parametrize(("block", "overlap"), [(2, 1), (1, 0), (4, 2)])
def test_hog_follows_its_definition(device, block, overlap):
    pixels = noise(16, count=1)
    padded = np.pad(pixels[0].astype(float), ((1, 1), (1, 1), (0, 0)), "edge")
    right, up = padded[1:-1, 2:] - padded[1:-1, :-2], padded[:-2, 1:-1] - padded[2:, 1:-1]
    found = handcrafted.hog(torch.tensor(pixels, device=device), block, overlap)[0].cpu().numpy()
    for row, column in ((0, 0), (1, len(found) - 1)):
        votes, side = np.zeros((block + 2, block + 2, 9)), 2 * block
        for y, x in np.ndindex(side, side):
            at = (2 * row * (block - overlap) + y, 2 * column * (block - overlap) + x)
            colour = np.argmax(right[at] ** 2 + up[at] ** 2)
            low, share = divmod((np.degrees(np.arctan2(up[at][colour], right[at][colour])) - 20) / 40, 1)
            bell = np.exp(-((y + 0.5 - block) ** 2 + (x + 0.5 - block) ** 2) / (2 * (side / 2) ** 2))
            (i, down), (j, across) = (divmod((place + 0.5) / 2 + 0.5, 1) for place in (y, x))
            spread = (
                np.outer([1 - down, down], [1 - across, across])
                * bell
                * np.hypot(up[at][colour], right[at][colour])
            )
            for k, part in ((low, 1 - share), (low + 1, share)):
                votes[int(i) : int(i) + 2, int(j) : int(j) + 2, int(k) % 9] += spread * part
        vector = votes[1:-1, 1:-1].ravel()
        vector = np.minimum(vector / np.linalg.norm(vector), 0.2)
        np.testing.assert_allclose(found[row, column], vector / np.linalg.norm(vector), atol=1e-5)


def test_cpu_forms_match_their_twins():
    check_cells("numba")
    check_flat(load_kernel("cells.lbp_torch"))
    check_chi_square(chi_square_torch)
    check_chi_square(load_kernel("chi_square_numba.chi_square_numba"))


@pytest.mark.parametrize("axis", [0, 1])
def test_segment_max_matches_its_twin(device, axis):
    scores, edges = torch.randn(9, 12)[:, :9], np.array([0, 1, 5, 9])
    scores[0] = scores[:, 0] = -torch.inf
    assert torch.equal(
        segment_max_torch(scores.to(device), edges, axis).cpu(), segment_max_numba(scores, edges, axis)
    )


@pytest.mark.gpu
def test_the_twins_run_on_a_gpu():
    gpu = torch.device("cuda:0")
    pixels, axis = torch.tensor(noise(16)), cell_axis(16)
    for twin in (load_kernel("cells.lbp_torch"), load_kernel("cells.hog_torch")):
        torch.testing.assert_close(twin(pixels.to(gpu), axis.to(gpu)).cpu(), twin(pixels, axis))
    check_chi_square(chi_square_torch, gpu)


def test_kernels_match_their_twins_in_the_interpreter():
    pytest.importorskip("triton")
    done = python(__file__, env={"TRITON_INTERPRET": "1"})
    assert done.stdout.strip() == "equal", done.stdout + done.stderr


@pytest.mark.gpu
def test_kernels_match_their_twins_on_the_gpu_and_are_chosen():
    gpu = torch.device("cuda:0")
    check_cells("triton", gpu)
    check_chi_square(chi_square_backend(gpu).product, gpu)
    chosen = [
        choose_op("lbp", gpu),
        choose_op("hog", gpu),
        chi_square_backend(gpu).product,
    ]
    assert [op.__name__ for op in chosen] == ["lbp_triton", "hog_triton", "chi_square_triton"]


if __name__ == "__main__":
    check_cells("triton")
    check_chi_square(load_kernel("chi_square_triton.chi_square_triton"))
    print("equal")
