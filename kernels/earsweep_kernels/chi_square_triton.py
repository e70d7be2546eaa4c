"""The Triton form of `chi_square.chi_square_torch`: each program keeps a square of sums in registers."""

import triton
import triton.language as tl
from torch import Tensor

from earsweep_kernels.chi_square import TINY
from earsweep_kernels.product import check_product

SIDE = 64
WARPS = 4


# The integers have no annotation: Triton would read `int` as i32, and stop specialising a value of 1.
@triton.jit
def _chi_square_kernel(  # type: ignore[no-untyped-def]
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rows,
    columns,
    length,
    out_stride,
    ADD: tl.constexpr,
    TINY: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Score one square. `a` and `b` are transposed, so that each step reads contiguous memory."""
    row = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    column = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    sums = tl.zeros([SIDE, SIDE], tl.float32)
    step = 0
    while step < length:  # `while`, because Triton 3.6's interpreter fails on a run-time `range`
        p = tl.load(a + row, row < rows, other=0.0)[:, None]
        q = tl.load(b + column, column < columns, other=0.0)[None, :]
        sums -= (p - q) * (p - q) / ((p + TINY) + q)
        a += rows
        b += columns
        step += 1
    at = out + row.to(tl.int64)[:, None] * out_stride + column[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    if ADD:
        sums += tl.load(at, inside, other=0.0)
    tl.store(at, sums, inside)


def chi_square_triton(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    check_product(a, b, out)
    if out.shape[1] > 1 and out.stride(1) != 1:
        raise ValueError(f"expected dense rows in `out`, got the strides {out.stride()}")
    _chi_square_kernel[(triton.cdiv(len(a), SIDE), triton.cdiv(len(b), SIDE))](
        a.T.contiguous(),
        b.T.contiguous(),
        out,
        *out.shape,
        a.shape[1],
        out.stride(0),
        ADD=add,
        TINY=TINY,
        SIDE=SIDE,
        num_warps=WARPS,
    )
