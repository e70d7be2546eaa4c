"""The exact EER alone, without sorting the impostor scores.

A sample says roughly where the ROC crosses. One pass then counts the impostors under that stretch, and only
the few inside it are sorted.
"""

import numpy as np
from numpy.typing import ArrayLike

from earsweep.core.errors import EarsweepError
from earsweep.evaluation.roc import eer_between
from earsweep_kernels.threads import in_threads

SAMPLE = 2**17
MARGIN = 0.005  # of FMR + FNMR, to either side; over three times a sample's standard error
_IN_CACHE = 2**16


def _split(impostor: np.ndarray, low: float, high: float) -> tuple[int, np.ndarray]:
    """How many scores lie under `low`, and those from `low` to `high`, ascending."""

    def look(part: np.ndarray) -> tuple[int, np.ndarray]:
        under, inside = 0, []
        for start in range(0, len(part), _IN_CACHE):
            scores = part[start : start + _IN_CACHE]
            below = scores < low
            under += int(np.count_nonzero(below))
            inside.append(scores[~(below | (scores > high))])  # a NaN stays
        return under, np.concatenate(inside)

    counts, parts = zip(*in_threads(look, np.array_split(impostor, -(-len(impostor) // 2**22))), strict=True)
    return sum(counts), np.sort(np.concatenate(parts))


def exact_eer(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """As `roc(...).eer`. Raises `FloatingPointError` if any score is NaN."""
    ordered, sample = np.sort(genuine), np.sort(impostor[:: -(-len(impostor) // SAMPLE)])
    total, impostors = len(ordered), len(impostor)
    guess = np.arange(1, total + 1) / total + np.searchsorted(sample, ordered, "right") / len(sample) - 1
    first, last = np.searchsorted(guess, [-MARGIN, MARGIN]).clip(1, total) - [1, 0]
    for start, stop in ((first, min(last + 1, total)), (0, total)):  # the second, if the sample misled
        under, inside = _split(impostor, ordered[start], ordered[stop - 1])
        if np.isnan(ordered[-1]) or np.isnan(inside[-1:]).any():
            raise FloatingPointError("a score is NaN")
        accepted = impostors - under - np.searchsorted(inside, ordered[start:stop], "right")
        crossed = np.arange(start + 1, stop + 1) * impostors >= accepted * total
        if crossed[-1] and (start == 0 or not crossed[0]):
            break
    score = ordered[start + crossed.argmax()]
    fnmr = (
        np.array([np.searchsorted(ordered, score, "left"), np.searchsorted(ordered, score, "right")]) / total
    )
    rejected = under + np.array(
        [np.searchsorted(inside, score, "left"), np.searchsorted(inside, score, "right")]
    )
    return eer_between((impostors - rejected) / impostors, fnmr)


def _flat_scores(name: str, given: ArrayLike) -> np.ndarray:
    try:
        scores = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:  # ragged lists, and tensors that NumPy cannot read
        raise EarsweepError(f"{name}: not an array of scores ({error}).") from error
    if scores.dtype.kind not in "fiu" or not scores.size:
        raise EarsweepError(f"{name}: needs at least one score, and numbers only.")
    if np.ma.is_masked(given):
        raise EarsweepError(f"{name}: masked scores would count. Pass {name}.compressed().")
    return scores.ravel()


def checked_eer(genuine: ArrayLike, impostor: ArrayLike) -> float:
    """Of a user's scores, in any shape."""
    try:
        return exact_eer(_flat_scores("genuine", genuine), _flat_scores("impostor", impostor))
    except FloatingPointError as error:
        raise EarsweepError("A score is NaN. Leave out the comparisons that failed.") from error
