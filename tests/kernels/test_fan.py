"""Run as a script, this file holds the kernel to its twin and to OpenCV in Triton's interpreter."""

import numpy as np
import pytest
import torch

from bench.speed.fan import opencv_canvas
from earsweep.alignment.geometry import fan
from earsweep.core.ops import choose_op
from earsweep_kernels.fan import fan_kornia
from tests.support import coordinates, oval, python


def largest_gaps(warp, device="cpu"):
    """From the twin on noise and on a ramp, and from OpenCV on the ramp. One fan leaves the frame."""
    noise = np.random.default_rng(0).integers(256, size=(100, 120, 3), dtype=np.uint8)
    images = np.stack([coordinates(120, 100), coordinates(120, 100), noise])
    fans = np.stack([fan(oval()), fan(oval(turn=-1)) * 1.5 - 30, fan(oval()) * 0.8])
    ours = (
        warp(torch.tensor(images, device=device), torch.tensor(fans, device=device)).cpu().numpy().astype(int)
    )
    twin = fan_kornia(torch.tensor(images), torch.tensor(fans)).numpy()
    opencv = np.stack([opencv_canvas(*pair) for pair in zip(images[:2], fans, strict=False)])
    return int(np.abs(ours - twin).max()), int(np.abs(ours[:2] - opencv).max())


def test_twin_matches_opencv(device):
    assert max(largest_gaps(fan_kornia, device)) <= 1


def test_twin_gives_each_image_of_a_long_batch_its_own_fan():
    images = torch.tensor(coordinates()).expand(37, -1, -1, -1)
    fans = torch.tensor(fan(oval())) * torch.linspace(0.5, 1, 37)[:, None, None]
    np.testing.assert_allclose(fan_kornia(images, fans)[:, 0, 0, :2], 2 * fans[:, 0], atol=0.51)


def test_kernel_matches_twin_and_opencv_in_the_interpreter():
    pytest.importorskip("triton")
    done = python(__file__, env={"TRITON_INTERPRET": "1"})
    assert done.stdout.strip() in ("0", "1"), done.stdout + done.stderr


@pytest.mark.gpu
def test_kernel_matches_twin_and_opencv_on_the_gpu_and_is_chosen():
    from earsweep_kernels.fan_triton import fan_triton

    assert max(largest_gaps(fan_triton, "cuda")) <= 1
    assert choose_op("fan", torch.device("cuda:0")) is fan_triton


if __name__ == "__main__":
    from earsweep_kernels.fan_triton import fan_triton

    print(max(largest_gaps(fan_triton)))
