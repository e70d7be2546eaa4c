"""The CPU form of `pack.pack_torch`: one read for the lengths, and one from the cache to scale."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numba import njit
from torch import Tensor

from earsweep_kernels.pack import check_pack, pack_torch
from earsweep_kernels.threads import in_threads

MIN_VALUES = 2**18  # below this, starting threads takes longer than the twin does
_BLOCK = 16  # slices that are transposed together: one cache line of each row


@njit(nogil=True, cache=True, inline="always")
def _root_scale(squares: float) -> np.float32:
    """Return the root of 1 / |x|, which unlike 1 / |x| cannot overflow fp32. The caller applies it twice."""
    return np.float32(np.nan if squares == np.inf else 1 / np.sqrt(np.sqrt(squares)) if squares else 1)


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _squares(values: np.ndarray) -> float:
    total = 0.0  # the square of a tiny fp32 value is zero in fp32
    for index in range(len(values)):
        total += np.float64(values[index]) * np.float64(values[index])
    return total


@njit(nogil=True, cache=True)
def _dense(source: np.ndarray, out: np.ndarray, lengths: np.ndarray) -> None:  # [S, L] both, and [S]
    for row in range(len(source)):
        squares = _squares(source[row])
        root, lengths[row] = _root_scale(squares), np.sqrt(squares)
        for index in range(source.shape[1]):
            out[row, index] = source[row, index] * root * root


@njit(nogil=True, cache=True)
def _interleaved(source: np.ndarray, out: np.ndarray, lengths: np.ndarray) -> None:  # [L, S] -> [S, L]
    length, count = source.shape
    for first in range(0, count, _BLOCK):
        stop = min(first + _BLOCK, count)
        for top in range(0, length, 64):
            for row in range(first, stop):
                for index in range(top, min(top + 64, length)):
                    out[row, index] = source[index, row]
        for row in range(first, stop):
            values = out[row]
            squares = _squares(values)
            root, lengths[row] = _root_scale(squares), np.sqrt(squares)
            for index in range(length):
                values[index] = values[index] * root * root


@njit(nogil=True, cache=True)
def _across(source: np.ndarray, out: np.ndarray, lengths: np.ndarray) -> None:  # [L, S] both
    length, count = source.shape
    squares, roots = np.zeros(count), np.empty(count, np.float32)
    for index in range(length):
        for column in range(count):
            squares[column] += np.float64(source[index, column]) * np.float64(source[index, column])
    for column in range(count):
        roots[column], lengths[column] = _root_scale(squares[column]), np.sqrt(squares[column])
    for index in range(length):
        for column in range(count):
            out[index, column] = source[index, column] * roots[column] * roots[column]


@njit(nogil=True, cache=True)
def _centred(templates: np.ndarray, mean: np.ndarray) -> None:  # [B, width] and [width]
    for row in range(len(templates)):
        values = templates[row]
        for index in range(len(values)):
            values[index] -= mean[index]
        root = _root_scale(_squares(values))
        for index in range(len(values)):
            values[index] = values[index] * root * root


def centre_numba(templates: Tensor, mean: Tensor) -> None:
    """Subtract `mean` from each row and scale the row to unit length, while it is in the cache."""
    parts = np.array_split(templates.numpy(), torch.get_num_threads())
    in_threads(lambda rows: _centred(rows, mean.numpy()), parts)


def _each(
    kernel: Callable[..., object], source: Tensor, out: Tensor, shape: Sequence[int], lengths: Tensor
) -> None:
    """Run a kernel on each image, on half of the cores, since torch's idle threads spin on the others."""
    values, target, found = source.numpy(), out.numpy(), lengths.numpy()
    parts = np.array_split(np.arange(len(out)), max(1, torch.get_num_threads() // 2))
    in_threads(lambda rows: [kernel(values[r], target[r].reshape(shape), found[r]) for r in rows], parts)


def pack_across(slices: Tensor, out: Tensor, lengths: Tensor | None = None) -> None:
    """As `pack_torch`, but write to out[b, l * S + s], so that interleaved slices need no transpose."""
    check_pack(slices, out, lengths)
    source = slices.mT.float().contiguous()
    _each(
        _across, source, out, source.shape[1:], torch.empty(slices.shape[:2]) if lengths is None else lengths
    )


def pack_numba(slices: Tensor, out: Tensor, lengths: Tensor | None = None) -> None:
    """As `pack_torch`, which it falls back to for small inputs and for other dtypes or strides."""
    check_pack(slices, out, lengths)
    dense = slices[0].is_contiguous()
    suited = (dense or slices[0].T.is_contiguous()) and slices.dtype == out.dtype == torch.float32
    if not suited or slices.numel() < MIN_VALUES:
        return pack_torch(slices, out, lengths)
    lengths = torch.empty(slices.shape[:2]) if lengths is None else lengths
    _each(_dense if dense else _interleaved, slices if dense else slices.mT, out, slices.shape[1:], lengths)
