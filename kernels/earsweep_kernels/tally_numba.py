"""The CPU form of `tally.tally_torch`: half of a radix sort, and then a histogram.

Millions of marks do not fit a cache, so a search for each score would wait for memory. Instead, each score
becomes a 32-bit key in the same order, and is put into the bucket of its upper 16 bits. A bucket's histogram
of the lower 16 bits does fit, and is exact. Each bucket takes time, so it pays to give many scores at once.
"""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from earsweep_kernels.tally import Marks, check_tally
from earsweep_kernels.threads import in_threads

CHUNK = 2**20  # scores that one thread puts into buckets, within its cache
BLOCK = 2048  # scores that are summed in fp32
MAX_SEARCHED = 1024  # scores of a bucket, up to which a search for each is quicker than a histogram
BUCKETS = 2**16
SIGN = 2**31


@njit(inline="always")
def _key(score: np.float32) -> np.int64:
    bits = np.int64(np.float32(score).view(np.uint32))
    return 2 * SIGN - bits if bits >= SIGN else bits + SIGN  # both zeros get one key


def _bucket_floors(buckets: np.ndarray) -> np.ndarray:
    """Return the lowest score of each bucket."""
    keys = buckets * BUCKETS - SIGN
    return np.where(keys < 0, SIGN - keys, keys).astype(np.uint32).view(np.float32)


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _sum(scores: np.ndarray, centre: np.float32) -> tuple[int, float, float]:
    """Count the scores, and sum their distances from the centre and its squares."""
    counted, total, squares = 0, 0.0, 0.0
    for start in range(0, len(scores), BLOCK):
        block = scores[start : start + BLOCK]
        first, second, valid = np.float32(0), np.float32(0), np.int32(0)
        for k in range(len(block)):
            distance = np.float32(0) if block[k] == -np.inf else block[k] - centre
            first += distance
            second += distance * distance
            valid = np.int32(valid + (block[k] > -np.inf))
        counted, total, squares = counted + int(valid), total + float(first), squares + float(second)
    return counted, total, squares


@njit(nogil=True, cache=True)
def _fill_buckets(scores: np.ndarray, lowest: np.float32, ends: np.ndarray) -> None:
    """Overwrite the scores with their keys' lower halves, by bucket. Bucket 0 takes all below `lowest`."""
    keys = scores.view(np.uint32)
    for k in range(len(keys)):
        score = np.uint32(keys[k]).view(np.float32)
        keys[k] = _key(score) if score >= lowest else 0
    sizes = np.zeros(BUCKETS, np.uint32)
    for k in range(len(keys)):
        sizes[np.uint16(keys[k] >> 16)] += 1
    filled = 0
    for bucket in range(BUCKETS):
        ends[bucket] = filled  # its start, which moves up as it fills
        filled += sizes[bucket]
    halves = np.empty(len(keys), np.uint16)
    for k in range(len(keys)):
        key = keys[k]
        at = ends[np.uint16(key >> 16)]
        ends[np.uint16(key >> 16)] = at + 1
        halves[at] = key
    target = scores.view(np.uint16)
    for k in range(len(halves)):
        target[k] = halves[k]


@njit(nogil=True, cache=True)
def _count_buckets(
    halves: np.ndarray, chunk: int, ends: np.ndarray, work: np.ndarray, marks: np.ndarray, counts: np.ndarray
) -> None:
    """Fill the slots of some buckets' marks. `work` has rows of a bucket, its size, and its marks' range.

    Each size becomes the number of scores above the bucket's last mark. That slot is the next bucket's too.
    """
    up_to = np.empty(BUCKETS + 1, np.uint32)
    histogram = up_to[1:]
    for row in work:
        bucket, size, first, stop = row
        is_small = size <= MAX_SEARCHED
        if not is_small:
            up_to[:] = 0
        for number in range(len(ends)):
            start = 2 * number * chunk
            own = halves[start + ends[number, bucket - 1] : start + ends[number, bucket]]
            if not is_small:
                for k in range(len(own)):
                    histogram[own[k]] += 1
                continue
            for half in own:
                key, low, high = bucket * BUCKETS + half, first, stop
                while low < high:
                    middle = (low + high) // 2
                    low, high = (middle + 1, high) if _key(marks[middle]) < key else (low, middle)
                if low < stop:
                    counts[2 * low + (_key(marks[low]) == key)] += 1
                    row[1] -= 1
        if is_small:
            continue
        running = 0
        for k in range(BUCKETS + 1):
            running += up_to[k]
            up_to[k] = running
        counted = np.int64(0)
        for j in range(first, stop):
            half = _key(marks[j]) % BUCKETS
            below = np.maximum(np.int64(up_to[half]), counted)  # an equal mark before it took its ties
            counts[2 * j] += below - counted
            counted = np.int64(up_to[half + 1])
            counts[2 * j + 1] += counted - below
        row[1] -= counted


def tally_numba(scores: Tensor, marks: Marks, counts: Tensor, sums: Tensor) -> None:
    check_tally(scores, marks, counts)
    values, slots, flat = marks.values.numpy(), counts.numpy(), scores.numpy()
    ends = np.empty((-(-len(flat) // CHUNK), BUCKETS), np.uint32)

    def prepare(number: int) -> tuple[int, float, float]:
        chunk = flat[number * CHUNK : (number + 1) * CHUNK]
        found = _sum(chunk, values[len(values) // 2])
        _fill_buckets(chunk, values[0], ends[number])
        return found

    counted, *moments = np.sum(in_threads(prepare, range(len(ends))), 0)
    sizes = np.diff(ends.sum(0, np.int64))
    buckets = np.flatnonzero(sizes) + 1
    first, stop = values.searchsorted(_bucket_floors(np.stack([buckets, buckets + 1])))
    work = np.stack([buckets, sizes[buckets - 1], first, stop], 1)[np.argsort(first == stop, kind="stable")]
    parts = np.array_split(
        work[: np.count_nonzero(first < stop)], 1 if len(ends) == 1 else 32 * torch.get_num_threads()
    )
    in_threads(lambda part: _count_buckets(flat.view(np.uint16), CHUNK, ends, part, values, slots), parts)
    np.add.at(slots, 2 * work[:, 3], work[:, 1])
    slots[0] += int(counted) - sizes.sum()
    sums += torch.tensor(moments, dtype=torch.float64)
