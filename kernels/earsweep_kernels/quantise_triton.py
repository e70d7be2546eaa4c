"""The Triton forms of `quantise.quantise_torch` and `quantise.rescale_torch`."""

import triton
import triton.language as tl
from torch import Tensor

from earsweep_kernels.quantise import PEAK, check_quantise, check_rescale

VALUES, QUANTISE_WARPS = 8192, 16  # 16 values a thread, so that int8 codes are stored 16 bytes at a time
ROWS, COLUMNS, RESCALE_WARPS = 16, 256, 8


# The integers have no annotation, as in every kernel: Triton would read `int` as i32, whatever the value.
@triton.jit
def _quantise_kernel(  # type: ignore[no-untyped-def]
    templates: tl.tensor,
    mean: tl.tensor,
    codes: tl.tensor,
    factors: tl.tensor,
    length,
    padded,
    stride,
    PEAK: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Read one row twice: for its factors, and then for its codes."""
    row = tl.program_id(0).to(tl.int64)
    templates += row * stride
    codes += row * padded
    peaks = tl.zeros([VALUES], tl.float32)
    offsets = tl.zeros([VALUES], tl.float32)
    step = 0
    while step * VALUES < length:  # `while`, because Triton 3.6's interpreter fails on a run-time `range`
        at = step * VALUES + tl.arange(0, VALUES)
        middle = tl.load(mean + at, at < length, other=0.0)
        centred = tl.load(templates + at, at < length, other=0.0).to(tl.float32) - middle
        peaks = tl.maximum(peaks, tl.abs(centred))
        offsets += (centred + middle * 0.5) * middle
        step += 1
    peak = tl.max(peaks).to(tl.float64)  # Triton's fp32 division is not rounded as torch's is
    tl.store(factors + 2 * row, (peak / PEAK).to(tl.float32))
    tl.store(factors + 2 * row + 1, tl.sum(offsets))
    inverse = (2 * PEAK / tl.where(peak == 0, 1.0, peak)).to(tl.float32)
    step = 0
    while step * VALUES < padded:
        at = step * VALUES + tl.arange(0, VALUES)
        middle = tl.load(mean + at, at < length, other=0.0)
        doubled = (tl.load(templates + at, at < length, other=0.0).to(tl.float32) - middle) * inverse
        if codes.dtype.element_ty == tl.int8:
            halves = doubled.to(tl.int32)
            tl.store(codes + at, ((halves + (halves >= 0).to(tl.int32)) >> 1).to(tl.int8), at < padded)
        else:
            tl.store(codes + at, (doubled * 0.5).to(tl.float16), at < padded)
        step += 1


def quantise_triton(templates: Tensor, mean: Tensor, codes: Tensor, factors: Tensor) -> None:
    check_quantise(templates, mean, codes, factors)
    sizes = len(mean), codes.shape[1], templates.stride(0)
    _quantise_kernel[(len(templates),)](
        templates, mean, codes, factors, *sizes, PEAK=PEAK, VALUES=VALUES, num_warps=QUANTISE_WARPS
    )


@triton.jit(do_not_specialize=["height"])
def _rescale_kernel(  # type: ignore[no-untyped-def]
    sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    height,
    width,
    sums_stride,
    out_stride,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < height) & (column < width)
    scale = tl.load(rows + 2 * row, row < height) * tl.load(columns + 2 * column, column < width)
    offset = tl.load(rows + 2 * row + 1, row < height) + tl.load(columns + 2 * column + 1, column < width)
    scores = scale * tl.load(sums + row * sums_stride + column, inside).to(tl.float32) + offset
    at = out + row * out_stride + column
    if ADD:
        scores += tl.load(at, inside)
    tl.store(at, scores, inside)


def rescale_triton(sums: Tensor, rows: Tensor, columns: Tensor, out: Tensor, add: bool = False) -> None:
    check_rescale(sums, rows, columns, out)
    grid = (triton.cdiv(len(rows), ROWS) * triton.cdiv(len(columns), COLUMNS),)
    sizes = *out.shape, sums.stride(0), out.stride(0)
    _rescale_kernel[grid](
        sums, rows, columns, out, *sizes, ADD=add, ROWS=ROWS, COLUMNS=COLUMNS, num_warps=RESCALE_WARPS
    )
