"""Inner products of two blocks of templates, as fp32 scores, or of int8 codes, as exact int32 sums."""

import itertools
from collections.abc import Callable, Collection, Iterator
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from earsweep_kernels.noise import normal_noise, upload
from earsweep_kernels.threads import in_threads

# Tensor cores round long sums with a bias, so no single product of fp16 sums more values than this.
INNER_BLOCK = 32768
# In fp32, a GPU thread adds a score's terms one by one. Short sums keep a score near 1 as exact as a CPU's.
FP32_INNER_BLOCK = 1024
INT8_BLOCK = 131072  # this many products of codes up to 127 cannot overflow int32
INT8_ALIGN = 16  # cuBLAS's fast int8 kernels need rows of a multiple of this many values
# The maximum difference from float64 that is allowed in a product of unit vectors. In fp16, the tensor cores'
# truncation alone is expected to reach 3e-4.
MAX_PRODUCT_ERROR = {torch.float16: 6e-4, torch.float32: 1e-5, torch.int8: 0}
MAX_SHORT = 2048  # values of a product that a CPU computes in pieces
PIECE = 1024  # rows and columns of a piece
_SAMPLED_LINES = 24  # rows and columns of a tile that are compared with float64
_DISTINCT_ROWS = 61  # of the int8 check; a prime, so that an index that wraps lands on another row

Product = Callable[[Tensor, Tensor, Tensor, bool], None]


def sums_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the products of templates or codes of this dtype."""
    return torch.int32 if dtype == torch.int8 else torch.float32


def inner_blocks(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Split both matrices into blocks of columns whose products add up to `a @ b.T`."""
    size = {torch.float16: INNER_BLOCK, torch.int8: INT8_BLOCK}.get(a.dtype, FP32_INNER_BLOCK)
    return zip(a.split(size, 1), b.split(size, 1), strict=True)


def check_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    """Raise unless `out` can take `a @ b.T`."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1] or out.shape != (len(a), len(b)):
        raise ValueError(f"expected [M, K], [N, K] and [M, N], got {a.shape}, {b.shape} and {out.shape}")
    if a.dtype != b.dtype or out.dtype != sums_dtype(a.dtype):
        raise ValueError(f"expected like inputs and 32-bit sums, got {a.dtype}, {b.dtype} and {out.dtype}")
    if a.dtype == torch.int8 and a.shape[1] > INT8_BLOCK:
        raise ValueError(f"a sum of {a.shape[1]} int8 products could overflow")


def product_torch(
    a: Tensor,  # [M, K]
    b: Tensor,  # [N, K]
    out: Tensor,  # [M, N], of `sums_dtype`
    add: bool = False,
) -> None:
    """out = a @ b.T, or with `add`, out += a @ b.T."""
    check_product(a, b, out)
    if not add:
        out.zero_()
    for left, right in inner_blocks(a, b):
        if a.is_cuda and a.dtype == torch.float16:
            out += torch.mm(left, right.T, out_dtype=torch.float32)
        elif a.dtype == torch.int8:
            out += (left.double() @ right.double().T).int()
        else:
            out.addmm_(left.float(), right.float().T)


def product_blas(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    """As `product_torch`, for fp32 on a CPU. NumPy calls BLAS's symmetric routine when `a` is `b`."""
    check_product(a, b, out)
    scores, left, right = out.numpy(), a.numpy(), b.numpy()

    def multiply(piece: tuple[slice, ...]) -> None:
        rows, columns = piece
        with np.errstate(invalid="ignore"):  # a NaN is the caller's to report
            if add:
                scores[piece] += left[rows] @ right[columns].T
            else:
                np.matmul(left[rows], right[columns].T, scores[piece])

    if a.shape[1] > MAX_SHORT:
        return multiply((slice(None), slice(None)))
    # BLAS's own threads spin for tens of milliseconds after a product, and would hold up a short one's tally.
    # Fixed pieces also give the same scores on any number of threads.
    side = PIECE * (2 if torch.get_num_threads() <= 4 and min(out.shape) >= 4 * PIECE else 1)  # less packing
    sides = ([slice(start, start + side) for start in range(0, count, side)] for count in out.shape)
    with _blas().limit(limits=1):
        in_threads(multiply, itertools.product(*sides))


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def product_error(product: Product, device: torch.device, values: int = 40_000) -> float:
    """Return the largest error against float64 on positive unit vectors, where rounding bias is worst."""
    exact = torch.nn.functional.normalize(normal_noise(device, 24, values).abs().double())
    templates = exact.to(torch.float16 if device.type == "cuda" else torch.float32)
    scores = torch.full((16, 24), torch.nan, device=device)
    product(templates[:16], templates, scores, False)
    return (scores - exact[:16] @ exact.T).abs().nan_to_num(1).max().item()


