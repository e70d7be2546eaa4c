"""The CPU form of `pack.pack_torch`: one read for the lengths, and one from the cache to scale."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from earsweep_kernels.pack import check_pack, pack_torch
from earsweep_kernels.threads import in_threads

LEAST_VALUES = 2**18  # below this, starting threads takes longer than the twin does
_BLOCK = 16  # slices that are turned round together: one cache line of each row


@njit(nogil=True, cache=True, inline="always")
def _root_scale(squares: float) -> np.float32:
    """1 / |x| can overflow fp32, but its root cannot: the caller multiplies by the root twice."""
    return np.float32(np.nan if squares == np.inf else 1 / np.sqrt(np.sqrt(squares)) if squares else 1)


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _squares(values: np.ndarray) -> float:
    total = 0.0  # the square of a tiny fp32 value is zero in fp32
    for index in range(len(values)):
        total += np.float64(values[index]) * np.float64(values[index])
    return total


@njit(nogil=True, cache=True)
def _dense(source: np.ndarray, out: np.ndarray) -> None:  # [S, L] both
    for row in range(len(source)):
        root = _root_scale(_squares(source[row]))
        for index in range(source.shape[1]):
            out[row, index] = source[row, index] * root * root


@njit(nogil=True, cache=True)
def _interleaved(source: np.ndarray, out: np.ndarray) -> None:  # [L, S] -> [S, L]
    length, count = source.shape
    for first in range(0, count, _BLOCK):
        stop = min(first + _BLOCK, count)
        for top in range(0, length, 64):
            for row in range(first, stop):
                for index in range(top, min(top + 64, length)):
                    out[row, index] = source[index, row]
        for row in range(first, stop):
            values = out[row]
            root = _root_scale(_squares(values))
            for index in range(length):
                values[index] = values[index] * root * root


def pack_numba(slices: Tensor, out: Tensor) -> None:
    check_pack(slices, out)
    dense = slices[0].is_contiguous()
    suited = (dense or slices[0].T.is_contiguous()) and slices.dtype == out.dtype == torch.float32
    if not suited or slices.numel() < LEAST_VALUES:
        return pack_torch(slices, out)
    kernel, source = (_dense, slices.numpy()) if dense else (_interleaved, slices.mT.numpy())
    target, parts = out.numpy(), np.array_split(np.arange(len(out)), torch.get_num_threads())
    in_threads(
        lambda rows: [kernel(source[row], target[row].reshape(slices.shape[1:])) for row in rows], parts
    )
