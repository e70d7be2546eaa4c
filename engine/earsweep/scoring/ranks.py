"""Identification: leave one image out, and rank the subjects by their best image."""

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device
from earsweep.core.ops import choose_op
from earsweep.data.protocols import AllPairs, Protocol
from earsweep.scoring.tiles import Tile

MAX_ENTRIES = 2**28  # images times subjects
MAX_RANKS = 100


def rank_entries(protocol: Protocol) -> int:
    """Count the entries in the table of best scores, which is 0 where ranks are not measured."""
    entries = len(protocol.order) * len(np.unique(protocol.subjects[protocol.order]))
    return entries if isinstance(protocol, AllPairs) and entries <= MAX_ENTRIES else 0


class Ranks:
    """A reducer that keeps each image's best score against each subject."""

    def __init__(self, protocol: AllPairs, device: torch.device) -> None:
        self._subjects = np.unique(protocol.ends, return_inverse=True)[1]  # by position, ascending
        self._best = torch.full((self._subjects[-1] + 1, len(self._subjects)), -torch.inf, device=device)
        self._segment_max = choose_op("segment max", device)

    def add(self, tile: Tile, scores: Tensor) -> None:
        tile.blank(scores, -torch.inf)
        matrix = scores.view(len(tile.spans[0]), -1)[:, : len(tile.spans[1])]
        for axis, (gallery, probes) in enumerate((tile.spans, tile.spans[::-1])):
            subjects = self._subjects[gallery.start : gallery.stop]
            edges = np.searchsorted(subjects, np.arange(subjects[0], subjects[-1] + 2))
            best = self._best.narrow(0, int(subjects[0]), len(edges) - 1).narrow(1, probes.start, len(probes))
            best.clamp_(min=self._segment_max(matrix, edges, axis))

    def ranks(self) -> Tensor:
        """Rank each probe's own subject, for the probes that have a mate. A tie counts against the probe."""
        device = self._best.device
        own = self._best.gather(0, to_device(self._subjects[None], device))
        mated = np.flatnonzero(np.bincount(self._subjects)[self._subjects] > 1)
        return (self._best >= own).sum(0)[to_device(mated, device)]

    def cmc(self, ranks: np.ndarray) -> np.ndarray:
        """Compute the CMC curve: the share of probes whose subject is within rank 1, 2, and so on."""
        return np.cumsum(np.bincount(ranks - 1, minlength=len(self._best))[:MAX_RANKS]) / len(ranks)
