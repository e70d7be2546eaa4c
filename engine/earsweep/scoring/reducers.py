"""Reducers take score tiles and keep the little that is needed of them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.scoring.backend import Backend
from earsweep.scoring.tiles import Tile
from earsweep_kernels.threads import in_threads


class Reducer(Protocol):
    def add(self, tile: Tile, scores: Tensor) -> None:
        """Take one tile. The caller reuses `scores` afterwards."""


@dataclass(frozen=True)
class Counts:
    """All that the exact ROC depends on. Counts of different impostors add up."""

    genuine: Tensor  # [G] scores, ascending
    below: Tensor  # [G] int64: impostor scores under each
    up_to: Tensor  # [G] int64: impostor scores under or equal to each
    impostors: int
    has_nan: Tensor  # [] bool
    moments: Tensor  # [2] of the impostor scores: see `moments`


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


def _has_nan(ordered: Tensor) -> Tensor:
    """Check both ends for a NaN, since a GPU's radix sort puts it first or last by its sign bit."""
    return ordered[0].isnan() | ordered[-1].isnan()


class Tally:
    """Sorts impostor scores in batches, and looks each genuine score up in each batch.

    The tiles with genuine pairs must come first, and must fit into one batch together.
    """

    def __init__(self, genuine: int, batch: int, backend: Backend) -> None:
        device = backend.device
        self._sort = backend.sort
        self._genuine = torch.empty(genuine, device=device)
        self._below, self._up_to = torch.zeros(2, genuine, dtype=torch.int64, device=device)
        self._batch = torch.empty(batch, device=device)
        self._has_nan = torch.zeros((), dtype=torch.bool, device=device)
        self._moments = torch.zeros(2, dtype=torch.float64, device=device)
        self._found = self._filled = self._blanks = self._impostors = self._counted = 0

    def add(self, tile: Tile, scores: Tensor) -> None:
        if self._filled + tile.area > len(self._batch):
            self._count()
        stored = self._batch[self._filled : self._filled + tile.area].copy_(scores)
        self._filled += tile.area

        # Other entries become -inf and sort to the front, which is cheaper than compacting the impostors.
        tile.blank(stored, -torch.inf)
        if found := len(tile.genuine):
            self._genuine[self._found : self._found + found].copy_(scores.index_select(0, tile.genuine))
            stored.index_fill_(0, tile.genuine, -torch.inf)
            self._found += found
            if self._found == len(self._genuine):
                self._sort(self._genuine)
        self._impostors += tile.pairs - found
        self._blanks += tile.area - (tile.pairs - found)

    def _count(self) -> None:
        if self._found < len(self._genuine):
            raise RuntimeError("impostors were to be counted before all genuine scores were known")
        batch = self._batch[: self._filled]
        count = sorted_parts(len(batch), len(self._genuine)) if tuning.SORT_IN_PARTS(batch.device) else 1
        parts = batch.tensor_split(count)
        in_threads(self._sort, parts)
        for part in parts:
            self._has_nan |= _has_nan(part)
            self._below += torch.searchsorted(part, self._genuine, side="left")
            self._up_to += torch.searchsorted(part, self._genuine, side="right")
            blanks = len(batch) - (self._impostors - self._counted)
            if len(parts) > 1:  # only on a CPU, where reading a count is no host wait
                blanks = int(torch.searchsorted(part, -torch.inf, side="right"))
            self._moments += moments(part[blanks:], self._genuine)
        self._filled = 0
        self._counted = self._impostors

    def counts(self) -> Counts:
        """Count the last batch and return the totals. Call it once, after the last tile."""
        self._count()
        below, up_to = self._below.sub_(self._blanks), self._up_to.sub_(self._blanks)
        has_nan = self._has_nan | _has_nan(self._genuine)
        return Counts(self._genuine, below, up_to, self._impostors, has_nan, self._moments)


class TrialScores:
    """Keeps the scores of the trial list: the fixed sample of pairs that is stored for every row."""

    def __init__(self, trials: int, device: torch.device) -> None:
        self.scores = torch.full((trials,), torch.nan, device=device)

    def add(self, tile: Tile, scores: Tensor) -> None:
        self.scores.index_copy_(0, tile.trial_numbers, scores.index_select(0, tile.trial_entries))


class AllScores:
    """Writes every score to an array in the order of `numbered_pairs`: genuine pairs, then impostors."""

    def __init__(self, scores: np.ndarray) -> None:
        self._scores = scores

    def add(self, tile: Tile, scores: Tensor) -> None:
        tile.unpack(scores.cpu().numpy(), self._scores)
