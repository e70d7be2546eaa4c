"""Reducers take score tiles and keep the little that is needed of them."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from earsweep.scoring.tiles import Tile


class Reducer(Protocol):
    def add(self, tile: Tile, scores: Tensor) -> None:
        """Take one tile. The caller reuses `scores` afterwards, so the last reducer may change them."""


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
