"""Compute the ROC, with the exact EER and AUC, from counts on a device."""

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device, to_host
from earsweep.evaluation.curve import Roc, kept_points, roc_of
from earsweep.evaluation.eer import SIDES, eer_rank
from earsweep.scoring.tally import Counts


def reduce_counts(counts: Counts) -> Tensor:
    """Choose K genuine scores on the device, and gather the [6, K] float64 counts that `roc_of` takes."""
    genuine, total, impostors = counts.genuine, len(counts.genuine), counts.impostors
    device = genuine.device
    at_eer = eer_rank(genuine, counts.up_to.take, impostors, one_round=True)
    if kept := kept_points(total, impostors):
        spread = [to_device(kept[0], device), torch.searchsorted(counts.below, to_device(kept[1], device))]
    else:
        spread = [torch.arange(total, device=device)]
    chosen = torch.cat([at_eer, *spread]).clamp_(max=total - 1)  # a NaN may leave no EER point
    scores = genuine.index_select(0, chosen)
    wins = (counts.below + counts.up_to).sum(dtype=torch.float64) / 2  # a tie counts half
    genuine_counts = [torch.searchsorted(genuine, scores, side=side) for side in SIDES]
    impostor_counts = [each.index_select(0, chosen) for each in (counts.below, counts.up_to)]
    tallies = torch.stack([*genuine_counts, *impostor_counts]).double()
    return torch.cat([scores.double()[None], tallies, wins.expand(1, len(chosen))])


def roc(counts: Counts) -> Roc:
    """Compute the ROC. Raises `FloatingPointError` if any score was NaN."""
    return finish_roc(counts, *to_host(counts.has_nan, reduce_counts(counts)))


def finish_roc(counts: Counts, has_nan: np.ndarray, reduced: np.ndarray) -> Roc:
    """Finish `roc` from the result of `reduce_counts`, once that is on the host."""
    if has_nan:
        raise FloatingPointError("a score is NaN")
    return roc_of(reduced, len(counts.genuine), counts.impostors)
