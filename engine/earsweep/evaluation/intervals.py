"""Confidence intervals that resample people, since pairs that share a person are not independent."""

import zlib
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from earsweep.evaluation.eer import eer_of_curve
from earsweep.evaluation.rates import GAR_FMRS

RESAMPLES = 1000
LEVEL = 0.95
MIN_PEOPLE = 4
MAX_RESAMPLED = 2**20  # scores of a file that are all used
SAMPLED_PER_CLASS = 2**17  # scores of a longer file, as many as in a run's trial list
WITH_INTERVALS = ("eer", "eer_low", "eer_high", "auc", "auc_low", "auc_high")  # columns of a table
_GRID = 150  # thresholds of each of four kinds
_TRIALS_AT_ONCE = 256
_RESAMPLES_AT_ONCE = 50


@dataclass(frozen=True)
class BootstrapDeltas:
    """How far the metrics of each resample differ from those of the whole set."""

    eer: np.ndarray  # [resamples]; NaN where a resample lacks a class
    auc: np.ndarray
    gar: dict[str, np.ndarray]  # the genuine accept rate, by FMR


class Bootstrap:
    """Resamples the people. Every row gets the same resamples, so that rows can be compared in pairs."""

    def __init__(
        self,
        people: np.ndarray,  # [T, 2] the two people of each trial, by any label
        genuine: np.ndarray,  # [T] bool
        resamples: int = RESAMPLES,
    ) -> None:
        names, numbers = np.unique(people, return_inverse=True)
        self.people = len(names)
        self._genuine = genuine
        # Seeded by who is in the set, so that the folds of one set draw independently.
        random = np.random.RandomState(zlib.crc32(names.tobytes()))
        # Column 0 is the set as it is. The last row is for pairs within one person, who counts once.
        self._weights = np.ones((self.people + 1, resamples + 1), np.uint8)
        chances = np.full(self.people, 1 / self.people)
        for start in range(1, resamples + 1, _RESAMPLES_AT_ONCE):
            columns = self._weights[:-1, start : start + _RESAMPLES_AT_ONCE]
            columns[:] = random.multinomial(self.people, chances, columns.shape[1]).T
        self._a, b = numbers.reshape(-1, 2).T
        self._b = np.where(self._a == b, self.people, b)

    def _weigh(self, slots: np.ndarray, count: int) -> np.ndarray:
        """Sum the trials' weights in each of `count` slots, as [count, 1 + resamples]."""
        order = np.argsort(slots.astype(np.uint16), kind="stable")
        slots, a, b = slots[order], self._a[order], self._b[order]
        edges = np.union1d(np.flatnonzero(np.diff(slots)) + 1, [*range(0, len(a), _TRIALS_AT_ONCE), len(a)])
        sums = np.zeros((count, self._weights.shape[1]))
        for start, stop in pairwise(edges.tolist()):
            products = np.multiply(
                self._weights[a[start:stop]], self._weights[b[start:stop]], dtype=np.uint16
            )
            sums[slots[start]] += products.sum(0, dtype=np.uint32)
        return sums

    def __call__(self, scores: np.ndarray) -> BootstrapDeltas:
        """Measure each resample's ROC at about 600 thresholds, which are dense in both tails."""
        shares = np.r_[np.linspace(0, 1, _GRID), np.geomspace(1e-5, 0.5, _GRID)]
        ranked = np.sort(scores[self._genuine]), np.sort(scores[~self._genuine])[::-1]
        marks = np.unique([values[(shares * (len(values) - 1)).astype(int)] for values in ranked])
        # Each mark has a bin of its own, so that a heavy tie stays a tie.
        bins = np.searchsorted(marks, scores, "left") + np.searchsorted(marks, scores, "right")
        count = 2 * len(marks) + 1
        sums = self._weigh(bins + count * self._genuine, 2 * count)

        with np.errstate(invalid="ignore"):
            rejected = np.pad(sums.reshape(2, count, -1).cumsum(1), ((0, 0), (1, 0), (0, 0)))
            right, fnmr = rejected / rejected[:, -1:]
        eer = eer_of_curve(1 - right.T, fnmr.T)
        auc = np.trapezoid(right, fnmr, axis=0)

        def deltas(values: np.ndarray) -> np.ndarray:
            return np.where(np.isnan(auc), np.nan, values)[1:] - values[0]

        gar = {fmr: deltas(np.where(1 - right <= float(fmr), 1 - fnmr, 0).max(0)) for fmr in GAR_FMRS}
        return BootstrapDeltas(deltas(eer), deltas(auc), gar)


def interval(value: float, deltas: np.ndarray, minimum: float = 0.0) -> tuple[float, float]:
    """Compute the percentile interval around `value`, the metric that all pairs gave."""
    low, high = np.clip(value + np.nanquantile(deltas, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]), minimum, 1)
    return float(low), float(high)


def paired_test(gap: float, deltas: np.ndarray) -> dict[str, float]:
    """Test whether two rows' EERs differ. `gap` is that difference, and `deltas` that of their deltas."""
    gaps = gap + deltas[~np.isnan(deltas)]
    low, high = interval(gap, deltas, minimum=-1)
    tail = min((gaps <= 0).sum(), (gaps >= 0).sum())
    return {"gap": gap, "low": low, "high": high, "p": min(1.0, 2 * (int(tail) + 1) / (len(gaps) + 1))}


def with_intervals(eer: float, auc: float, resampled: BootstrapDeltas | None) -> dict[str, float | None]:
    """Give the interval ends of the EER and AUC by column name. Without resamples they are None."""
    ends = (*interval(eer, resampled.eer), *interval(auc, resampled.auc)) if resampled else (None,) * 4
    return dict(zip(("eer_low", "eer_high", "auc_low", "auc_high"), ends, strict=True))


def bootstrap(people: np.ndarray, genuine: np.ndarray, resamples: int = RESAMPLES) -> Bootstrap | None:
    """Make a `Bootstrap`, or return None if there are too few people to resample."""
    resampler = Bootstrap(people, genuine, resamples)
    return resampler if resampler.people >= MIN_PEOPLE else None


def resample_scores(scores: np.ndarray, genuine: np.ndarray, people: np.ndarray) -> BootstrapDeltas | None:
    """Resample the people of a score file, or return None if they are too few."""
    if len(scores) > MAX_RESAMPLED:
        random = np.random.default_rng(0)
        classes = (np.flatnonzero(mask) for mask in (genuine, ~genuine))
        drawn = [random.choice(rows, min(len(rows), SAMPLED_PER_CLASS), replace=False) for rows in classes]
        chosen = np.sort(np.concatenate(drawn))
        scores, genuine, people = scores[chosen], genuine[chosen], people[chosen]
    # Numbered by first appearance, so that the resamples do not depend on how the file was read.
    _, first, numbers = np.unique(people, return_index=True, return_inverse=True)
    resampler = bootstrap(first.argsort().argsort()[numbers], genuine)
    return resampler(scores) if resampler else None
