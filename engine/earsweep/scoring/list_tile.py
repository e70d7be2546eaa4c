"""The one tile of a pair list."""

import numpy as np
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import to_device
from earsweep.data.pairs import ListedPairs
from earsweep.data.trials import Trials
from earsweep.scoring.backend import Backend
from earsweep.scoring.templates import Rows, Templates


class ListTile:
    """One tile for all pairs of a list, in its order.

    Small dense products, called patches, cover the pairs. So the work grows with the pairs, and not with the
    whole matrix.
    """

    def __init__(self, protocol: ListedPairs, trials: Trials, backend: Backend) -> None:
        self._backend = backend
        self.area = self.pairs = len(protocol.pairs)
        self.mixed = True
        self.spans: tuple[range, ...] = (range(len(protocol.order)),)
        self.genuine = self._tensor(np.flatnonzero(protocol.is_genuine))

        keys, wanted = (pairs @ [len(protocol.subjects), 1] for pairs in (protocol.pairs, trials.pairs))
        by_key = np.argsort(keys)
        self.trial_entries = self._tensor(by_key[np.searchsorted(keys, wanted, sorter=by_key)])
        self.trial_numbers = self._tensor(np.arange(len(wanted)))

        self._positions = np.searchsorted(protocol.order, protocol.pairs)
        self._is_genuine = protocol.is_genuine
        # Each patch: its shape, rows and columns, and where its pairs lie in their product, and in the list.
        self._patches: list[tuple[list[int], Rows, Rows, Tensor, Tensor]] = []
        if backend.pairwise:
            return
        gathered = _gathered_patches(*self._positions.T)
        squares = _square_patches(*np.sort(self._positions).T)
        gathering = sum(len(r) * len(c) + tuning.GATHER_COST * (len(r) + len(c)) for r, c, *_ in gathered)
        gathers = gathering < sum(len(r) * len(c) for r, c, *_ in squares)
        for *sides, picks, entries in gathered if gathers else squares:
            rows, columns = (self._tensor(s) if gathers else slice(s[0], s[-1] + 1) for s in sides)
            self._patches.append(
                ([*map(len, sides)], rows, columns, self._tensor(picks), self._tensor(entries))
            )

    def _tensor(self, indices: np.ndarray) -> Tensor:
        return to_device(indices, self._backend.device)

    def compute(self, templates: Templates, out: Tensor, add: bool) -> None:
        if not add:
            out.zero_()
        if self._backend.pairwise:
            out += self._backend.pairwise(templates.values, templates.values, self._positions)
            return
        for shape, rows, columns, picks, entries in self._patches:
            templates.product(rows, columns, sums := out.new_empty(shape), False, self._backend)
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
