"""The CPU form of `tally.tally_torch`: sort the scores, then merge them with the marks.

Millions of marks do not fit a cache, so a search for each score would wait for memory. A merge reads in
order. It takes time for every mark, so it pays to give it many scores at once.
"""

from itertools import pairwise

import numpy as np
import torch
from numba import njit
from torch import Tensor

from earsweep_kernels.tally import Marks, check_tally
from earsweep_kernels.threads import in_threads

MIN_PART = 2**19  # scores; a smaller part is not worth a thread
SCORES_PER_MARK = 32  # of a part, at which its merge costs little beside its sort
BLOCK = 2048  # scores that are summed in fp32


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _sum_and_compact(
    scores: np.ndarray, lowest: np.float32, centre: np.float32
) -> tuple[int, int, float, float]:
    """Move the scores from `lowest` up to the front. Return their count, that of all scores, and the sums."""
    kept, counted, total, squares = 0, 0, 0.0, 0.0
    for start in range(0, len(scores), BLOCK):
        block = scores[start : start + BLOCK]
        first, second, valid, high = np.float32(0), np.float32(0), 0, 0
        for k in range(len(block)):
            distance = np.float32(0) if block[k] == -np.inf else block[k] - centre
            first += distance
            second += distance * distance
            valid += block[k] > -np.inf
            high += block[k] >= lowest
        counted, total, squares = counted + valid, total + float(first), squares + float(second)
        if high == len(block) and kept == start:
            kept += high
        elif high:
            for k in range(len(block)):
                score = block[k]
                scores[np.uint64(kept)] = score
                kept += score >= lowest
    return kept, counted, total, squares


@njit(nogil=True, cache=True)
def _merge(ordered: np.ndarray, marks: np.ndarray, counts: np.ndarray, first: int, stop: int) -> None:
    """Fill the slots of the marks from `first` to `stop`."""
    at = np.searchsorted(ordered, marks[first - 1], "right") if first else 0
    for j in range(first, stop):
        if at < len(ordered) and ordered[at] <= marks[j]:
            start = at
            while at < len(ordered) and ordered[np.uint64(at)] < marks[j]:
                at += 1
            counts[2 * j] += at - start
            start = at
            while at < len(ordered) and ordered[np.uint64(at)] == marks[j]:
                at += 1
            counts[2 * j + 1] += at - start
    if stop == len(marks):
        counts[-1] += len(ordered) - at


def tally_numba(scores: Tensor, marks: Marks, counts: Tensor, sums: Tensor) -> None:
    check_tally(scores, marks, counts)
    values, slots = marks.values.numpy(), counts.numpy()
    threads = max(1, min(torch.get_num_threads(), len(scores) // MIN_PART))
    rounds = len(scores) // (threads * max(MIN_PART, SCORES_PER_MARK * len(values)))

    def sort(part: np.ndarray) -> tuple[np.ndarray, int, tuple[float, float]]:
        kept, counted, *found = _sum_and_compact(part, values[0], values[len(values) // 2])
        part[:kept].sort()
        return part[:kept], counted - kept, found

    def merge(span: tuple[int, int]) -> None:
        for ordered in parts:
            _merge(ordered, values, slots, *span)

    pieces = np.array_split(scores.numpy(), threads * max(1, rounds))
    parts, under, part_sums = zip(*in_threads(sort, pieces), strict=True)
    spans = 1 if threads == 1 else 16 * threads  # most scores lie at the lowest marks
    in_threads(merge, pairwise(np.unique(np.linspace(0, 1, spans + 1) ** 4 * len(values) // 1).astype(int)))
    slots[0] += sum(under)
    sums += torch.tensor(part_sums, dtype=torch.float64).sum(0)
