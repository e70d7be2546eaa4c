"""Reducers for `search`: each probe's best entries, its best subjects, and counts above thresholds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device, to_host
from earsweep.core.ops import choose_op
from earsweep.scoring.search import GROUP, GalleryTile


def _topk(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's largest scores and their columns, in any order.

    They lie in the groups of columns with the largest maxima, and a maximum costs far less than `topk`.
    """
    if scores.shape[1] % GROUP or scores.shape[1] < 4 * count * GROUP:
        return scores.topk(min(count, scores.shape[1]), sorted=False)
    groups = scores.unflatten(1, (-1, GROUP)).amax(2).topk(count, sorted=False).indices
    columns = (GROUP * groups[:, :, None] + torch.arange(GROUP, device=scores.device)).flatten(1)
    best = scores.gather(1, columns).topk(count, sorted=False)
    return best.values, columns.gather(1, best.indices)


class BestEntries:
    """Keeps each probe's best scores and their entries. The gallery must have `count` entries."""

    def __init__(self, count: int, device: torch.device, probes: range) -> None:
        self._count = count
        self._scores = torch.full((len(probes), count), -torch.inf, device=device)
        self._entries = torch.zeros(len(probes), count, dtype=torch.int64, device=device)

    def add(self, tile: GalleryTile, scores: Tensor) -> None:
        values, columns = _topk(scores, self._count)
        best = torch.cat([self._scores[tile.probes], values], 1).topk(self._count)
        entries = torch.cat([self._entries[tile.probes], columns + tile.entries.start], 1)
        self._scores[tile.probes].copy_(best.values)
        self._entries[tile.probes].copy_(entries.gather(1, best.indices))

    def result(self) -> list[np.ndarray]:
        """Return [probes, count] scores and entries, the best first, and equal scores in gallery order."""
        scores, entries = to_host(self._scores, self._entries)
        order = np.lexsort((entries, -scores))
        return [np.take_along_axis(values, order, 1) for values in (scores, entries)]


@dataclass(frozen=True)
class Subjects:
    """The subjects of a search, as numbers."""

    of_entries: np.ndarray  # ascending from 0, with no gaps
    of_probes: np.ndarray  # -1 for one that is not in the gallery

    @cached_property
    def edges(self) -> np.ndarray:
        """Where each subject's entries begin, and then their end."""
        return np.searchsorted(self.of_entries, np.arange(self.of_entries[-1] + 2))


class _BySubject:
    """Base of the reducers that score a subject by its best entry. They need `search` to get the edges."""

    def __init__(self, subjects: Subjects, device: torch.device, probes: range) -> None:
        self._subjects = subjects
        self._own = to_device(subjects.of_probes[probes.start : probes.stop, None], device)
        self._own_scores = torch.full((len(probes), 1), -torch.inf, device=device)
        self._segment_max = choose_op("segment max", device)

    def _other_subjects(self, tile: GalleryTile, scores: Tensor) -> Tensor:
        """Return the [probes, subjects] scores. That of a probe's own subject is kept, and becomes -inf."""
        first, last = self._subjects.of_entries[[tile.entries[0], tile.entries[-1]]].tolist()
        if last + 1 - first < len(tile.entries):
            edges = self._subjects.edges[first : last + 2] - tile.entries.start
            scores = self._segment_max(scores[:, : len(tile.entries)], edges, 1).T
        own = self._own[tile.probes]
        is_here = (own >= first) & (own <= last)
        column = (own - first).clamp(0, last - first)
        found = scores.gather(1, column)
        self._own_scores[tile.probes].clamp_(min=found.masked_fill(~is_here, -torch.inf))
        return scores.scatter_(1, column, found.masked_fill(is_here, -torch.inf))


class BestSubjects(_BySubject):
    """Keeps each probe's score against its own subject, and its best scores against `count` others."""

    def __init__(self, subjects: Subjects, count: int, device: torch.device, probes: range) -> None:
        super().__init__(subjects, device, probes)
        self._others = torch.full((len(probes), count), -torch.inf, device=device)

    def add(self, tile: GalleryTile, scores: Tensor) -> None:
        kept = self._others[tile.probes]
        values, _ = _topk(self._other_subjects(tile, scores), kept.shape[1])
        kept.copy_(torch.cat([kept, values], 1).topk(kept.shape[1]).values)

    def result(self) -> list[np.ndarray]:
        """Return each probe's own score, its best other score, and its rank up to `count` + 1.

        A tie counts against the probe.
        """
        ranks = 1 + (self._others >= self._own_scores).sum(1)
        return to_host(self._own_scores[:, 0], self._others[:, 0], ranks)


def _at_or_above(histogram: np.ndarray) -> np.ndarray:
    """Turn the counts of the bins around T ascending thresholds into the T counts at or above each."""
    return histogram[..., :0:-1].cumsum(-1, histogram.dtype)[..., ::-1]


class SubjectsAccepting(_BySubject):
    """Counts, for each probe and threshold, the other subjects whose score reaches it."""

    def __init__(
        self, subjects: Subjects, thresholds: np.ndarray, device: torch.device, probes: range
    ) -> None:
        super().__init__(subjects, device, probes)
        self._thresholds = to_device(thresholds, device)
        self._histogram = torch.zeros(len(probes), len(thresholds) + 1, dtype=torch.int32, device=device)

    def add(self, tile: GalleryTile, scores: Tensor) -> None:
        bins = torch.bucketize(self._other_subjects(tile, scores).contiguous(), self._thresholds, right=True)
        self._histogram[tile.probes].scatter_add_(1, bins, self._histogram.new_ones(()).expand_as(bins))

    def result(self) -> np.ndarray:  # [probes, thresholds]
        return _at_or_above(to_host(self._histogram)[0])


class PairsAccepted:
    """Counts the impostor and genuine pairs that reach each threshold, where the probes are the gallery."""

    def __init__(
        self, subjects: np.ndarray, thresholds: np.ndarray, device: torch.device, probes: range
    ) -> None:
        self._subjects = to_device(subjects, device)
        self._first = probes.start
        self._thresholds = to_device(thresholds, device)
        self._histogram = torch.zeros(len(probes), 2, len(thresholds) + 1, dtype=torch.int32, device=device)

    def add(self, tile: GalleryTile, scores: Tensor) -> None:
        start, stop = self._first + tile.probes.start, self._first + tile.probes.stop
        scores = scores[:, : len(tile.entries)]
        scores.diagonal(start - tile.entries.start).fill_(-torch.inf)  # an image against itself
        is_genuine = (
            self._subjects[start:stop, None] == self._subjects[tile.entries.start : tile.entries.stop]
        )
        bins = torch.bucketize(scores.contiguous(), self._thresholds, right=True)
        bins.add_(is_genuine, alpha=self._histogram.shape[2])
        histogram = self._histogram[tile.probes].flatten(1)
        histogram.scatter_add_(1, bins, histogram.new_ones(()).expand_as(bins))

    def result(self) -> np.ndarray:  # [probes, impostor and genuine, thresholds]
        return _at_or_above(to_host(self._histogram)[0])
