"""The CPU forms of `cells.lbp_torch` and `cells.hog_torch`: one image at a time, inside the cache."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from earsweep_kernels.cells import (
    CORNER,
    GREY,
    HOG_BINS,
    LBP_BINS,
    SIDE,
    check_cells,
    directions,
    uniform_bins,
)
from earsweep_kernels.threads import in_threads


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _across(columns: np.ndarray, axis: np.ndarray, out: np.ndarray) -> None:
    """Sum [U, bins, S], which is already summed down each column, along the rows into [U, U, bins]."""
    for u in range(out.shape[0]):
        for k in range(out.shape[2]):
            for v in range(out.shape[1]):
                total = np.float32(0)
                for x in range(axis.shape[1]):
                    total += columns[u, k, x] * axis[v, x]
                out[u, v, k] = total


@njit(nogil=True, cache=True)
def _lbp(image: np.ndarray, axis: np.ndarray, bins: np.ndarray, out: np.ndarray) -> None:
    side = len(image)
    grey = np.empty((side, side), np.int32)
    for y in range(side):
        for x in range(side):
            mix = GREY[0] * image[y, x, 0] + GREY[1] * image[y, x, 1] + GREY[2] * image[y, x, 2]
            grey[y, x] = (mix + 0x8000) >> 16
    columns, codes = np.zeros((len(axis), LBP_BINS, side), np.float32), np.empty(side - 2, np.uint8)
    for y in range(1, side - 1):
        above, here, below = grey[y - 1], grey[y], grey[y + 1]
        for x in range(side - 2):
            centre = here[x + 1]
            east, north = here[x + 2] - centre, above[x + 1] - centre
            west, south = here[x] - centre, below[x + 1] - centre
            codes[x] = (
                (east >= 0)
                + 2 * (CORNER * (above[x + 2] - centre) + SIDE * (east + north) >= 0)
                + 4 * (north >= 0)
                + 8 * (CORNER * (above[x] - centre) + SIDE * (north + west) >= 0)
                + 16 * (west >= 0)
                + 32 * (CORNER * (below[x] - centre) + SIDE * (west + south) >= 0)
                + 64 * (south >= 0)
                + 128 * (CORNER * (below[x + 2] - centre) + SIDE * (south + east) >= 0)
            )
        for u in range(len(axis)):
            weight = axis[u, y]
            if weight != 0:
                for x in range(side - 2):
                    columns[u, bins[codes[x]], x + 1] += weight
    _across(columns, axis, out)


@njit(nogil=True, cache=True)
def _hog(image: np.ndarray, axis: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    side = len(image)
    columns = np.zeros((len(axis), HOG_BINS, side), np.float32)
    votes = np.empty((HOG_BINS, side), np.float32)
    for y in range(side):
        above, here, below = image[max(y - 1, 0)], image[y], image[min(y + 1, side - 1)]
        votes[:] = 0
        for x in range(side):
            left, right, energy, entry = max(x - 1, 0), min(x + 1, side - 1), np.int32(-1), np.int32(0)
            for colour in range(3):
                across = np.int32(here[right, colour]) - np.int32(here[left, colour])
                down = np.int32(below[x, colour]) - np.int32(above[x, colour])
                if across * across + down * down > energy:
                    energy, entry = across * across + down * down, (down + 255) * 511 + across + 255
            length, direction = np.sqrt(np.float32(energy)), table[entry]
            low = min(int(direction), HOG_BINS - 1)
            upper = length * (direction - np.float32(low))
            votes[low, x] = length - upper
            votes[low + 1 if low + 1 < HOG_BINS else 0, x] = upper
        for u in range(len(axis)):
            weight = axis[u, y]
            if weight != 0:
                for k in range(HOG_BINS):
                    for x in range(side):
                        columns[u, k, x] += weight * votes[k, x]
    _across(columns, axis, out)


def _each_image(kernel: object, pixels: Tensor, axis: Tensor, table: Tensor, bins: int) -> Tensor:
    check_cells(pixels, axis)
    assert callable(kernel)
    out = np.empty((len(pixels), len(axis), len(axis), bins), np.float32)
    images, weights, entries = pixels.contiguous().numpy(), axis.contiguous().numpy(), table.numpy().ravel()
    parts = np.array_split(np.arange(len(images)), torch.get_num_threads())
    in_threads(lambda rows: [kernel(images[row], weights, entries, out[row]) for row in rows], parts)
    return torch.from_numpy(out)


def lbp_numba(pixels: Tensor, axis: Tensor) -> Tensor:
    return _each_image(_lbp, pixels, axis, uniform_bins(pixels.device), LBP_BINS)


def hog_numba(pixels: Tensor, axis: Tensor) -> Tensor:
    return _each_image(_hog, pixels, axis, directions(pixels.device), HOG_BINS)
