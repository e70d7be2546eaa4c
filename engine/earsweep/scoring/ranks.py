"""Identification: leave one image out, and rank the subjects by their best image.

A probe's rank is one plus the number of other subjects that reach its best genuine score. So a count per
probe is enough, and no table of all subjects. Only a subject that the edge of a tile cuts could be counted
twice, and gets a flag per probe instead.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device
from earsweep.core.ops import choose_op
from earsweep.data.pairs import AllPairs, FirstSecond, ListedPairs, Protocol
from earsweep.scoring.grid import Block
from earsweep.scoring.tiles import Tile

MAX_RANKS = 100
PER_PROBE = 12  # bytes: its best genuine score, and its count


class RankLayout:
    """Where each subject's images lie among the positions, and which subjects the edges of tiles cut."""

    def __init__(self, protocol: AllPairs, blocks: Sequence[Block], device: torch.device) -> None:
        self.protocol = protocol
        self.edges = np.r_[0, np.unique(protocol.ends)]
        self._device = device
        self.probes: dict[int, range] = {}  # of each cut subject: those that meet it in parts
        for block in blocks:
            for gallery, probes in ((block.rows, block.columns), (block.columns, block.rows)):
                for subject in self.cut_by(gallery):
                    known = self.probes.get(subject, probes)
                    self.probes[subject] = range(min(known.start, probes.start), max(known.stop, probes.stop))

    @classmethod
    def of(cls, protocol: Protocol, blocks: Sequence[Block], device: torch.device) -> "RankLayout | None":
        """Return None for a protocol in which a probe does not meet every subject."""
        return None if isinstance(protocol, FirstSecond | ListedPairs) else cls(protocol, blocks, device)

    @property
    def bytes(self) -> int:
        return PER_PROBE * len(self.protocol.order) + sum(map(len, self.probes.values()))

    def within(self, span: range) -> range:
        """Return the subjects that have images in the span."""
        first, last = self.edges.searchsorted([span[0], span[-1]], "right") - 1
        return range(first, last + 1)

    def cut_by(self, span: range) -> list[int]:
        """Return those of them that also have images outside it."""
        subjects = self.within(span)
        ends = dict.fromkeys((subjects[0], subjects[-1]))
        return [each for each in ends if self.edges[each] < span.start or self.edges[each + 1] > span.stop]

    def best(self, tile: Tile, scores: Tensor) -> Iterator[tuple[range, range, Tensor]]:
        """Yield each side of a tile as the gallery, with the probes and [subjects, probes] best scores."""
        matrix = scores.view(len(tile.spans[0]), -1)[:, : len(tile.spans[1])]
        for axis, (gallery, probes) in enumerate((tile.spans, tile.spans[::-1])):
            subjects = self.within(gallery)
            edges = self.edges[subjects.start : subjects.stop + 1].clip(gallery.start, gallery.stop)
            yield gallery, probes, choose_op("segment max", self._device)(matrix, edges - gallery.start, axis)


class Ranks:
    """Counts the subjects that beat or tie each probe's own. It needs every genuine score first."""

    def __init__(self, layout: RankLayout, device: torch.device) -> None:
        self._layout = layout
        sizes = [len(probes) for probes in layout.probes.values()]
        self.own = torch.full((len(layout.protocol.order),), -torch.inf, device=device)
        self.rivals = torch.zeros(len(self.own), dtype=torch.int64, device=device)
        self.cut_rivals = torch.zeros(sum(sizes), dtype=torch.bool, device=device)
        self._flags = dict(zip(layout.probes, self.cut_rivals.split(sizes) if sizes else (), strict=True))

    def add_genuine(self, tile: Tile, scores: Tensor) -> None:
        """Take the scores of `tile.genuine`."""
        rows, columns = tile.spans
        stride = tile.area // len(rows)
        self.own[rows.start :].scatter_reduce_(0, tile.genuine // stride, scores, "amax")
        self.own[columns.start :].scatter_reduce_(0, tile.genuine % stride, scores, "amax")

    def add(self, tile: Tile, scores: Tensor) -> None:
        """Take a tile in which all but the impostor scores are -inf."""
        layout = self._layout
        for gallery, probes, best in layout.best(tile, scores):
            beats = best >= self.own[probes.start : probes.stop]
            for subject in layout.cut_by(gallery):
                row = beats[subject - layout.within(gallery).start]
                start = probes.start - layout.probes[subject].start
                self._flags[subject].narrow(0, start, len(probes)).logical_or_(row)
                row.zero_()
            self.rivals[probes.start : probes.stop].add_(beats.sum(0, dtype=torch.int32))

    def ranks(self) -> Tensor:
        """Rank each probe's own subject, for the probes that have a mate."""
        ranks = self.rivals + 1
        for subject, probes in self._layout.probes.items():
            ranks[probes.start : probes.stop].add_(self._flags[subject])
        return ranks[to_device(self._layout.protocol.mated, ranks.device)]

    def cmc(self, ranks: np.ndarray) -> np.ndarray:
        """Compute the CMC curve: the share of probes whose subject is within rank 1, 2, and so on."""
        protocol = self._layout.protocol
        subjects = len(np.unique(protocol.subjects[protocol.order]))
        return np.cumsum(np.bincount(ranks - 1, minlength=subjects)[:MAX_RANKS]) / len(ranks)
