"""Inner products of two blocks of templates, as fp32 scores."""

from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from earsweep_kernels.threads import in_threads

# Tensor cores round long sums with a bias, so no single product sums more values than this.
INNER_BLOCK = 32768
LEAST_HALVED = 2**29  # multiplications; fewer are not worth starting threads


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
    for left, right in zip(a.split(INNER_BLOCK, 1), b.split(INNER_BLOCK, 1), strict=True):
        if a.is_cuda and a.dtype == torch.float16:
            out += torch.mm(left, right.T, out_dtype=torch.float32)
        else:
            out.addmm_(left.float(), right.float().T)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def product_blas(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    """As `product_torch`, for fp32 on a CPU. NumPy calls BLAS's symmetric routine when `a` is `b`.

    BLAS's threads wait for each other. Two that each take half of the columns do not, and are faster.
    More would each need a tile of their own.
    """
    check_product(a, b, out)
    scores, left, right = out.numpy(), a.numpy(), b.numpy()

    def multiply(columns: slice) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # a NaN is the caller's to report
            return np.matmul(left[:, columns], right[:, columns].T, None if add or columns.start else scores)

    if torch.get_num_threads() == 2 and a.numel() * len(b) >= LEAST_HALVED:
        with _blas().limit(limits=1):
            terms = in_threads(multiply, [slice(a.shape[1] // 2), slice(a.shape[1] // 2, None)])
    else:
        terms = [multiply(slice(None))]
    with np.errstate(invalid="ignore"):
        for term in terms[not add :]:
            scores += term
