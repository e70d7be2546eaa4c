"""The genuine accept rate (GAR) at the false match rates where systems are run, with its interval."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from earsweep.evaluation.intervals import interval, resample_scores
from earsweep.evaluation.rates import GAR_FMRS
from earsweep.evaluation.thresholds import Fold, thresholds

ENROLLED = (1, 5)  # images of a subject


def _enrolments(subjects: np.ndarray, images: int) -> np.ndarray:
    """Deal each subject's rows at random into [E, images] enrolments. Rows that are left over only probe."""
    order = np.random.default_rng(0).permutation(len(subjects))
    rows = (order[subjects[order] == subject] for subject in np.unique(subjects))
    return np.concatenate([own[: len(own) // images * images].reshape(-1, images) for own in rows])


def _trials(fold: Fold, images: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compare each enrolment with every other image. Returns the scores, which are genuine, and the people.

    As in `match`, an enrolment's score is that of its best image.
    """
    enrolments = _enrolments(fold.subjects, images)
    scores = (fold.templates @ fold.templates.T)[enrolments].max(1)
    probes = np.arange(len(fold.subjects))
    is_trial = probes > enrolments if images == 1 else (probes != enrolments[..., None]).all(1)
    enrolment, probe = np.nonzero(is_trial)
    rows = np.c_[enrolments[enrolment, 0], probe]
    return scores[is_trial], np.equal(*fold.subjects[rows].T), fold.people[rows]


def _rates(folds: Sequence[Fold], images: int) -> dict[str, dict[str, float | None]]:
    """Measure the GAR at each FMR that has enough impostor trials, with one threshold for all folds."""
    scores, genuine, people = map(
        np.concatenate, zip(*(_trials(fold, images) for fold in folds), strict=True)
    )
    found = thresholds([(scores[genuine], scores[~genuine])])
    measurable = {fmr: value for fmr in GAR_FMRS if (value := found[fmr]) is not None and genuine.any()}
    resampled = resample_scores(scores, genuine, people) if measurable else None
    rates = {}
    for fmr, threshold in measurable.items():
        gar = float((scores[genuine] >= threshold).mean())
        # If all genuine trials fall on one side, so do all resamples, and they would claim certainty.
        low, high = interval(gar, resampled.gar[fmr]) if resampled and 0 < gar < 1 else (None, None)
        rates[fmr] = {"gar": gar, "low": low, "high": high}
    return rates


def accept_rates(folds: Sequence[Fold]) -> list[dict[str, Any]]:
    """List the `gar` and its interval, `low` to `high`, by the images `enrolled` and the `fmr`.

    What too few trials or people cannot measure is None.
    """
    rates = {images: _rates(folds, images) for images in ENROLLED}
    blank = dict.fromkeys(("gar", "low", "high"))
    points = product(ENROLLED, GAR_FMRS)
    return [{"enrolled": images, "fmr": fmr, **rates[images].get(fmr, blank)} for images, fmr in points]
