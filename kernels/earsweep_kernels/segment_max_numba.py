"""The CPU form of `segment_max.segment_max_torch`."""

from itertools import pairwise

import numpy as np
import torch
from numba import njit
from torch import Tensor

from earsweep_kernels.threads import in_threads

MIN_PART = 2**20  # scores; a smaller part is not worth a thread


@njit(nogil=True, cache=True)
def _over_rows(flat: np.ndarray, stride: int, edges: np.ndarray, out: np.ndarray) -> None:
    for segment in range(len(out)):
        best = out[segment]
        best[:] = -np.inf
        for row in range(edges[segment], edges[segment + 1]):
            line = flat[row * stride : row * stride + len(best)]
            for k in range(len(best)):
                best[k] = line[k] if line[k] > best[k] else best[k]


@njit(inline="always")
def _ordered(bits: np.int32) -> np.int32:
    """Turn a float's bits into a whole number in the same order, or back. Only its maximum is vectorised."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@njit(nogil=True, cache=True)
def _over_columns(bits: np.ndarray, stride: int, edges: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        for segment in range(len(edges) - 1):
            line = bits[row * stride + edges[segment] : row * stride + edges[segment + 1]]
            best = np.int32(-(2**31))
            for k in range(len(line)):
                best = max(best, _ordered(line[k]))
            out[row, segment] = _ordered(best)


def segment_max_numba(scores: Tensor, edges: np.ndarray, axis: int) -> Tensor:
    """As `segment_max_torch`, for fp32 scores with dense rows, and segments that are not empty."""
    (rows, columns), stride = scores.shape, scores.stride(0)
    if columns > 1 and scores.stride(1) != 1:
        raise ValueError(f"expected dense rows, got the strides {scores.stride()}")
    flat = scores.as_strided([(rows - 1) * stride + columns], [1]).numpy()
    out = np.empty((rows, len(edges) - 1) if axis else (len(edges) - 1, columns), np.float32)

    def run(span: tuple[int, int]) -> None:
        first, stop = span
        if axis:
            _over_columns(
                flat[first * stride :].view(np.int32), stride, edges, out[first:stop].view(np.int32)
            )
        else:
            _over_rows(flat, stride, edges[first:], out[first:stop])

    parts = max(1, min(torch.get_num_threads(), scores.numel() // MIN_PART))
    in_threads(run, pairwise(len(out) * part // parts for part in range(parts + 1)))
    return torch.from_numpy(out.T if axis else out)
