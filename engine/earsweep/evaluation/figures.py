"""Counts -> the figures beyond EER and AUC. All are exact."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from scipy.optimize import isotonic_regression
from scipy.special import xlogy
from torch import Tensor

from earsweep.evaluation.roc import Roc, roc
from earsweep.scoring.reducers import Counts, moments, sorted_parts
from earsweep_kernels.threads import in_threads

Figures = dict[str, float | None]

FMR_POWERS = (2, 3, 4, 5)
_COARSE = 4096  # points of a first hull, which rules most others out on the device


def count_scores(genuine: np.ndarray, impostor_batches: Iterable[np.ndarray]) -> Counts:
    """The counts of scores that are at hand, in their own precision."""
    ordered, impostors = np.sort(genuine), 0
    below, up_to = np.zeros((2, len(ordered)), np.int64)
    scores = torch.from_numpy(ordered)
    has_nan, sums = scores[-1].isnan(), torch.zeros(2, dtype=torch.float64)
    parts = (
        np.array_split(one, sorted_parts(len(one), len(ordered))) for one in impostor_batches if len(one)
    )
    for batch in chain.from_iterable(in_threads(np.sort, together) for together in parts):
        below += np.searchsorted(batch, ordered, "left")
        up_to += np.searchsorted(batch, ordered, "right")
        has_nan |= bool(np.isnan(batch[-1]))
        sums += moments(torch.from_numpy(batch), scores)
        impostors += len(batch)
    return Counts(scores, torch.from_numpy(below), torch.from_numpy(up_to), impostors, has_nan, sums)


def _lower_hull(points: np.ndarray) -> np.ndarray:
    """Of [K, 2] points that rise in both coordinates. Pooling adjacent violators finds the same corners."""
    points = points[np.r_[True, np.diff(points, axis=0).any(1)]]
    steps = np.diff(points, axis=0)
    return points[isotonic_regression(steps[:, 1] / steps.sum(1), weights=steps.sum(1)).blocks]


def hull(counts: Counts) -> np.ndarray:
    """[K, 2] the corners of the ROC's convex hull, as shares of impostor and genuine scores rejected."""
    total, below = len(counts.genuine), counts.below
    rank, end = torch.arange(total, device=below.device), (counts.impostors, total)

    def hull_of(chosen: Tensor | slice) -> np.ndarray:
        points = torch.stack([below[chosen], rank[chosen]], 1).cpu().numpy()
        return _lower_hull(np.vstack([(0, 0), points, end]))

    corners = hull_of(slice(None, None, -(-total // _COARSE)))
    if total > _COARSE:  # a corner lies on or to the right of the coarse hull, at its own height
        x, y = torch.as_tensor(corners.T.copy(), dtype=torch.float64, device=below.device)
        edge = torch.searchsorted(y, rank.double(), side="right") - 1
        corners = hull_of(below + 1 >= x[edge] + (rank - y[edge]) * (x.diff() / y.diff().clamp(min=1))[edge])
    return corners / end


def more_figures(counts: Counts) -> Figures:
    corners, total, impostors = hull(counts), len(counts.genuine), counts.impostors
    fmr, fnmr = 1 - corners[:, 0], corners[:, 1]
    steps = np.diff(corners, axis=0)
    figures: Figures = {
        "eer_rocch": float(np.interp(0, fnmr - fmr, fnmr)),
        "min_cllr": abs(float(xlogy(steps, steps / steps.sum(1, keepdims=True)).sum() / 2 / np.log(2))),
    }

    shares = [moments(counts.genuine, counts.genuine) / total, counts.moments / impostors]
    means, squares = torch.stack(shares, 1).cpu().numpy()
    spread = (squares - means**2).mean()
    figures["d_prime"] = float((means[0] - means[1]) / np.sqrt(spread)) if 0 < spread < np.inf else None

    rejected = torch.tensor([impostors - impostors // 10**power for power in FMR_POWERS])
    missed = torch.searchsorted(counts.below, rejected.to(counts.below.device)).tolist()
    for power, count in zip(FMR_POWERS, missed, strict=True):
        figures[f"fnmr_at_1e_{power}"] = count / total if impostors >= 10 * 10**power else None
    return figures


def all_figures(genuine: np.ndarray, impostor_batches: Iterable[np.ndarray]) -> tuple[Roc, Figures]:
    counts = count_scores(genuine, impostor_batches)
    curve = roc(counts)
    return curve, {"eer": curve.eer, "auc": curve.auc, **more_figures(counts)}


def cllr(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """Of scores that are natural-log likelihood ratios."""
    costs = np.logaddexp(0, -genuine).mean(dtype=float) + np.logaddexp(0, impostor).mean(dtype=float)
    return float(costs / 2 / np.log(2))
