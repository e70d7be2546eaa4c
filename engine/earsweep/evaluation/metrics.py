"""Gather on a device what the ROCCH-EER, minCllr, d' and the FNMR at fixed FMRs need."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import to_device, to_host
from earsweep.evaluation.curve import Metrics, Roc, lower_hull, metrics_of, rejected_at_fmrs
from earsweep.evaluation.roc import finish_roc, reduce_counts
from earsweep.scoring.tally import Counts
from earsweep_kernels.threads import in_threads

COARSE_HULL = 4096  # points of a first hull, which rules most others out on the device


def moments(scores: Tensor, genuine: Tensor) -> Tensor:
    """Sum the scores and their squares, as [2] float64. For precision, the genuine median is subtracted."""
    sums = scores.new_zeros(2, dtype=torch.float64)
    for part in scores.split(tuning.MOMENT_SCORES(scores.device)):
        centred = part - genuine.narrow(0, len(genuine) // 2, 1)
        sums += torch.stack([centred.sum(), centred.square_().sum()])
    return sums


def sorted_parts(scores: int, genuine: int) -> int:
    """Choose how many parts a CPU sorts in parallel. Each part costs a search per genuine score."""
    return max(1, min(4 * torch.get_num_threads(), scores // max(tuning.MIN_SORT_PART, 16 * genuine)))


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


def _hull(counts: Counts, coarse: np.ndarray) -> np.ndarray:
    """Find the [K, 2] corners of the ROC's convex hull, as impostor and genuine scores rejected.

    `coarse` is [2, K]: the impostor and genuine scores below every few genuine scores.
    """
    total, below = len(counts.genuine), counts.below
    end = (counts.impostors, total)
    corners = lower_hull(np.vstack([(0, 0), coarse.T, end]))
    if total > COARSE_HULL:  # a corner lies on or to the right of the coarse hull, at its own height
        x, y = to_device(corners.T.astype(float), below.device).contiguous()
        rank = torch.arange(total, dtype=torch.float64, device=below.device)
        edge = torch.searchsorted(y, rank, side="right") - 1
        outside = below + 1 >= x[edge] + (rank - y[edge]) * (x.diff() / y.diff().clamp(min=1))[edge]
        (marked,) = to_host(torch.where(outside, below, -1))  # choosing on the device would take another wait
        ranks = np.flatnonzero(marked >= 0)
        corners = lower_hull(np.vstack([(0, 0), np.c_[marked[ranks], ranks], end]))
    return corners


def measure(counts: Counts, *extras: Tensor) -> tuple[Roc, Metrics, list[np.ndarray]]:
    """Compute the ROC and the other metrics, with two host waits at most.

    `extras` are copied to the host in the same wait, and returned last. Raises `FloatingPointError` if any
    score was NaN.
    """
    total, impostors, below = len(counts.genuine), counts.impostors, counts.below
    step = -(-total // COARSE_HULL)
    has_nan, reduced, coarse, means, missed, *arrived = to_host(
        counts.has_nan,
        reduce_counts(counts),
        torch.stack([below[::step], torch.arange(0, total, step, device=below.device)]),
        torch.stack([moments(counts.genuine, counts.genuine) / total, counts.moments / impostors], 1),
        torch.searchsorted(below, to_device(rejected_at_fmrs(impostors), below.device)),
        *extras,
    )
    curve = finish_roc(counts, has_nan, reduced)
    return curve, metrics_of(_hull(counts, coarse), means, missed), arrived


def all_metrics(genuine: np.ndarray, impostor_batches: Iterable[np.ndarray]) -> tuple[Roc, Metrics]:
    """Compute the ROC and every metric, with the EER and AUC, from scores in host memory."""
    curve, metrics, _ = measure(count_scores(genuine, impostor_batches))
    return curve, {"eer": curve.eer, "auc": curve.auc, **metrics}
