"""The Triton form of `tally.tally_torch`. It reads a tile once, where it lies, with no copy and no sort."""

import triton
import triton.language as tl
from torch import Tensor

from earsweep_kernels.tally import Marks, check_tally

BLOCK = 1024
WARPS = 4


# The integers have no annotation, as in every kernel: Triton would read `int` as i32, whatever the value.
@triton.jit(do_not_specialize=["length", "total", "cells"])
def _tally_kernel(  # type: ignore[no-untyped-def]
    scores: tl.tensor,
    marks: tl.tensor,
    scale: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    sums: tl.tensor,
    length,
    total,
    cells,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(scores + at, at < length, other=float("-inf"))
    lowest = tl.load(marks)
    distance = tl.where(score == float("-inf"), 0.0, score - tl.load(marks + total // 2))
    tl.atomic_add(sums, tl.sum(distance).to(tl.float64), sem="relaxed")
    tl.atomic_add(sums + 1, tl.sum(distance * distance).to(tl.float64), sem="relaxed")
    # A good system has most impostors below every mark. One by one, they would queue at one address.
    is_under = (score < lowest) & (score > float("-inf"))
    tl.atomic_add(counts, tl.sum(is_under.to(tl.int32)).to(tl.int64), sem="relaxed")

    is_searched = score >= lowest
    place = (score - lowest) * tl.load(scale)  # rounded as in `Marks.of`
    cell = tl.where(place > 0, tl.minimum(place, tl.cast(cells - 1, tl.float32)), 0.0).to(tl.int32)
    low = tl.load(starts + cell, is_searched, other=0)
    high = tl.load(starts + cell + 1, is_searched, other=0)
    longest = tl.max(high - low)
    while longest > 0:
        is_open = low < high
        middle = low + (high - low) // 2
        is_below = tl.load(marks + middle, is_open, other=0.0) < score
        low = tl.where(is_open & is_below, middle + 1, low)
        high = tl.where(is_open & ~is_below, middle, high)
        longest = longest // 2
    is_tie = tl.load(marks + low, is_searched & (low < total), other=float("-inf")) == score
    slot = 2 * low.to(tl.int64) + is_tie.to(tl.int64)
    tl.atomic_add(counts + slot, tl.full([BLOCK], 1, tl.int64), is_searched, sem="relaxed")


def tally_triton(scores: Tensor, marks: Marks, counts: Tensor, sums: Tensor) -> None:
    check_tally(scores, marks, counts)
    sizes = len(scores), len(marks.values), len(marks.starts) - 1
    grid = (triton.cdiv(len(scores), BLOCK),)
    _tally_kernel[grid](scores, *marks, counts, sums, *sizes, BLOCK=BLOCK, num_warps=WARPS)
