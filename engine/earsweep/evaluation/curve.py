"""The definitions of the ROC and its metrics, from a few counts. This module needs NumPy alone.

`roc` and `metrics` gather those counts on a device, and `sorted_scores` gathers them in host memory.

Each distinct genuine score gives the ROC two corners: one with the threshold at the score, and one with the
threshold just above it. From one score's second corner to the next one's first, only the FMR moves.
"""

from dataclasses import dataclass

import numpy as np

from earsweep.evaluation.eer import IN_CACHE, eer_of_curve
from earsweep.evaluation.rates import FMR_POWERS, MIN_ERRORS, allowed_false_matches

Metrics = dict[str, float | None]

MAX_POINTS = 2000
_PER_GRID = (MAX_POINTS // 2 - 2) // 3  # scores kept by each of three grids, beside the EER point and ends


@dataclass(frozen=True)
class Roc:
    """The exact EER and AUC, with at most `MAX_POINTS` points of the curve."""

    eer: float
    auc: float
    fmr: np.ndarray  # [points] true corners of the curve, from FMR 1 to FMR 0
    fnmr: np.ndarray
    thresholds: np.ndarray  # a pair matches when its score is at least the threshold


def kept_points(total: int, impostors: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Choose the ROC's points, as ranks of genuine scores and numbers of rejected impostors. None keeps all.

    They lie evenly in FNMR, in log FNMR and in log FMR, so that ROC and DET plots are both smooth.
    """
    if total <= 3 * _PER_GRID:
        return None
    ranks = np.r_[np.linspace(0, total - 1, _PER_GRID), np.geomspace(1, total, _PER_GRID) - 1]
    rejected = impostors - np.geomspace(1, impostors, _PER_GRID)
    return ranks.astype(np.int64), rejected.astype(np.int64)


def roc_of(reduced: np.ndarray, total: int, impostors: int) -> Roc:
    """Build the ROC from the counts at K of the `total` genuine scores, the EER point first.

    `reduced` is [6, K]: the scores, the genuine scores below and up to each, the impostor scores below and
    up to each, and the numerator of the AUC.
    """
    scores, *tallies, wins = reduced
    fnmr = np.stack(tallies[:2], 1) / total  # [K, 2 corners]
    fmr = (impostors - np.stack(tallies[2:], 1)) / impostors

    distinct, kept = np.unique(scores.astype(np.float32), return_index=True)
    thresholds = np.stack([distinct, np.nextafter(distinct, np.float32(np.inf))], 1)
    return Roc(
        eer=float(eer_of_curve(fmr[0], fnmr[0])),
        auc=float(wins[0] / total / impostors),
        fmr=np.r_[1.0, fmr[kept].ravel(), 0.0],
        fnmr=np.r_[0.0, fnmr[kept].ravel(), 1.0],
        thresholds=np.r_[-np.inf, thresholds.ravel(), np.inf].astype(np.float32),
    )


def closest_threshold(thresholds: np.ndarray, fmr: np.ndarray, fnmr: np.ndarray) -> float:
    """Return the threshold whose FMR and FNMR are closest. Of equally close ones, the fewest errors win."""
    return float(thresholds[np.lexsort((fmr + fnmr, abs(fmr - fnmr).round(14)))[0]])


def hull_candidates(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Drop most points that cannot be corners of the lower hull, and return the others as [K, 2].

    The points are distinct, and rise in both coordinates. A corner turns left between its neighbours.
    """
    x, y = x.astype(float), y.astype(float)
    while (count := len(x)) > 2:
        dx, dy = x[1:] - x[:-1], y[1:] - y[:-1]
        turns = np.ones(count, bool)
        turns[1:-1] = dx[:-1] * dy[1:] > dy[:-1] * dx[1:]
        kept = np.flatnonzero(turns)
        x, y = x[kept], y[kept]
        if len(kept) > 0.8 * count:
            break
    return np.stack([x, y], 1)


def lower_hull(points: np.ndarray) -> np.ndarray:
    """Find the lower convex hull of [K, 2] points that rise in both coordinates."""
    distinct = points[np.r_[True, np.diff(points, axis=0).any(1)]]
    hull: list[tuple[float, float]] = []
    for x, y in hull_candidates(*distinct.T).tolist():
        while len(hull) > 1:
            (x0, y0), (x1, y1) = hull[-2:]
            if (x1 - x0) * (y - y1) > (y1 - y0) * (x - x1):
                break
            hull.pop()
        hull.append((x, y))
    return np.array(hull)


def rejected_at_fmrs(impostors: int) -> np.ndarray:
    """Return how many impostor scores must be rejected to keep to each FMR of `FMR_POWERS`."""
    return impostors - np.array([allowed_false_matches(f"1e-{power}", impostors) for power in FMR_POWERS])


def metrics_of(hull: np.ndarray, moments: np.ndarray, missed: np.ndarray) -> Metrics:
    """Compute the ROCCH-EER, minCllr, d' and the FNMR at fixed FMRs.

    Args:
        hull: The [K, 2] corners of the ROC's convex hull, as impostor and genuine scores rejected.
        moments: The [2, 2] means and mean squares of the genuine and impostor scores, about any one centre.
        missed: The genuine scores that are rejected at each of `rejected_at_fmrs`.
    """
    impostors, total = hull[-1].tolist()
    corners = hull / hull[-1]
    steps = np.diff(corners, axis=0)
    shares = np.where(steps > 0, steps / steps.sum(1, keepdims=True), 1)
    means, squares = moments
    spread = (squares - means**2).mean()
    metrics: Metrics = {
        "eer_rocch": float(eer_of_curve(1 - corners[:, 0], corners[:, 1])),
        "min_cllr": abs(float((steps * np.log2(shares)).sum() / 2)),
        "d_prime": float((means[0] - means[1]) / np.sqrt(spread)) if 0 < spread < np.inf else None,
    }
    for power, count in zip(FMR_POWERS, missed.tolist(), strict=True):
        metrics[f"fnmr_at_1e_{power}"] = count / total if impostors >= MIN_ERRORS * 10**power else None
    return metrics


def bin_scores(scores: np.ndarray, genuine: np.ndarray) -> dict[str, list[float]]:
    """Return the `edges` of the bins that span nearly all scores, and each class's per cent in them."""
    ends = [np.quantile(scores[mask].astype(float), [0.0005, 0.9995]) for mask in (genuine, ~genuine)]
    edges = np.linspace(np.min(ends), max(np.max(ends), np.min(ends) + 1e-6), 61)
    bins = {"edges": edges.tolist()}
    for name, mask in (("impostor", ~genuine), ("genuine", genuine)):
        bins[name] = (100 * np.histogram(scores[mask], edges)[0] / mask.sum()).tolist()
    return bins


def cllr(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """Compute the Cllr of scores that are natural-log likelihood ratios."""
    cost = 0.0
    for sign, scores in ((-1, genuine), (1, impostor)):
        for start in range(0, len(scores), IN_CACHE):
            part = sign * scores[start : start + IN_CACHE].astype(float, copy=False)
            softplus = np.log1p(np.exp(-abs(part))) + part.clip(min=0)  # several times faster than logaddexp
            cost += (softplus / len(scores)).sum() / 2
    return float(cost / np.log(2))
