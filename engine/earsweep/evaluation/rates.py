"""Thresholds that keep to a false match rate, or to a false positive identification rate."""

from fractions import Fraction

import numpy as np

FMR_POWERS = (2, 3, 4, 5, 6)  # the FNMR is given at each FMR of 10^-power
THRESHOLD_FMRS = tuple(f"1e-{power}" for power in FMR_POWERS[:3])  # those whose thresholds are given too
GAR_FMRS = THRESHOLD_FMRS[:2]  # those at which an encoder's genuine accept rate is given
MIN_ERRORS = 10  # a rate is measured only where that many errors are expected


def allowed_false_matches(fmr: float | str, impostors: int) -> int:
    return int(Fraction(str(fmr)) * impostors)  # in floats, 0.29 x 100 is below 29


def lowest_threshold(impostor: np.ndarray, allowed: int | np.ndarray) -> np.ndarray:
    """Return the lowest threshold that at most `allowed` of the ascending impostor scores reach."""
    return np.nextafter(impostor[-1 - allowed], np.inf)
