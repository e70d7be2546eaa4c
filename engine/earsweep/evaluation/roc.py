"""Compute the exact EER and AUC from counts, with a ROC that is small enough to store.

Each distinct genuine score gives the ROC two corners: one with the threshold at the score, and one with the
threshold just above it. From one score's second corner to the next one's first, only the FMR moves.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device, to_host
from earsweep.evaluation.eer import SIDES, eer_of_curve
from earsweep.scoring.reducers import Counts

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


def reduce_counts(counts: Counts) -> Tensor:
    """Choose K genuine scores on the device, the EER point first, and gather their counts.

    The [6, K] float64 result holds the scores, the genuine scores below and up to each, the impostor scores
    below and up to each, and the numerator of the AUC.
    """
    genuine, total, impostors = counts.genuine, len(counts.genuine), counts.impostors
    device = genuine.device

    # The first genuine score at whose second corner the FNMR has reached the FMR.
    fnmr = torch.arange(1, total + 1, dtype=torch.float64, device=device).div_(total)
    eer_point = (fnmr < counts.up_to.double().neg_().add_(impostors).div_(impostors)).sum()

    if total <= 3 * _PER_GRID:
        spread = torch.arange(total, device=device)
    else:  # evenly in FNMR, in log FNMR and in log FMR, so that ROC and DET plots are both smooth
        ranks = np.r_[np.linspace(0, total - 1, _PER_GRID), np.geomspace(1, total, _PER_GRID) - 1]
        rejected = impostors - np.geomspace(1, impostors, _PER_GRID)
        by_fmr = torch.searchsorted(counts.below, to_device(rejected.astype(np.int64), device))
        spread = torch.cat([to_device(ranks.astype(np.int64), device), by_fmr.clamp(max=total - 1)])

    chosen = torch.cat([eer_point[None], spread]).clamp_(max=total - 1)  # a NaN may leave no EER point
    scores = genuine.index_select(0, chosen)
    wins = (counts.below + counts.up_to).sum(dtype=torch.float64) / 2  # a tie counts half
    genuine_counts = [torch.searchsorted(genuine, scores, side=side) for side in SIDES]
    impostor_counts = [each.index_select(0, chosen) for each in (counts.below, counts.up_to)]
    facts = scores, *genuine_counts, *impostor_counts, wins.expand(len(chosen))
    return torch.stack([fact.double() for fact in facts])


def roc(counts: Counts) -> Roc:
    """Compute the ROC. Raises `FloatingPointError` if any score was NaN."""
    return roc_of(counts, *to_host(counts.has_nan, reduce_counts(counts)))


def roc_of(counts: Counts, has_nan: np.ndarray, reduced: np.ndarray) -> Roc:
    """Finish `roc` from the result of `reduce_counts`, once that is on the host."""
    if has_nan:
        raise FloatingPointError("a score is NaN")
    scores, *tallies, wins = reduced
    fnmr = np.stack(tallies[:2], 1) / len(counts.genuine)  # [K, 2 corners]
    fmr = (counts.impostors - np.stack(tallies[2:], 1)) / counts.impostors

    distinct, kept = np.unique(scores.astype(np.float32), return_index=True)
    thresholds = np.stack([distinct, np.nextafter(distinct, np.float32(np.inf))], 1)
    return Roc(
        eer=float(eer_of_curve(fmr[0], fnmr[0])),
        auc=float(wins[0] / len(counts.genuine) / counts.impostors),
        fmr=np.r_[1.0, fmr[kept].ravel(), 0.0],
        fnmr=np.r_[0.0, fnmr[kept].ravel(), 1.0],
        thresholds=np.r_[-np.inf, thresholds.ravel(), np.inf].astype(np.float32),
    )
