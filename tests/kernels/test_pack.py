import numpy as np
import pytest
import torch

from earsweep_kernels import pack_numba
from earsweep_kernels.pack import pack_torch
from tests.kernels import pack_cases
from tests.support import python


@pytest.mark.parametrize("scale", [1, 1e-25, 1e-42, 1e30])
def test_twin_gives_unit_slices_at_any_magnitude(scale):
    slices = (torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0)).double() * scale).float()
    out, lengths = torch.empty(3, 20), torch.empty(3, 4)
    pack_torch(slices, out, lengths)
    np.testing.assert_allclose(lengths, slices.double().norm(dim=2), rtol=1e-6, atol=2e-45)
    exact = slices.double() / slices.double().norm(dim=2, keepdim=True)
    np.testing.assert_allclose(out, exact.flatten(1), atol=1e-6)


def test_twin_keeps_dead_slices_at_zero_and_faults_as_nan():
    out = torch.empty(1, 6, dtype=torch.float16)
    pack_torch(torch.tensor([[[0, 0], [3, -4], [torch.inf, 1]]], dtype=torch.float16), out)
    np.testing.assert_allclose(out[0, :4], [0, 0, 0.6, -0.8], atol=1e-3)
    assert out[0, 4:].isnan().any()


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="expected"):
        pack_torch(torch.ones(2, 3, 4), torch.empty(2, 11))


def test_the_cpu_pack_matches_its_twin(monkeypatch):
    monkeypatch.setattr(pack_numba, "MIN_VALUES", 0)
    slices = torch.randn(3, 37, 70)
    slices[:, 0], slices[0, 1, 0], slices[1, 1, 0] = 0, torch.inf, torch.nan
    slices[:, 2] *= 1e-40
    for arranged in (slices, slices.mT.contiguous().mT, slices[:, 1:, :5]):
        ours, twin = torch.empty(2, 3, arranged[0].numel() + 3)[..., 3:]
        lengths = torch.empty(2, *arranged.shape[:2])
        pack_numba.pack_numba(arranged, ours, lengths[0])
        pack_torch(arranged, twin, lengths[1])
        torch.testing.assert_close(*lengths.nan_to_num(torch.inf, torch.inf), rtol=1e-5, atol=1e-44)
        torch.testing.assert_close(ours, twin, equal_nan=True)
        pack_numba.pack_across(arranged, ours)
        torch.testing.assert_close(
            ours.unflatten(1, arranged.shape[:0:-1]).mT.flatten(1), twin, equal_nan=True
        )


@pytest.mark.parametrize("rows", [1, 5])
def test_the_cpu_centring_matches_its_twin(rows):
    templates, mean = torch.randn(rows, 70), torch.randn(70)
    templates[0] = mean
    twin = torch.empty_like(templates)
    pack_torch((templates - mean)[:, None], twin)
    pack_numba.centre_numba(templates, mean)
    torch.testing.assert_close(templates, twin)


def test_kernel_matches_twin_in_the_interpreter():
    pytest.importorskip("triton")
    done = python(pack_cases.__file__, env={"TRITON_INTERPRET": "1"})
    assert done.stdout.strip() == "42 cases agree", done.stderr


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_kernel_matches_twin_on_the_gpu():
    assert pack_cases.check_against_twin("cuda") == 42


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_kernel_reaches_past_two_to_the_31_values():
    from earsweep_kernels.pack_triton import pack_triton

    slices, twin = torch.randn(3, 8, 49, device="cuda"), torch.empty(3, 392, device="cuda").half()
    out = torch.empty(3, 2**30 + 8, dtype=torch.float16, device="cuda")[:, :392]
    pack_triton(slices, out)
    pack_torch(slices, twin)
    torch.testing.assert_close(out, twin)
