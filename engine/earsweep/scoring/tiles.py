"""Cut a protocol into tiles. A tile is a set of scores that are computed and reduced together.

A position is a sample's index in `protocol.order`, which for all pairs is sorted by subject. The trial list
is the fixed sample of the protocol's pairs whose scores are stored for every row.
"""

from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import to_device
from earsweep.data.pairs import AllPairs, FirstSecond, positions_of_pairs
from earsweep.data.trials import Trials
from earsweep.scoring.backend import Backend
from earsweep.scoring.grid import Block, CrossBlock, aligned
from earsweep.scoring.templates import Templates


class Tile(Protocol):
    """Computes a flat fp32 tensor of `area` scores. Its index tensors point into that, on the device."""

    area: int
    pairs: int  # entries that are pairs, before any mask
    mixed: bool  # whether it may hold genuine pairs
    spans: tuple[range, ...]  # the positions whose templates it needs
    genuine: Tensor
    trial_entries: Tensor  # where the trial list's pairs lie ...
    trial_numbers: Tensor  # ... and which trials they are

    def compute(self, templates: Templates, out: Tensor, add: bool) -> None:
        """Write the inner products to `out`, or add them to it."""

    def blank(self, scores: Tensor, value: float) -> None:
        """Set the entries that are not pairs of the protocol to `value`."""

    def unpack(self, scores: np.ndarray, out: np.ndarray) -> None:
        """Copy the pairs' scores into `out`, which is in the order of `numbered_pairs`."""


class _TileTrials(NamedTuple):
    numbers: np.ndarray  # [K] in the trial list
    positions: np.ndarray  # [K, 2]


class _Masks:
    """Blanks the pairs of a block that `AllPairs.same` and `different` leave out."""

    def __init__(self, protocol: AllPairs, device: torch.device) -> None:
        self._limits = protocol.limits
        self._device_limits = to_device(protocol.limits, device)
        self._positions = torch.arange(len(protocol.order), device=device)
        self._different = [to_device(codes[protocol.order], device) for codes in protocol.different]

    def blank(self, matrix: Tensor, rows: range, columns: range, value: float) -> None:
        down, across = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        if self._limits[rows.start] < columns.stop:
            matrix.masked_fill_(self._positions[across] >= self._device_limits[down, None], value)
        for codes in self._different:
            matrix.masked_fill_(codes[across] == codes[down, None], value)


class BlockTile:
    """A block of the all-pairs matrix."""

    def __init__(
        self, block: Block, protocol: AllPairs, masks: _Masks, trials: _TileTrials, backend: Backend
    ) -> None:
        self._block = block
        self._backend = backend
        self._protocol = protocol
        self._masks = masks
        rows, columns = block.rows, block.columns
        self.area = block.area
        self.spans: tuple[range, ...] = (rows, columns)
        self.pairs = block.pairs
        self.mixed = block.mixed

        row = np.arange(rows.start, rows.stop if block.mixed else rows.start)
        first = np.maximum(row + 1, columns.start)
        counts = np.maximum(np.minimum(protocol.ends[row], columns.stop) - first, 0)
        column = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        row = np.repeat(row, counts)
        kept = protocol.differ(row, column) if protocol.different else slice(None)
        self.genuine = self._entries(row[kept], column[kept])
        self.trial_entries = self._entries(*trials.positions.T)
        self.trial_numbers = to_device(trials.numbers, backend.device)

    def _entries(self, row: np.ndarray, column: np.ndarray) -> Tensor:
        rows, columns = self.spans
        entries = (row - rows.start) * aligned(len(columns)) + column - columns.start
        return to_device(entries, self._backend.device)

    def compute(self, templates: Templates, out: Tensor, add: bool) -> None:
        rows, columns = self.spans
        matrix = out.view(len(rows), -1)[:, : len(columns)]
        templates.product(templates.rows(rows), templates.rows(columns), matrix, add, self._backend)

    def blank(self, scores: Tensor, value: float) -> None:
        rows, columns = self.spans
        matrix = scores.view(len(rows), -1)
        matrix[:, len(columns) :].fill_(value)
        self._masks.blank(matrix[:, : len(columns)], rows, columns, value)
        if self._block.on_diagonal:
            strip = tuning.MASKED_ROWS(matrix.device)
            for start in range(0, len(rows), strip):
                matrix[start : start + strip, :start].fill_(value)
                corner = matrix[start : start + strip, start : start + strip]
                corner.masked_fill_(torch.ones_like(corner, dtype=torch.bool).tril_(), value)

    def unpack(self, scores: np.ndarray, out: np.ndarray) -> None:
        protocol = self._protocol
        rows, columns = (np.arange(span.start, span.stop) for span in self.spans)
        edges = np.stack([rows + 1, protocol.ends[rows], protocol.limits[rows]], 1)
        edges = edges.clip(columns[0], columns[-1] + 1)
        numbers = protocol.offsets[rows] + protocol.partner_index(rows[:, None], edges[:, :2])
        for row, line, own, starts in zip(rows, scores.reshape(len(rows), -1), edges, numbers, strict=True):
            for start, (left, right) in zip(starts, pairwise(own - columns[0]), strict=True):
                found = line[left:right]
                found = found[protocol.differ(row, columns[left:right])] if protocol.different else found
                out[start : start + len(found)] = found


