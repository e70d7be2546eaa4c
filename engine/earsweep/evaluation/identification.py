"""The metrics of one-to-many identification: ranks, and FNIR against FPIR."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from earsweep.evaluation.rates import MIN_ERRORS, allowed_false_matches, lowest_threshold

FPIR_POWERS = (1, 2, 3)


@dataclass(frozen=True)
class Searches:
    """The outcome of each probe's search. A subject's score is that of its best gallery entry."""

    ranks: np.ndarray  # [mated] of the probe's own subject; a tie counts against it
    own_scores: np.ndarray  # [mated]
    stranger_scores: np.ndarray  # [non-mated] each one's best score, ascending

    def cmc(self, length: int) -> list[float]:
        """Return the share of mated probes within rank 1, 2 and so on. It is empty if there are none."""
        counts = np.bincount(self.ranks - 1, minlength=length)[:length]
        return (counts.cumsum() / len(self.ranks)).tolist() if len(self.ranks) else []

    @cached_property
    def _first(self) -> np.ndarray:
        return np.sort(self.own_scores[self.ranks == 1])

    def rates(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the FPIR and the FNIR at each threshold. It needs both kinds of probe."""
        rejected = np.searchsorted(self.stranger_scores, thresholds)
        found = len(self._first) - np.searchsorted(self._first, thresholds)
        return 1 - rejected / len(self.stranger_scores), 1 - found / len(self.ranks)

    def fnir_at_fpir(self, power: int) -> float | None:
        """Return the FNIR at an FPIR of 10^-power, or None if the probes are too few."""
        allowed = allowed_false_matches(f"1e-{power}", len(self.stranger_scores))
        if allowed < MIN_ERRORS or not len(self.ranks):
            return None
        return self.rates(lowest_threshold(self.stranger_scores, allowed))[1].item()

    def curve(self, points: int = 500) -> list[dict[str, float]]:
        """Return points of FNIR against FPIR, evenly spaced in the logarithm of the FPIR."""
        if not (count := len(self.stranger_scores)) or not len(self.ranks):
            return []
        allowed = np.geomspace(1, count, points).round().astype(int) - 1
        thresholds = np.unique([*lowest_threshold(self.stranger_scores, allowed), self.stranger_scores[0]])
        columns = np.transpose([thresholds, *self.rates(thresholds)]).tolist()
        return [dict(zip(("threshold", "fpir", "fnir"), point, strict=True)) for point in columns]
