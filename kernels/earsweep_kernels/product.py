"""Inner products of two blocks of templates, as fp32 scores."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

# Tensor cores round long sums with a bias, so no single product of fp16 sums more values than this.
INNER_BLOCK = 32768
# In fp32, a GPU thread adds a score's terms one by one. Short sums keep a score near 1 as exact as a CPU's.
FP32_INNER_BLOCK = 1024


def inner_blocks(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The blocks of columns whose products add up to `a @ b.T`."""
    size = INNER_BLOCK if a.dtype == torch.float16 else FP32_INNER_BLOCK
    return zip(a.split(size, 1), b.split(size, 1), strict=True)


def check_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    """Raise unless `out` can take `a @ b.T`."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1] or out.shape != (len(a), len(b)):
        raise ValueError(f"expected [M, K], [N, K] and [M, N], got {a.shape}, {b.shape} and {out.shape}")
    if a.dtype != b.dtype or out.dtype != torch.float32:
        raise ValueError(f"expected like inputs and fp32 scores, got {a.dtype}, {b.dtype} and {out.dtype}")


def product_torch(
    a: Tensor,  # [M, K]
    b: Tensor,  # [N, K]
    out: Tensor,  # [M, N], fp32
    add: bool = False,
) -> None:
    """out = a @ b.T, or with `add`, out += a @ b.T."""
    check_product(a, b, out)
    if not add:
        out.zero_()
    for left, right in inner_blocks(a, b):
        if a.is_cuda and a.dtype == torch.float16:
            out += torch.mm(left, right.T, out_dtype=torch.float32)
        else:
            out.addmm_(left.float(), right.float().T)


def product_blas(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    """As `product_torch`, for fp32 on a CPU. NumPy calls BLAS's symmetric routine when `a` is `b`."""
    check_product(a, b, out)
    scores, left, right = out.numpy(), a.numpy(), b.numpy()
    with np.errstate(invalid="ignore"):  # a NaN is the caller's to report
        if add:
            scores += left @ right.T
        else:
            np.matmul(left, right.T, scores)
