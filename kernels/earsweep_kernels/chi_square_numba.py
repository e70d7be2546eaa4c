"""The CPU form of `chi_square.chi_square_torch`."""

import numpy as np
from numba import njit
from torch import Tensor

from earsweep_kernels.chi_square import TINY
from earsweep_kernels.product import check_product
from earsweep_kernels.threads import in_threads

ROWS = 16  # of `a`, which stay in the cache while `b` streams past


@njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _rows(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for column in range(len(b)):
        for row in range(len(a)):
            p, q, total = a[row], b[column], np.float32(0)
            for k in range(len(p)):
                total += (p[k] - q[k]) * (p[k] - q[k]) / (p[k] + q[k] + np.float32(TINY))
            out[row, column] = -total


def chi_square_numba(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    """As `chi_square_torch`. If `a` is `b`, only the upper triangle is computed, and then mirrored."""
    check_product(a, b, out)
    same = a.data_ptr() == b.data_ptr() and a.shape == b.shape
    left, right, scores = a.contiguous().numpy(), b.contiguous().numpy(), out.numpy()
    if not add:
        out.zero_()

    def strip(top: int) -> None:
        rows, first = slice(top, top + ROWS), top if same else 0
        found = np.empty((len(left[rows]), len(right) - first), np.float32)
        _rows(left[rows], right[first:], found)
        scores[rows, first:] += found
        if same:
            scores[rows.stop :, rows] += found[:, ROWS:].T

    in_threads(strip, range(0, len(a), ROWS))
