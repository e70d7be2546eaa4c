"""Exact metrics beyond the EER and AUC: ROCCH-EER, minCllr, d' and the FNMR at fixed FMRs."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from scipy.optimize import isotonic_regression
from scipy.special import xlogy
from torch import Tensor

from earsweep.core.device import to_device, to_host
from earsweep.evaluation.eer import eer_of_curve
from earsweep.evaluation.roc import Roc, reduce_counts, roc_of
from earsweep.scoring.reducers import Counts, moments, sorted_parts
from earsweep_kernels.threads import in_threads

Metrics = dict[str, float | None]

FMR_POWERS = (2, 3, 4, 5)
COARSE_HULL = 4096  # points of a first hull, which rules most others out on the device


def count_scores(genuine: np.ndarray, impostor_batches: Iterable[np.ndarray]) -> Counts:
    """Tally scores that are already in host memory, in their own precision."""
    ordered, impostors = np.sort(genuine), 0
    below, up_to = np.zeros((2, len(ordered)), np.int64)
    scores = torch.from_numpy(ordered)
    has_nan, sums = scores[-1].isnan(), torch.zeros(2, dtype=torch.float64)
    batches = (batch for batch in impostor_batches if len(batch))
    parts = (np.array_split(batch, sorted_parts(len(batch), len(ordered))) for batch in batches)
    for batch in chain.from_iterable(in_threads(np.sort, together) for together in parts):
        below += np.searchsorted(batch, ordered, "left")
        up_to += np.searchsorted(batch, ordered, "right")
        has_nan |= bool(np.isnan(batch[-1]))
        sums += moments(torch.from_numpy(batch), scores)
        impostors += len(batch)
    return Counts(scores, torch.from_numpy(below), torch.from_numpy(up_to), impostors, has_nan, sums)


def _lower_hull(points: np.ndarray) -> np.ndarray:
    """Find the lower convex hull of [K, 2] points that rise in both coordinates, by isotonic regression."""
    points = points[np.r_[True, np.diff(points, axis=0).any(1)]]
    steps = np.diff(points, axis=0)
    return points[isotonic_regression(steps[:, 1] / steps.sum(1), weights=steps.sum(1)).blocks]


def _hull(counts: Counts, coarse: np.ndarray) -> np.ndarray:
    """Find the [K, 2] corners of the ROC's convex hull, as shares of impostor and genuine scores rejected.

    `coarse` is [2, K]: the impostor and genuine scores below every few genuine scores.
    """
    total, below = len(counts.genuine), counts.below
    end = (counts.impostors, total)
    corners = _lower_hull(np.vstack([(0, 0), coarse.T, end]))
    if total > COARSE_HULL:  # a corner lies on or to the right of the coarse hull, at its own height
        x, y = to_device(corners.T.astype(float), below.device).contiguous()
        rank = torch.arange(total, dtype=torch.float64, device=below.device)
        edge = torch.searchsorted(y, rank, side="right") - 1
        outside = below + 1 >= x[edge] + (rank - y[edge]) * (x.diff() / y.diff().clamp(min=1))[edge]
        (marked,) = to_host(torch.where(outside, below, -1))  # choosing on the device would take another wait
        ranks = np.flatnonzero(marked >= 0)
        corners = _lower_hull(np.vstack([(0, 0), np.c_[marked[ranks], ranks], end]))
    return corners / end


def measure(counts: Counts, *extras: Tensor) -> tuple[Roc, Metrics, list[np.ndarray]]:
    """Compute the ROC and the other metrics, with two host waits at most.

    `extras` are copied to the host in the same wait, and returned last. Raises `FloatingPointError` if any
    score was NaN.
    """
    total, impostors, below = len(counts.genuine), counts.impostors, counts.below
    step = -(-total // COARSE_HULL)
    rejected = np.array([impostors - impostors // 10**power for power in FMR_POWERS])
    has_nan, reduced, coarse, (means, squares), missed, *arrived = to_host(
        counts.has_nan,
        reduce_counts(counts),
        torch.stack([below[::step], torch.arange(0, total, step, device=below.device)]),
        torch.stack([moments(counts.genuine, counts.genuine) / total, counts.moments / impostors], 1),
        torch.searchsorted(below, to_device(rejected, below.device)),
        *extras,
    )
    curve = roc_of(counts, has_nan, reduced)
    corners = _hull(counts, coarse)

    fmr, fnmr = 1 - corners[:, 0], corners[:, 1]
    steps = np.diff(corners, axis=0)
    spread = (squares - means**2).mean()
    metrics: Metrics = {
        "eer_rocch": float(eer_of_curve(fmr, fnmr)),
        "min_cllr": abs(float(xlogy(steps, steps / steps.sum(1, keepdims=True)).sum() / 2 / np.log(2))),
        "d_prime": float((means[0] - means[1]) / np.sqrt(spread)) if 0 < spread < np.inf else None,
    }
    for power, count in zip(FMR_POWERS, missed.tolist(), strict=True):
        metrics[f"fnmr_at_1e_{power}"] = count / total if impostors >= 10 * 10**power else None
    return curve, metrics, arrived


def all_metrics(genuine: np.ndarray, impostor_batches: Iterable[np.ndarray]) -> tuple[Roc, Metrics]:
    """Compute the ROC and every metric, with the EER and AUC, from scores in host memory."""
    curve, metrics, _ = measure(count_scores(genuine, impostor_batches))
    return curve, {"eer": curve.eer, "auc": curve.auc, **metrics}


def cllr(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """Compute the Cllr of scores that are natural-log likelihood ratios."""
    costs = np.logaddexp(0, -genuine).mean(dtype=float) + np.logaddexp(0, impostor).mean(dtype=float)
    return float(costs / 2 / np.log(2))
