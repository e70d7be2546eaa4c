"""The fusion search, and the same search inside each fold of people."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from earsweep.core.progress import Advance, ignore
from earsweep.evaluation.fusion import Ranking, ScoreTable, search


@dataclass(frozen=True)
class SearchSpace:
    """The combinations of rows that a search may choose from."""

    combinations: np.ndarray  # [C, K] rows
    joining: Sequence[np.ndarray] = ()  # the best row of each of these groups joins every combination
    join_last: bool = False  # choose first, and join them to the winner alone

    def search(self, columns: ScoreTable, advance: Advance = ignore) -> Ranking:
        chosen = self.combinations
        if self.join_last and self.joining:
            alone = search(columns, chosen, advance)
            chosen, advance = chosen[alone.order[:1]], ignore
        joined = np.array([columns.best_single(rows) for rows in self.joining], np.int64)
        return search(columns, np.hstack([chosen, np.tile(joined, (len(chosen), 1))]), advance)


@dataclass(frozen=True)
class Choice:
    """The fusion that the other folds chose, and its EER on this fold."""

    fold: int
    combination: np.ndarray
    weights: np.ndarray
    eer: float


class Folds:
    """Cross-validates fusions over folds of people.

    Pairs that cross folds are neither fitted nor measured. A fold that lacks a class is left out.
    """

    def __init__(self, columns: ScoreTable, folds: np.ndarray, genuine: np.ndarray) -> None:
        """`folds` is [T, 2]: the folds of each trial's two samples."""
        self._columns = columns
        self._genuine = genuine
        self.within = np.where(folds[:, 0] == folds[:, 1], folds[:, 0], -1)  # [T]
        self._training = {int(fold): (self.within >= 0) & (self.within != fold) for fold in np.unique(folds)}
        self.usable = []
        for fold, training in self._training.items():
            if all(0 < genuine[mask].sum() < mask.sum() for mask in (training, self.within == fold)):
                self.usable.append(fold)

    def _split(self, fold: int) -> list[ScoreTable]:
        masks = self._training[fold], self.within == fold
        return [self._columns.only(mask[self._genuine], mask[~self._genuine]) for mask in masks]

    def choose(self, space: SearchSpace, advance: Advance = ignore) -> list[Choice]:
        """For each fold, search on the other folds and measure the winner on this one."""
        choices = []
        for fold in self.usable:
            training, held_out = self._split(fold)
            ranking = space.search(training, advance)
            best = ranking.order[:1]
            combination, weights = ranking.combinations[best], ranking.weights[best]
            eer = float(held_out.eer(combination, weights)[0])
            choices.append(Choice(fold, combination[0], weights[0], eer))
        return choices

    def refit(self, combinations: np.ndarray) -> list[list[Choice]]:
        """For each combination and fold, fit weights on the other folds and measure them on this one."""
        by_fold = []
        for fold in self.usable:
            training, held_out = self._split(fold)
            weights = training.logistic(combinations)
            eers = held_out.eer(combinations, weights).tolist()
            by_fold.append([Choice(fold, *each) for each in zip(combinations, weights, eers, strict=True)])
        return [[choices[index] for choices in by_fold] for index in range(len(combinations))]
