"""Intervals and paired tests for the nested EER, which measures each fold of people with its own choice."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from earsweep.evaluation.eer import exact_eer
from earsweep.evaluation.intervals import MIN_PEOPLE, RESAMPLES, Bootstrap, paired_test

# Each fold helps to choose for the others, so their errors go together. Among equal rows that doubles the
# variance of their mean, and resamples with fixed choices do not see it.
# bench/accuracy/nested_comparison.py measures the result.
CHOICE_SPREAD = 2**0.5


class NestedEer(NamedTuple):
    eer: float  # the mean over the folds
    deltas: np.ndarray  # [resamples]


def _rate_gaps(scores: np.ndarray, genuine: np.ndarray) -> np.ndarray:
    """Replace each score by the FNMR minus the FMR at it. That keeps their order, and is 0 at the EER."""
    values, places = np.unique(scores, return_inverse=True)
    shares = sum(np.bincount(places[own], minlength=len(values)) / own.sum() for own in (genuine, ~genuine))
    return (np.cumsum(shares) - shares / 2 - 1)[places]


class FoldBootstrap:
    """Resamples people for a mean of the folds' EERs. Every system gets the same resamples.

    A fold may have too few people to resample on its own. So the folds' scores are put on one scale, on
    which their EER thresholds coincide, and all people are resampled together.
    """

    def __init__(
        self,
        masks: Mapping[int, tuple[np.ndarray, np.ndarray]],  # from `fold_masks`, and not empty
        people: np.ndarray,  # [T, 2]
        genuine: np.ndarray,  # [T] bool
        resamples: int = RESAMPLES,
    ) -> None:
        self._trials = [np.flatnonzero(held_out) for _, held_out in masks.values()]
        self._genuine = [genuine[own] for own in self._trials]
        used = np.concatenate(self._trials)
        self._resampler = Bootstrap(people[used], genuine[used], resamples)
        self.has_enough_people = self._resampler.people >= MIN_PEOPLE
        # Resamples of a few people vary too little. This factor holds the level in simulations from 4 on.
        self._spread = CHOICE_SPREAD * (1 + (MIN_PEOPLE / self._resampler.people) ** 2)

    def __call__(self, by_fold: Iterable[np.ndarray]) -> NestedEer:
        """Measure a system. `by_fold` gives, for each fold, the [T] scores of what was chosen for it."""
        parts = zip(by_fold, self._trials, self._genuine, strict=True)
        folds = [(scores[trials], genuine) for scores, trials, genuine in parts]
        eer = np.mean([exact_eer(scores[genuine], scores[~genuine]) for scores, genuine in folds])
        pooled = np.concatenate([_rate_gaps(*fold) for fold in folds])
        return NestedEer(float(eer), self._spread * self._resampler(pooled).eer)


def nested_test(a: NestedEer, b: NestedEer) -> dict[str, float]:
    """Run `paired_test` on a's EER minus b's."""
    return paired_test(a.eer - b.eer, a.deltas - b.deltas)
