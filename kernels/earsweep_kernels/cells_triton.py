"""The Triton forms of `cells.lbp_torch` and `cells.hog_torch`.

One launch finds each pixel's vote. A second sums each cell's window, without atomics, so that the
same image always gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from earsweep_kernels import cells
from earsweep_kernels.cells import HOG_BINS, LBP_BINS, check_cells, directions, uniform_bins

PIXELS = 256  # per program of the first launch
WINDOW = 128  # pixels per step of the second: one per thread
WARPS = 4

_RED, _GREEN, _BLUE = (tl.constexpr(weight) for weight in cells.GREY)
_CORNER, _SIDE = tl.constexpr(cells.CORNER), tl.constexpr(cells.SIDE)


@triton.jit
def _grey(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    mix = tl.load(at, inside, other=0).to(tl.int32) * _RED
    mix += tl.load(at + 1, inside, other=0).to(tl.int32) * _GREEN
    return (mix + tl.load(at + 2, inside, other=0).to(tl.int32) * _BLUE + 0x8000) >> 16


@triton.jit
def _diagonal(corner: tl.tensor, one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (corner * _CORNER + (one + other) * _SIDE >= 0).to(tl.int32)


# No kernel annotates its integers: Triton would read `int` as i32, and stop specialising a value of 1.
@triton.jit
def _lbp_kernel(  # type: ignore[no-untyped-def]
    pixels: tl.tensor, table: tl.tensor, bins: tl.tensor, side, PIXELS: tl.constexpr
) -> None:
    pixel = tl.program_id(1) * PIXELS + tl.arange(0, PIXELS)
    place = tl.program_id(0).to(tl.int64) * side * side + pixel
    x, y, at, row = pixel % side, pixel // side, pixels + place * 3, side * 3
    inside = (x > 0) & (x < side - 1) & (y > 0) & (y < side - 1)
    centre = _grey(at, inside)
    east, north = _grey(at + 3, inside) - centre, _grey(at - row, inside) - centre
    west, south = _grey(at - 3, inside) - centre, _grey(at + row, inside) - centre
    code = (east >= 0).to(tl.int32) + 4 * (north >= 0).to(tl.int32)
    code += 16 * (west >= 0).to(tl.int32) + 64 * (south >= 0).to(tl.int32)
    code += 2 * _diagonal(_grey(at - row + 3, inside) - centre, east, north)
    code += 8 * _diagonal(_grey(at - row - 3, inside) - centre, north, west)
    code += 32 * _diagonal(_grey(at + row - 3, inside) - centre, west, south)
    code += 128 * _diagonal(_grey(at + row + 3, inside) - centre, south, east)
    tl.store(bins + place, tl.load(table + code, inside, other=255), y < side)  # 255 is no bin


@triton.jit
def _hog_kernel(  # type: ignore[no-untyped-def]
    pixels: tl.tensor, table: tl.tensor, bins: tl.tensor, lengths: tl.tensor, side, PIXELS: tl.constexpr
) -> None:
    pixel = tl.program_id(1) * PIXELS + tl.arange(0, PIXELS)
    place = tl.program_id(0).to(tl.int64) * side * side + pixel
    x, y, at = pixel % side, pixel // side, pixels + place * 3
    inside = y < side
    left, right = at - tl.where(x > 0, 3, 0), at + tl.where(x < side - 1, 3, 0)
    above, below = at - tl.where(y > 0, side * 3, 0), at + tl.where(y < side - 1, side * 3, 0)
    energy, entry = tl.full([PIXELS], -1, tl.int32), tl.zeros([PIXELS], tl.int32)
    for colour in tl.static_range(3):
        across = tl.load(right + colour, inside, other=0).to(tl.int32)
        across -= tl.load(left + colour, inside, other=0).to(tl.int32)
        down = tl.load(below + colour, inside, other=0).to(tl.int32)
        down -= tl.load(above + colour, inside, other=0).to(tl.int32)
        found = across * across + down * down
        entry = tl.where(found > energy, (down + 255) * 511 + across + 255, entry)
        energy = tl.maximum(found, energy)
    tl.store(bins + place, tl.load(table + entry), inside)
    tl.store(lengths + place, tl.sqrt(energy.to(tl.float32)), inside)


@triton.jit
def _sum_kernel(  # type: ignore[no-untyped-def]
    bins: tl.tensor,
    lengths: tl.tensor,
    axis: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    side,
    count,
    BINS: tl.constexpr,
    LANES: tl.constexpr,
    SHARED: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Sum one cell's votes. With SHARED, a vote has a length and is split between two adjacent bins."""
    cell = tl.program_id(0).to(tl.int64)
    image, u, v = cell // (count * count), cell // count % count, cell % count
    top, height = tl.load(spans + 2 * u), tl.load(spans + 2 * u + 1)
    left, width = tl.load(spans + 2 * v), tl.load(spans + 2 * v + 1)
    lane = tl.arange(0, LANES)
    sums = tl.zeros([LANES, WINDOW], tl.float32)
    start = 0
    while start < height * width:  # `while`, because Triton 3.6's interpreter fails on a run-time `range`
        pixel = start + tl.arange(0, WINDOW)
        y, x, inside = top + pixel // width, left + pixel % width, pixel < height * width
        place = (image * side + y) * side + x
        weight = tl.load(axis + u * side + y, inside, other=0.0) * tl.load(
            axis + v * side + x, inside, other=0.0
        )
        found = tl.load(bins + place, inside, other=0)
        if SHARED:
            weight *= tl.load(lengths + place, inside, other=0.0)
            gap = tl.abs(found[None, :] - lane[:, None].to(tl.float32))
            sums += weight[None, :] * tl.maximum(1.0 - tl.minimum(gap, BINS - gap), 0.0)
        else:
            sums += tl.where(found.to(tl.int32)[None, :] == lane[:, None], weight[None, :], 0.0)
        start += WINDOW
    tl.store(out + cell * BINS + lane, tl.sum(sums, axis=1), lane < BINS)


