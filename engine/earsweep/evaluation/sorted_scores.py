"""The ROC and the metrics of scores in host memory, by sorting both classes, with NumPy alone."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from earsweep.evaluation import curve
from earsweep.evaluation.curve import Metrics, Roc
from earsweep.evaluation.eer import IN_CACHE, SIDES, eer_rank


class SortedScores:
    """Sorted copies of the `genuine` and the `impostor` scores, which must be finite."""

    def __init__(self, scores: np.ndarray, is_genuine: np.ndarray) -> None:
        self.genuine = genuine = scores.compress(is_genuine)
        self.impostor = impostor = scores.compress(~is_genuine)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(np.ndarray.sort, (genuine, impostor)))
        up_to = partial(impostor.searchsorted, side="right")
        self._at_eer = eer_rank(genuine, lambda ranks: up_to(genuine[ranks]), len(impostor))

    def threshold_at_eer(self) -> float:
        """Find the score that, as a threshold, brings the FMR and FNMR closest together."""
        genuine, impostor = classes = self.genuine, self.impostor
        (score,) = genuine[self._at_eer]
        # The two rates cross just above this score, or earlier, where the FMR falls to the FNMR below it.
        allowed = int(genuine.searchsorted(score)) * len(impostor) // len(genuine)
        last = min(score, impostor[-1 - allowed])
        higher = (each[each.searchsorted(last, "right") :][:1] for each in classes)
        thresholds = np.unique(np.concatenate([[last], *higher]))
        fmr = (len(impostor) - impostor.searchsorted(thresholds)) / len(impostor)
        return curve.closest_threshold(thresholds, fmr, genuine.searchsorted(thresholds) / len(genuine))

    def _tally(self, start: int) -> tuple[float, np.ndarray]:
        """Return a block of genuine scores' part of the AUC's numerator, and its candidates for the hull."""
        block = self.genuine[start : start + IN_CACHE]
        low, high = self.impostor.searchsorted(block[0]), self.impostor.searchsorted(block[-1], "right")
        window = self.impostor[low:high]
        below = window.searchsorted(block)
        tied = np.flatnonzero(window.take(below, mode="clip") == block) if len(window) else below[:0]
        ties = (window.searchsorted(block[tied], "right") - below[tied]).sum()
        wins = low * len(block) + below.sum() + ties / 2  # a tie counts half
        moved = np.flatnonzero(np.diff(below, prepend=-1) > 0)
        return wins, curve.hull_candidates(low + below[moved], start + moved)

    def _moments(self, scores: np.ndarray) -> np.ndarray:
        """Return the mean and the mean square. For precision, the genuine median is subtracted."""
        sums = np.zeros(2)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(scores), IN_CACHE):
                centred = scores[start : start + IN_CACHE] - self.genuine[len(self.genuine) // 2]
                sums += centred.sum(), np.square(centred, out=centred).sum()
        return sums / len(scores)

    def _missed(self, rejected: np.ndarray) -> np.ndarray:
        """Count the genuine scores that are rejected along with each number of impostor scores."""
        return np.where(rejected > 0, self.genuine.searchsorted(self.impostor[rejected - 1], "right"), 0)

    def _roc(self, wins: float) -> Roc:
        genuine, impostor = self.genuine, self.impostor
        total, impostors = len(genuine), len(impostor)
        kept = curve.kept_points(total, impostors)
        spread = np.r_[kept[0], self._missed(kept[1])] if kept else np.arange(total)
        scores = genuine.take(np.r_[self._at_eer, spread], mode="clip")
        counts = [each.searchsorted(scores, side) for each in (genuine, impostor) for side in SIDES]
        return curve.roc_of(np.stack([scores, *counts, np.full(len(scores), wins)]), total, impostors)

    def measure(self) -> tuple[Roc, Metrics]:
        """Compute the ROC and every metric, with the EER, the AUC and the Cllr."""
        total, impostors = len(self.genuine), len(self.impostor)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            cllr = pool.submit(curve.cllr, self.genuine, self.impostor)
            moments = pool.map(self._moments, (self.genuine, self.impostor))
            wins, points = zip(*pool.map(self._tally, range(0, total, IN_CACHE)), strict=True)
        hull = curve.lower_hull(np.vstack([(0, 0), *points, (impostors, total)]))
        missed = self._missed(curve.rejected_at_fmrs(impostors))
        with np.errstate(over="ignore", invalid="ignore"):  # huge scores have no d', and no fp32 thresholds
            roc = self._roc(sum(wins))
            metrics = curve.metrics_of(hull, np.stack([*moments], 1), missed)
        return roc, {"eer": roc.eer, "auc": roc.auc, "cllr": cllr.result(), **metrics}
