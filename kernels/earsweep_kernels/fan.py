"""The triangular-fan warp: 16 quadrilaterals around a centre become a 4 x 4 grid of square patches.

Patch i has P0 at its top left, then P(i), P(i+1) and P(i+2) clockwise. Its diagonal from P0 cuts it into
two triangles, each with its own affine map. The corners land on the centres of the corner pixels.
"""

from collections.abc import Callable
from functools import cache

import torch
from kornia.geometry.transform import remap
from torch import Tensor

from earsweep_kernels.noise import pixel_noise

ANCHORS, GRID, PATCH = 16, 4, 28
CANVAS = GRID * PATCH


def check_fan(images: Tensor, fans: Tensor) -> None:
    """Raise unless each image has its fan."""
    if images.ndim != 4 or images.shape[3] != 3 or fans.shape != (len(images), ANCHORS + 1, 2):
        raise ValueError(f"expected [B, H, W, 3] and [B, 17, 2], got {images.shape} and {fans.shape}")
    if (images.dtype, fans.dtype) != (torch.uint8, torch.float32) or images.device != fans.device:
        raise ValueError("expected uint8 images and fp32 fans on one device")


@cache
def _weights() -> Tensor:
    """Return [17, CANVAS * CANVAS] barycentric weights: each pixel as a mix of its triangle's corners."""
    y, x = (axis.flatten() for axis in torch.meshgrid(*[torch.arange(CANVAS)] * 2, indexing="ij"))
    patch, u, v = y // PATCH * GRID + x // PATCH, x % PATCH / (PATCH - 1), y % PATCH / (PATCH - 1)
    weights, pixel = torch.zeros(ANCHORS + 1, CANVAS * CANVAS), torch.arange(CANVAS * CANVAS)
    weights[0] = 1 - torch.maximum(u, v)
    weights[1 + (patch + 1) % ANCHORS, pixel] = torch.minimum(u, v)
    weights[1 + torch.where(u >= v, patch, patch + 2) % ANCHORS, pixel] = (u - v).abs()
    return weights


def fan_kornia(
    images: Tensor,  # [B, H, W, 3] uint8
    fans: Tensor,  # [B, 17, 2] fp32: x and y of P0 to P16, where pixel centres are whole numbers
) -> Tensor:  # [B, CANVAS, CANVAS, 3] uint8
    """Warp each image's fan to a canvas, with bilinear sampling that repeats the border."""
    check_fan(images, fans)
    weights, canvases = _weights().to(fans.device), images.new_empty(len(images), CANVAS, CANVAS, 3)
    step = 1024 if images.is_cuda else 16  # on a CPU, the fp32 copies then stay in the cache
    for start in range(0, len(images), step):
        rows = slice(start, start + step)
        x, y = ((fans[rows, :, axis] * (2 / (images.shape[2 - axis] - 1)) - 1) @ weights for axis in (0, 1))
        warped = remap(
            images[rows].permute(0, 3, 1, 2).float(),
            x.view(-1, CANVAS, CANVAS),
            y.view(-1, CANVAS, CANVAS),
            padding_mode="border",
            align_corners=True,
            normalized_coordinates=True,
        )
        canvases[rows].copy_(warped.round_().permute(0, 2, 3, 1))
    return canvases


def fan_error(warp: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> float:
    """Return the largest difference from the twin in grey levels, on noise, for a large and a small fan."""
    turn = torch.arange(ANCHORS) * (2 * torch.pi / ANCHORS)
    circle = torch.cat([torch.zeros(1, 2), torch.stack([turn.sin(), -turn.cos()], 1)])
    images = pixel_noise(2, CANVAS).to(device)
    fans = ((circle + 1) * (CANVAS - 1) / 2).to(device)
    fans = torch.stack([fans, fans * 0.7 + 5])
    return (warp(images, fans).float() - fan_kornia(images, fans)).abs().max().item()
