"""Cut a protocol into tiles. A tile is a set of scores that are computed and reduced together.

A position is a sample's index in `protocol.order`, which for all pairs is sorted by subject. The trial list
is the fixed sample of the protocol's pairs whose scores are stored for every row.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import to_device
from earsweep.data.protocols import AllPairs, ListedPairs
from earsweep.data.trials import Trials
from earsweep.scoring.backend import Backend
from earsweep.scoring.grid import Block, aligned
from earsweep_kernels.product import product_blas, product_torch


@dataclass(frozen=True)
class Templates:
    """A range of columns of the templates of the samples at `positions`."""

    values: Tensor  # [len(positions), columns]
    positions: np.ndarray  # ascending
    lengths: Tensor | None = None  # [len(positions), slices], if the next layer is derived from these

    def of(self, span: range) -> Tensor:
        start = int(np.searchsorted(self.positions, span.start))
        return self.values[start : start + len(span)]


class Tile(Protocol):
    """Computes a flat fp32 tensor of `area` scores. Its index tensors point into that, on the device."""

    area: int
    pairs: int  # entries that are pairs of the protocol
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


class BlockTile:
    """A block of the all-pairs matrix."""

    def __init__(
        self, block: Block, protocol: AllPairs, trials: np.ndarray, numbers: np.ndarray, backend: Backend
    ) -> None:
        self._block = block
        self._backend = backend
        self._protocol = protocol
        rows, columns = block.rows, block.columns
        self.area = block.area
        self.spans: tuple[range, ...] = (rows, columns)
        self.pairs = block.pairs

        row = np.arange(rows.start, rows.stop if block.mixed else rows.start)
        first = np.maximum(row + 1, columns.start)
        counts = np.maximum(np.minimum(protocol.ends[row], columns.stop) - first, 0)
        column = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        self.genuine = self._entries(np.repeat(row, counts), column)
        self.trial_entries = self._entries(trials[numbers, 0], trials[numbers, 1])
        self.trial_numbers = to_device(numbers, backend.device)

    def _entries(self, row: np.ndarray, column: np.ndarray) -> Tensor:
        rows, columns = self.spans
        entries = (row - rows.start) * aligned(len(columns)) + column - columns.start
        return to_device(entries, self._backend.device)

    def compute(self, templates: Templates, out: Tensor, add: bool) -> None:
        rows, columns = self.spans
        matrix = out.view(len(rows), -1)[:, : len(columns)]
        self._backend.product(templates.of(rows), templates.of(columns), matrix, add)

    def blank(self, scores: Tensor, value: float) -> None:
        rows, columns = self.spans
        matrix = scores.view(len(rows), -1)
        matrix[:, len(columns) :].fill_(value)
        if self._block.on_diagonal:
            strip = tuning.MASKED_ROWS(matrix.device)
            for start in range(0, len(rows), strip):
                matrix[start : start + strip, :start].fill_(value)
                corner = matrix[start : start + strip, start : start + strip]
                corner.masked_fill_(torch.ones_like(corner, dtype=torch.bool).tril_(), value)

    def unpack(self, scores: np.ndarray, out: np.ndarray) -> None:
        rows, columns = self.spans
        for row, line in zip(rows, scores.reshape(len(rows), -1), strict=True):
            edges = np.clip([row + 1, self._protocol.ends[row], columns.stop], columns.start, columns.stop)
            for offset, (left, right) in zip(self._protocol.offsets[row], pairwise(edges), strict=True):
                out[offset + left : offset + right] = line[left - columns.start : right - columns.start]


def block_tiles(protocol: AllPairs, blocks: list[Block], trials: Trials, backend: Backend) -> list[Tile]:
    """Make a tile of each block, and give it the trials that lie in it."""
    ranks = np.searchsorted(protocol.population, trials.pairs)
    positions = np.sort(np.argsort(protocol.order)[ranks], axis=1)  # [T, 2], above the diagonal
    row, column = positions.T
    strips = {block.rows for block in blocks}
    in_strip = {rows: np.flatnonzero((row >= rows.start) & (row < rows.stop)) for rows in strips}
    tiles: list[Tile] = []
    for block in blocks:
        numbers = in_strip[block.rows]
        inside = (column[numbers] >= block.columns.start) & (column[numbers] < block.columns.stop)
        tiles.append(BlockTile(block, protocol, positions, numbers[inside], backend))
    return tiles


class ListTile:
    """One tile for all pairs of a list, in its order.

    Small dense products, called patches, cover the pairs. So the work grows with the pairs, and not with the
    whole matrix.
    """

    def __init__(self, protocol: ListedPairs, trials: Trials, backend: Backend) -> None:
        self._backend = backend
        self.area = self.pairs = len(protocol.pairs)
        self.spans: tuple[range, ...] = (range(len(protocol.order)),)
        self.genuine = self._tensor(np.flatnonzero(protocol.is_genuine))

        keys, wanted = (pairs @ [len(protocol.subjects), 1] for pairs in (protocol.pairs, trials.pairs))
        by_key = np.argsort(keys)
        self.trial_entries = self._tensor(by_key[np.searchsorted(keys, wanted, sorter=by_key)])
        self.trial_numbers = self._tensor(np.arange(len(wanted)))

        self._positions = np.searchsorted(protocol.order, protocol.pairs)
        self._is_genuine = protocol.is_genuine
        # Each patch: its rows, its columns, where its pairs lie in their product, and in the list.
        self._patches: list[tuple[Tensor | slice, Tensor | slice, Tensor, Tensor]] = []
        if backend.pairwise:
            return
        gathered = _gathered_patches(*self._positions.T)
        squares = _square_patches(*np.sort(self._positions).T)
        gathering = sum(len(r) * len(c) + tuning.GATHER_COST * (len(r) + len(c)) for r, c, *_ in gathered)
        self._gathers = gathering < sum(len(r) * len(c) for r, c, *_ in squares)
        for *sides, picks, entries in gathered if self._gathers else squares:
            rows, columns = (self._tensor(s) if self._gathers else slice(s[0], s[-1] + 1) for s in sides)
            self._patches.append((rows, columns, self._tensor(picks), self._tensor(entries)))

    def _tensor(self, indices: np.ndarray) -> Tensor:
        return to_device(indices, self._backend.device)

    def compute(self, templates: Templates, out: Tensor, add: bool) -> None:
        if not add:
            out.zero_()
        if self._backend.pairwise:
            out += self._backend.pairwise(templates.values, templates.values, self._positions)
            return
        product = self._backend.product
        parts = [templates.values]
        if self._gathers:
            # BLAS's threads and torch's, taking turns every millisecond, would spin against each other.
            product = product_torch if product is product_blas else product
            parts = [*templates.values.split(tuning.PATCH_VALUES, 1)]
        for rows, columns, picks, entries in self._patches:
            for index, part in enumerate(parts):
                a, b = (part[s] if isinstance(s, slice) else part.index_select(0, s) for s in (rows, columns))
                if not index:
                    sums = out.new_empty(len(a), len(b))
                product(a, b, sums, index > 0)
            out.index_add_(0, entries, sums.view(-1)[picks])

    def blank(self, scores: Tensor, value: float) -> None:
        """Every entry is a pair."""

    def unpack(self, scores: np.ndarray, out: np.ndarray) -> None:
        out[:] = scores[np.argsort(~self._is_genuine, kind="stable")]


def _gathered_patches(a: np.ndarray, b: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    """Cover the pairs (a, b) with patches whose rows and columns are gathered from anywhere."""
    patches: list[tuple[np.ndarray, ...]] = []
    for band in _bands(a, tuning.PATCH_ROWS):
        for patch in (band[part] for part in _bands(b[band], tuning.PATCH_COLUMNS)):
            (rows, row), (columns, column) = (np.unique(side[patch], return_inverse=True) for side in (a, b))
            patches.append((rows, columns, row * len(columns) + column, patch))
    return patches


def _square_patches(a: np.ndarray, b: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    """Cover the pairs (a, b) with patches of consecutive rows and columns, which need no copy."""
    patches: list[tuple[np.ndarray, ...]] = []
    for patch in _bands(a // tuning.SQUARE * (b.max() + 1) + b // tuning.SQUARE, 1):
        rows, columns = (np.arange(side[patch].min(), side[patch].max() + 1) for side in (a, b))
        patches.append((rows, columns, (a[patch] - rows[0]) * len(columns) + b[patch] - columns[0], patch))
    return patches


def _bands(values: np.ndarray, distinct: int) -> list[np.ndarray]:
    """Split the indices of `values` into parts that each hold at most `distinct` different values."""
    order = np.argsort(values, kind="stable")
    starts = np.flatnonzero(np.diff(values[order], prepend=-1))
    return np.split(order, starts[distinct::distinct])
