"""What other systems' scores mean: which comparisons failed, and which end is a match."""

import logging
import re

import numpy as np

from earsweep.core.errors import EarsweepError

log = logging.getLogger(__name__)

_SAMPLE = 2**12  # scores of a class that tell its order and its kind of number
_REVERSED_AUC = 0.4  # pairs share people, so chance alone moves an AUC further than the test below allows
_REVERSED_ERRORS = 2.5  # standard errors of the Mann-Whitney test; five scores against five can reach that
_FAR = 10  # times the range of all other scores


def _sample(scores: np.ndarray) -> np.ndarray:
    """Return evenly spaced scores in ascending order, without NaN."""
    taken = scores[:: -(-len(scores) // _SAMPLE)]
    return np.sort(taken[~np.isnan(taken)])


def is_reversed(genuine: np.ndarray, impostor: np.ndarray) -> bool:
    """Tell whether the genuine scores lie clearly below the impostor scores. Failed ones have no say."""
    genuine, impostor = _sample(genuine), _sample(impostor)
    if not (pairs := len(genuine) * len(impostor)):
        return False
    auc = (impostor.searchsorted(genuine) + impostor.searchsorted(genuine, "right")).sum() / 2 / pairs
    error = np.sqrt((len(genuine) + len(impostor) + 1) / 12 / pairs)
    return bool(auc < min(_REVERSED_AUC, 0.5 - _REVERSED_ERRORS * error))


def _ends(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest score, without NaN."""
    return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))


def _is_code(end: float, values: np.ndarray) -> bool:
    """Tell whether the lowest or highest value is a code, such as -1 or 9999, that lies off the scale."""
    if not (end == -1 or abs(end) >= 2**31 - 1 or re.fullmatch(r"-?(99+|10{3,}|65535)\.0", str(end))):
        return False
    others = values[values != end]
    if len(levels := np.unique(_sample(others)) if len(others) else others) < 2:
        return False
    low, high = _ends(others)
    is_graded = len(levels) > 10 or bool((levels % 1).any())
    return is_graded and (end < 0 <= low or max(low - end, end - high) > _FAR * (high - low))


def without_codes(values: np.ndarray, distance: bool, source: str) -> np.ndarray:
    """Replace a code for a failed comparison by NaN. `source` names the scores in messages."""
    while codes := [end for end in _ends(values) if _is_code(end, values)]:
        end = codes[0]
        if end > 0 and not distance:
            raise EarsweepError(
                f"{source}: the score {end:g} lies far above all others, and may mark a comparison that "
                "failed. Write nan for it if so, and otherwise a score just above the others."
            )
        log.info("%s: %g lies off the scale of the scores, and is read as a failed comparison.", source, end)
        values = np.where(values == end, np.nan, values)
    return values


def failed_lowest(similarities: np.ndarray) -> np.ndarray:
    """Give each NaN a finite score just below all others, so that it is a non-match in every metric."""
    if not (failed := np.isnan(similarities)).any():
        return similarities
    low, high = _ends(similarities)
    step = 1e-6 * (max(abs(low), abs(high)) or 1)  # the ROC's thresholds are fp32
    return np.where(failed, low - step, similarities)
