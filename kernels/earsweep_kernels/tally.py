"""Count scores in the slots around G ascending marks, which are usually the genuine scores.

A score with j marks below it goes to slot 2j + 1 if it equals the next mark, and otherwise to slot 2j. A
score of -inf is a blank, and is left out. A NaN is left out of the counts, and turns the sums NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from earsweep_kernels.noise import normal_noise

MAX_CELLS = 2**24  # fp32 holds whole numbers up to here
_AT_ONCE = 2**20


class Marks(NamedTuple):
    """The marks, with an index that cuts their range into equal cells so that a search takes few steps."""

    values: Tensor  # [G] fp32, ascending
    scale: Tensor  # [1] fp32: a score's cell is (score - values[0]) * scale, within 0 and cells - 1
    starts: Tensor  # [cells + 1] int32: the first mark in each cell or a later one

    @classmethod
    def of(cls, values: Tensor, cells: int) -> "Marks":
        cells = min(cells, len(values), MAX_CELLS)
        scale = cells / (values[-1:] - values[:1]).clamp(min=1e-20)
        own = ((values - values[:1]) * scale).nan_to_num_(0).clamp_(0, cells - 1).int()
        wanted = torch.arange(cells + 1, dtype=torch.int32, device=values.device)
        return cls(values, scale, torch.searchsorted(own, wanted, out_int32=True))


Tally = Callable[[Tensor, Marks, Tensor, Tensor], None]


def check_tally(scores: Tensor, marks: Marks, counts: Tensor) -> None:
    """Raise unless `counts` has the slots of these marks."""
    if scores.ndim != 1 or scores.dtype != torch.float32 or not scores.is_contiguous():
        raise ValueError(f"expected dense fp32 scores of shape [N], got {scores.dtype} {scores.shape}")
    if counts.shape != (2 * len(marks.values) + 1,) or counts.dtype != torch.int64:
        raise ValueError(f"expected 2 x {len(marks.values)} + 1 int64 counts, got {counts.shape}")


def tally_torch(
    scores: Tensor,  # [N] fp32, which any form may overwrite
    marks: Marks,
    counts: Tensor,  # [2G + 1] int64
    sums: Tensor,  # [2] float64
) -> None:
    """Add the scores to `counts`, and their distances from the median mark and its squares to `sums`."""
    check_tally(scores, marks, counts)
    values = marks.values
    for part in scores.split(_AT_ONCE):
        below = torch.searchsorted(values, part)
        slots = 2 * below + (values.index_select(0, below.clamp(max=len(values) - 1)) == part)
        counts.index_add_(0, slots, (part > -torch.inf).long())
        centred = (part - values.narrow(0, len(values) // 2, 1)).masked_fill_(part == -torch.inf, 0)
        sums += torch.stack([centred.sum(), centred.square_().sum()])


def tally_error(tally: Tally, device: torch.device) -> float:
    """Return the number of miscounted scores, plus the sums' relative difference from the twin's."""
    noise = normal_noise(device, 9_000).round(decimals=2)  # with many ties
    marks = Marks.of((noise[:700] / 2).round(decimals=2).sort().values, 256)
    noise[::97] = -torch.inf
    counts = torch.ones(2, 1401, dtype=torch.int64, device=device)
    sums = torch.ones(2, 2, dtype=torch.float64, device=device)
    for form, own_counts, own_sums in zip((tally, tally_torch), counts, sums, strict=True):
        form(noise + 0.0, marks, own_counts, own_sums)
    return ((counts[0] - counts[1]).abs().sum() + (sums[0] - sums[1]).abs().max() / sums[1, 1]).item()