class CrossTile:
    """A block of the impostor pairs of `first-second`. It gathers their templates."""

    def __init__(
        self, block: CrossBlock, protocol: FirstSecond, trials: _TileTrials, backend: Backend
    ) -> None:
        self._backend = backend
        self._protocol = protocol
        self._block = block
        self._firsts = protocol.firsts[block.firsts.start : block.firsts.stop]
        self._seconds = protocol.seconds[block.seconds.start : block.seconds.stop]
        self.area = block.area
        self.spans: tuple[range, ...] = (block.rows, block.columns)
        self.pairs = block.pairs
        self.mixed = False
        mated = self._firsts[np.isin(self._firsts + 1, self._seconds)]
        self._own_seconds = self._entries(mated, mated + 1)
        self.genuine = self._own_seconds[:0]
        self.trial_entries = self._entries(*trials.positions.T)
        self.trial_numbers = to_device(trials.numbers, backend.device)

    def _entries(self, first: np.ndarray, second: np.ndarray) -> Tensor:
        row, column = self._firsts.searchsorted(first), self._seconds.searchsorted(second)
        return to_device(row * aligned(len(self._seconds)) + column, self._backend.device)

    def compute(self, templates: Templates, out: Tensor, add: bool) -> None:
        sides = (templates.positions.searchsorted(side) for side in (self._firsts, self._seconds))
        rows, columns = (to_device(side, out.device) for side in sides)
        matrix = out.view(len(rows), -1)[:, : len(columns)]
        templates.product(rows, columns, matrix, add, self._backend)

    def blank(self, scores: Tensor, value: float) -> None:
        scores.view(len(self._firsts), -1)[:, len(self._seconds) :].fill_(value)
        scores.index_fill_(0, self._own_seconds, value)

    def unpack(self, scores: np.ndarray, out: np.ndarray) -> None:
        protocol, seconds = self._protocol, self._seconds
        offset = protocol.count(True) + self._block.seconds.start
        lines = scores.reshape(len(self._firsts), -1)[:, : len(seconds)]
        for index, first, line in zip(self._block.firsts, self._firsts, lines, strict=True):
            own_is_earlier = protocol.has_second[index] and first + 1 < seconds[0]
            start = offset + protocol.impostor_starts[index] - own_is_earlier
            found = line[seconds != first + 1]
            out[start : start + len(found)] = found


def block_tiles(protocol: AllPairs, blocks: list[Block], trials: Trials, backend: Backend) -> list[Tile]:
    """Make a tile of each block, and give it the trials that lie in it."""
    positions = positions_of_pairs(protocol, trials.pairs)
    by_row = np.argsort(positions[:, 0], kind="stable")
    rows = positions[by_row, 0]
    is_cross = ~trials.genuine & isinstance(protocol, FirstSecond)
    masks = _Masks(protocol, backend.device)
    tiles: list[Tile] = []
    for block in blocks:
        numbers = by_row[slice(*rows.searchsorted([block.rows.start, block.rows.stop]))]
        column = positions[numbers, 1]
        is_inside = (column >= block.columns.start) & (column < block.columns.stop)
        numbers = numbers[is_inside & (is_cross[numbers] == isinstance(block, CrossBlock))]
        own = _TileTrials(numbers, positions[numbers])
        if isinstance(block, CrossBlock) and isinstance(protocol, FirstSecond):
            tiles.append(CrossTile(block, protocol, own, backend))
        else:
            tiles.append(BlockTile(block, protocol, masks, own, backend))
    return tiles