def _grid(pixels: Tensor) -> tuple[int, int]:
    return len(pixels), triton.cdiv(pixels.shape[1] ** 2, PIXELS)


def _summed(bins: Tensor, lengths: Tensor | None, axis: Tensor, count: int) -> Tensor:
    used = (axis != 0).int()
    first = used.argmax(1)
    spans = torch.stack([first, axis.shape[1] - used.flip(1).argmax(1) - first], 1).int()
    out = axis.new_empty(len(bins), len(axis), len(axis), count)
    _sum_kernel[(out.numel() // count,)](
        bins,
        axis if lengths is None else lengths,
        axis.contiguous(),
        spans,
        out,
        axis.shape[1],
        len(axis),
        BINS=count,
        LANES=triton.next_power_of_2(count),
        SHARED=lengths is not None,
        WINDOW=WINDOW,
        num_warps=WARPS,
    )
    return out


def lbp_triton(pixels: Tensor, axis: Tensor) -> Tensor:
    check_cells(pixels, axis)
    bins, table = pixels.new_empty(pixels.shape[:3]), uniform_bins(pixels.device)
    _lbp_kernel[_grid(pixels)](
        pixels.contiguous(), table, bins, axis.shape[1], PIXELS=PIXELS, num_warps=WARPS
    )
    return _summed(bins, None, axis, LBP_BINS)


def hog_triton(pixels: Tensor, axis: Tensor) -> Tensor:
    check_cells(pixels, axis)
    bins, lengths = axis.new_empty(2, *pixels.shape[:3])
    _hog_kernel[_grid(pixels)](
        pixels.contiguous(),
        directions(pixels.device),
        bins,
        lengths,
        axis.shape[1],
        PIXELS=PIXELS,
        num_warps=WARPS,
    )
    return _summed(bins, lengths, axis, HOG_BINS)