def tile_error(
    product: Product,
    device: torch.device,
    shapes: Collection[tuple[int, int]],
    dtype: torch.dtype,
    values: int,
) -> float:
    """Return the largest error against float64 in tiles of these shapes, each written and then added to.

    For a large tile cuBLAS may choose another kernel than for the small product of `product_error`.
    In int8, the error is the number of wrong sums.
    """
    if dtype == torch.int8:
        return _wrong_sums(product, device, shapes, values)
    count = max(map(max, shapes))
    values = -(-values // 8) * 8
    # Windows of one signed vector, each with its own scale, cost no memory beside the templates.
    vector = (normal_noise(device, count + values) + 0.5).div_((1.25 * values) ** 0.5)
    templates = torch.empty(count, values, dtype=dtype, device=device).copy_(
        vector.unfold(0, values, 1)[:count]
    )
    templates.mul_(torch.linspace(0.5, 1, count, dtype=dtype, device=device)[:, None])
    gaps = []
    for rows, columns in shapes:
        a, b = templates[:rows], templates[count - columns :]
        scores = torch.full((rows, -(-columns // 8) * 8), torch.nan, device=device)[:, :columns]
        product(a, b, scores, False)
        product(a, b, scores, True)
        down, across = (upload(torch.linspace(0, n - 1, _SAMPLED_LINES).long(), device) for n in scores.shape)
        exact = a[down].double() @ b[across].double().T
        gaps += [(scores[down][:, across] / 2 - exact).abs().max(), scores.sum().double() * 0]  # NaN shows
    return torch.stack(gaps).max().nan_to_num(1).item()


def _wrong_sums(
    product: Product, device: torch.device, shapes: Collection[tuple[int, int]], values: int
) -> int:
    """Compare every sum of int8 tiles with the CPU's. The rows repeat, so a small table holds all sums."""
    generator = torch.Generator().manual_seed(0)
    distinct = torch.randint(-127, 128, (_DISTINCT_ROWS, values), dtype=torch.int8, generator=generator)
    distinct[0], distinct[1] = 127, -127  # the largest sums
    table = torch.empty(_DISTINCT_ROWS, _DISTINCT_ROWS, dtype=torch.int32)
    product_torch(distinct, distinct, table)
    table = upload(table, device)
    count = -(-max(map(max, shapes)) // 8) * 8
    kinds = torch.arange(count, device=device) % _DISTINCT_ROWS
    codes = upload(distinct, device).index_select(0, kinds)
    wrong = []
    for rows, columns in shapes:
        first = count - -(-columns // 8) * 8
        sums = table.new_full((rows, count - first), -1)
        expected = table.index_select(1, kinds[first:]).index_select(0, kinds[:rows])
        product(codes[:rows], codes[first:], sums, False)
        sums.sub_(expected).sub_(expected)  # adding a right product to it gives zero
        product(codes[:rows], codes[first:], sums, True)
        wrong.append(sums.count_nonzero())
    return int(torch.stack(wrong).sum())
