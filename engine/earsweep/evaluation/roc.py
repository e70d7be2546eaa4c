"""Compute the ROC, with the exact EER and AUC, from counts on a device."""

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device, to_host
from earsweep.evaluation.curve import Roc, kept_points, roc_of
from earsweep.evaluation.eer import SIDES
from earsweep.scoring.tally import Counts


def reduce_counts(counts: Counts) -> Tensor:
    """Choose K genuine scores on the device, and gather the [6, K] float64 counts that `roc_of` takes."""
    genuine, total, impostors = counts.genuine, len(counts.genuine), counts.impostors
    device = genuine.device

    # The first genuine score at whose second corner the FNMR has reached the FMR.
    fnmr = torch.arange(1, total + 1, dtype=torch.float64, device=device).div_(total)
    eer_point = (fnmr < counts.up_to.double().neg_().add_(impostors).div_(impostors)).sum()

    if kept := kept_points(total, impostors):
        by_fmr = torch.searchsorted(counts.below, to_device(kept[1], device))
        spread = torch.cat([to_device(kept[0], device), by_fmr.clamp(max=total - 1)])
    else:
        spread = torch.arange(total, device=device)

    chosen = torch.cat([eer_point[None], spread]).clamp_(max=total - 1)  # a NaN may leave no EER point
    scores = genuine.index_select(0, chosen)
    wins = (counts.below + counts.up_to).sum(dtype=torch.float64) / 2  # a tie counts half
    genuine_counts = [torch.searchsorted(genuine, scores, side=side) for side in SIDES]
    impostor_counts = [each.index_select(0, chosen) for each in (counts.below, counts.up_to)]
    facts = scores, *genuine_counts, *impostor_counts, wins.expand(len(chosen))
    return torch.stack([fact.double() for fact in facts])


def roc(counts: Counts) -> Roc:
    """Compute the ROC. Raises `FloatingPointError` if any score was NaN."""
    return finish_roc(counts, *to_host(counts.has_nan, reduce_counts(counts)))


def finish_roc(counts: Counts, has_nan: np.ndarray, reduced: np.ndarray) -> Roc:
    """Finish `roc` from the result of `reduce_counts`, once that is on the host."""
    if has_nan:
        raise FloatingPointError("a score is NaN")
    return roc_of(reduced, len(counts.genuine), counts.impostors)
