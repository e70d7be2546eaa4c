"""Count impostor scores against the genuine ones, which gives the exact ROC without keeping them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import allocate
from earsweep.scoring.backend import Backend
from earsweep.scoring.ranks import Ranks
from earsweep.scoring.tiles import Tile
from earsweep_kernels.tally import Marks


@dataclass(frozen=True)
class Counts:
    """All that the exact ROC depends on. Counts of different impostors add up."""

    genuine: Tensor  # [G] scores, ascending
    below: Tensor  # [G] int64: impostor scores under each
    up_to: Tensor  # [G] int64: impostor scores under or equal to each
    impostors: int
    has_nan: Tensor  # [] bool
    moments: Tensor  # [2] sums of the impostor scores' distances from the genuine median, and their squares


class ScoreCounter:
    """Counts the scores below, at and between ascending marks. Those must be final by the first `add`."""

    def __init__(self, marks: Tensor, backend: Backend) -> None:
        self.marks = marks
        self.slots = torch.zeros(2 * len(marks) + 1, dtype=torch.int64, device=marks.device)
        self.sums = torch.zeros(2, dtype=torch.float64, device=marks.device)
        self._tally = backend.tally

    @cached_property
    def _indexed(self) -> Marks:
        return Marks.of(self.marks, tuning.TALLY_CELLS(self.marks.device))

    def add(self, scores: Tensor) -> None:
        """Count the scores but those of -inf. They may be overwritten."""
        if len(scores):
            self._tally(scores, self._indexed, self.slots, self.sums)

    def totals(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the counts below each mark, up to each mark, and in all. Call it once, at the end."""
        running = self.slots.cumsum_(0)
        first_equal = torch.searchsorted(self.marks, self.marks)
        return running[::2].index_select(0, first_equal), running[1::2], running[-1]


def _has_nan(ordered: Tensor) -> Tensor:
    """Check both ends for a NaN, since a GPU's radix sort puts it first or last by its sign bit."""
    return ordered[0].isnan() | ordered[-1].isnan()


class Tally:
    """A reducer that counts the impostor scores against the genuine ones, and gives them to the ranks.

    The mixed tiles must come first. They wait in the batch until every genuine score is known.
    """

    def __init__(
        self, genuine: int, impostors: int, batch: int, backend: Backend, ranks: Ranks | None
    ) -> None:
        self.ranks = ranks
        self.counter = ScoreCounter(torch.empty(genuine, device=backend.device), backend)
        self.found = 0  # genuine scores
        self._impostors = impostors
        self._sort = backend.sort
        self._batch = allocate(4 * batch, backend.device).view(torch.float32)
        self._filled = 0
        self._waiting: list[tuple[Tile, Tensor]] = []

    def space(self, *tiles: Tile) -> Tensor | None:
        """Return where the next tiles will wait to be counted, if they will. Scores there need no copy."""
        if not (tiles[-1].mixed or tuning.TALLY_IN_BATCHES(self._batch.device)):
            return None
        area = sum(tile.area for tile in tiles)
        if self._filled + area > len(self._batch):
            self.flush()
        return self._batch[self._filled : self._filled + area]

    def add(self, tile: Tile, scores: Tensor) -> None:
        tile.blank(scores, -torch.inf)
        if tile.mixed:
            genuine = self.counter.marks[self.found : self.found + len(tile.genuine)]
            genuine.copy_(scores.index_select(0, tile.genuine))
            self.found += len(genuine)
            scores.index_fill_(0, tile.genuine, -torch.inf)
            if self.ranks:
                self.ranks.add_genuine(tile, genuine)
        else:
            self._end_waiting()
            if self.ranks:
                self.ranks.add(tile, scores)
        if (space := self.space(tile)) is None:
            return self.counter.add(scores)
        if scores.data_ptr() != space.data_ptr():
            space.copy_(scores)
        self._filled += len(scores)
        if tile.mixed:
            self._waiting.append((tile, space))

    def _end_waiting(self) -> None:
        if self.found < len(self.counter.marks):
            raise RuntimeError("impostors were to be counted before all genuine scores were known")
        if self._waiting:
            self._sort(self.counter.marks)
        while self._waiting:
            tile, scores = self._waiting.pop()
            if self.ranks:
                self.ranks.add(tile, scores)

    def flush(self) -> None:
        """Count the scores in the batch. All mixed tiles must have been added."""
        self._end_waiting()
        self.counter.add(self._batch[: self._filled])
        self._filled = 0

    def counts(self) -> tuple[Counts, Tensor]:
        """Return the totals, and how many impostor scores they hold. Call it once, after the last tile."""
        self.flush()
        if tuning.TALLY_IN_BATCHES(self._batch.device):  # on a GPU, it belongs to another stream
            self._batch = self._batch.new_empty(0)
        counter = self.counter
        below, up_to, counted = counter.totals()
        has_nan = counter.sums[1].isnan() | _has_nan(counter.marks)
        return Counts(counter.marks, below, up_to, self._impostors, has_nan, counter.sums), counted
