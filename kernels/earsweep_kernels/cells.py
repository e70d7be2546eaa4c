"""LBP and HOG votes, summed into cells. These are the twins; the features are normalised by the caller.

A pixel's weight in cell (u, v) is axis[u, y] * axis[v, x], so one table describes any grid of cells.
"""

from collections.abc import Callable
from functools import cache
from math import pi

import torch
from torch import Tensor

from earsweep_kernels.noise import pixel_noise

LBP_BINS, HOG_BINS = 59, 9
GREY = (19595, 38470, 7471)  # ITU-R 601 in 16-bit fixed point, as Pillow has it
# A diagonal neighbour's bilinear sample minus the centre has the sign of
# corner + (sqrt 2 - 1) * (side + side), each taken minus the centre. SIDE / CORNER is so close to
# sqrt 2 - 1 that whole numbers give that sign exactly for all 8-bit pixels, on any hardware.
CORNER, SIDE = 985, 408
NEIGHBOURS = ((0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1))  # down, across
_IMAGES_AT_ONCE = 8

Cells = Callable[[Tensor, Tensor], Tensor]


def check_cells(pixels: Tensor, axis: Tensor) -> None:
    """Raise unless `axis` fits the square images."""
    side = axis.shape[-1]
    if axis.ndim != 2 or pixels.shape[1:] != (side, side, 3) or side < 3:
        raise ValueError(f"expected [B, S, S, 3] and [U, S] with S >= 3, got {pixels.shape} and {axis.shape}")
    if (pixels.dtype, axis.dtype) != (torch.uint8, torch.float32) or pixels.device != axis.device:
        raise ValueError("expected uint8 pixels and fp32 weights on one device")


@cache
def uniform_bins(device: torch.device) -> Tensor:
    """Return the [256] uint8 bin of each LBP code: 0 to 57 for the uniform codes, and 58 for the rest."""
    uniform = [code for code in range(256) if (code ^ (code >> 1 | code << 7 & 255)).bit_count() <= 2]
    bins = [uniform.index(code) if code in uniform else len(uniform) for code in range(256)]
    return torch.tensor(bins, dtype=torch.uint8, device=device)


def _direction(across: Tensor, down: Tensor) -> Tensor:
    """Return the gradient's direction in bins (0 to 9), counter-clockwise from the first bin's centre."""
    return (
        (torch.atan2(-down.double(), across.double()) * (HOG_BINS / 2 / pi) - 0.5).remainder(HOG_BINS).float()
    )


@cache
def directions(device: torch.device) -> Tensor:
    """Return the direction of every 8-bit gradient, as [511, 511] indexed by [down + 255, across + 255]."""
    steps = torch.arange(-255, 256)
    return _direction(steps[None, :], steps[:, None]).to(device)


def lbp_codes(pixels: Tensor) -> Tensor:  # [B, S, S, 3] uint8 -> [B, S - 2, S - 2]
    """Compute LBP codes. Bit k is set if neighbour k, counter-clockwise from east, is at least the centre."""
    grey = (sum(pixels[..., c].int() * weight for c, weight in enumerate(GREY)) + 0x8000) >> 16
    assert isinstance(grey, Tensor)
    side = grey.shape[1]

    def rise(down: int, across: int) -> Tensor:
        return grey[:, 1 + down : side - 1 + down, 1 + across : side - 1 + across] - grey[:, 1:-1, 1:-1]

    codes = torch.zeros_like(rise(0, 0))
    for bit, (down, across) in enumerate(NEIGHBOURS):
        sample = CORNER * rise(down, across)
        if down and across:
            sample += SIDE * (rise(down, 0) + rise(0, across))
        codes += (sample >= 0) * (1 << bit)
    return codes


def _pooled(votes: Tensor, axis: Tensor) -> Tensor:
    return torch.einsum("vx,nuxk->nuvk", axis, torch.einsum("uy,nyxk->nuxk", axis, votes))


def lbp_torch(
    pixels: Tensor,  # [B, S, S, 3] uint8
    axis: Tensor,  # [U, S] fp32
) -> Tensor:  # [B, U, U, 59] fp32
    """Sum a weighted histogram of uniform LBP codes for each cell. Border pixels have no code."""
    check_cells(pixels, axis)
    bins, each = uniform_bins(pixels.device), torch.arange(LBP_BINS, device=pixels.device)
    parts = (bins[lbp_codes(part)][..., None] == each for part in pixels.split(_IMAGES_AT_ONCE))
    return torch.cat([_pooled(votes.float(), axis[:, 1:-1]) for votes in parts])


def hog_torch(
    pixels: Tensor,  # [B, S, S, 3] uint8
    axis: Tensor,  # [U, S] fp32
) -> Tensor:  # [B, U, U, 9] fp32
    """Sum a weighted histogram of gradient directions for each cell.

    Each pixel's strongest gradient among the colours is shared between the two nearest directions.
    """
    check_cells(pixels, axis)
    position = torch.arange(axis.shape[1], device=pixels.device)
    cells = []
    after, before = (position + 1).clamp(max=len(position) - 1), (position - 1).clamp(min=0)
    for part in pixels.split(_IMAGES_AT_ONCE):
        values = part.int()
        across, down = values[:, :, after] - values[:, :, before], values[:, after] - values[:, before]
        energy, colour = (across * across + down * down).max(3, keepdim=True)
        direction = _direction(across.gather(3, colour), down.gather(3, colour))
        gap = (direction - torch.arange(HOG_BINS, device=pixels.device)).abs()
        share = (1 - torch.minimum(gap, HOG_BINS - gap)).clamp(min=0)
        cells.append(_pooled(energy.float().sqrt() * share, axis))
    return torch.cat(cells)


def _cells_error(form: Cells, twin: Cells, device: torch.device) -> float:
    """Return the largest difference from the twin, relative to the largest sum, on partly flat noise."""
    pixels = pixel_noise(3, 45)
    pixels[:, :20, :20] = 77
    axis = (1 - (torch.arange(45) - torch.linspace(1, 43, 14)[:, None]).abs() / 5.6).clamp(min=0)
    expected = twin(pixels, axis)
    return ((form(pixels.to(device), axis.to(device)).cpu() - expected).abs().max() / expected.max()).item()


def lbp_error(lbp: Cells, device: torch.device) -> float:
    return _cells_error(lbp, lbp_torch, device)


def hog_error(hog: Cells, device: torch.device) -> float:
    return _cells_error(hog, hog_torch, device)
