"""Random views of an image that stand in for other photographs of the same ear.

The random numbers come from the host, so a seed gives the same views on any device and in any batches.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from earsweep.core.device import to_device

MAX_ANGLE = math.radians(26)
RESOLUTIONS = (14, 20, 28, 40)  # pixels along each side of a small photograph
_DRAWS = 6  # random numbers for each image

# [B, 3, H, W] images in 0..1, and [B, _DRAWS, 1, 1] uniform numbers in -1..1, to changed images
Change = Callable[[Tensor, Tensor], Tensor]


def change_pose(
    images: Tensor, angle: Tensor, zoom: Tensor, stretch: Tensor, shear: Tensor, right: Tensor, down: Tensor
) -> Tensor:
    """Rotate, zoom, stretch, shear and shift [B, 3, H, W] images in one resampling, by [B, 1, 1] amounts.

    Stretch and shear are how an ear looks from in front or behind, and from above. Shifts are in half sides.
    """
    height, width = images.shape[2:]
    # In pixels from the centre, so that a tall image keeps its shape when it turns.
    x = (torch.arange(width, device=images.device) - (width - 1) / 2) * zoom * stretch
    y = (torch.arange(height, device=images.device)[:, None] - (height - 1) / 2) * zoom + shear * x
    columns = (x * angle.cos() - y * angle.sin()) / (width / 2) + right
    rows = (x * angle.sin() + y * angle.cos()) / (height / 2) + down
    return grid_sample(images, torch.stack([columns, rows], 3), padding_mode="border", align_corners=False)


def _pose(images: Tensor, draws: Tensor) -> Tensor:
    turn, zoom, stretch, shear, right, down = draws.unbind(1)
    amounts = turn * MAX_ANGLE, 1 + 0.15 * zoom, 1 + 0.2 * stretch, 0.2 * shear, 0.12 * right, 0.12 * down
    return change_pose(images, *amounts)


def _light(images: Tensor, draws: Tensor) -> Tensor:
    """Change saturation, gamma, exposure and white balance."""
    saturation, gamma, exposure, balance = draws.split([1, 1, 1, 3], 1)
    grey = images.mean(1, keepdim=True)
    images = (grey + (images - grey) * (0.8 + 0.8 * saturation)).clamp(0, 1)
    return images ** (0.7 * gamma).exp() * (0.55 * exposure - 0.15 + 0.2 * balance).exp()


def _resolution(images: Tensor, draws: Tensor) -> Tensor:
    """Shrink each image to one of `RESOLUTIONS`, or to half if that is less, and enlarge it again."""
    size = images.shape[2:]
    level = (draws[:, :1] + 1) / 2 * len(RESOLUTIONS)
    changed = images
    for number, pixels in enumerate(RESOLUTIONS):
        small = interpolate(images, [min(pixels, -(-side // 2)) for side in size], mode="area")
        changed = torch.where(level >= number, interpolate(small, size, mode="bilinear"), changed)
    return changed


CHANGES: dict[str, Change] = {"pose": _pose, "light": _light, "resolution": _resolution}


class RandomView:
    """Applies one of `CHANGES` to batch after batch, with new random numbers for each image."""

    def __init__(self, name: str, seed: int) -> None:
        self._change = CHANGES[name]
        self._random = np.random.default_rng([seed, [*CHANGES].index(name)])

    def __call__(self, pixels: list[Tensor]) -> list[Tensor]:
        """Change one batch, given as [B, H, W, 3] uint8 pixels at each size, alike at all sizes."""
        drawn = self._random.uniform(-1, 1, (len(pixels[0]), _DRAWS, 1, 1)).astype(np.float32)
        draws = to_device(drawn, pixels[0].device)
        views = (self._change(each.permute(0, 3, 1, 2) / 255, draws).permute(0, 2, 3, 1) for each in pixels)
        return [(view * 255).round_().clamp_(0, 255).to(torch.uint8).contiguous() for view in views]
