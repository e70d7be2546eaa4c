"""The choice of a fusion or of one row, repeated inside each fold of people."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from earsweep.core.progress import Advance, ignore
from earsweep.evaluation.eer import exact_eer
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
    """The fusion or the row that the other folds chose, and its EER on this fold."""

    fold: int
    combination: np.ndarray
    weights: np.ndarray
    eer: float


def fold_masks(folds: np.ndarray, genuine: np.ndarray) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Mark each fold's trials to choose on, and to measure on. `folds` is [T, 2], for each trial's samples.

    Pairs that cross folds are in neither. A fold that lacks a class is left out.
    """
    within = np.where(folds[:, 0] == folds[:, 1], folds[:, 0], -1)
    masks = {fold: ((within >= 0) & (within != fold), within == fold) for fold in np.unique(folds).tolist()}
    return {
        fold: both
        for fold, both in masks.items()
        if all(0 < genuine[mask].sum() < mask.sum() for mask in both)
    }


def choose_single(
    rows: Iterable[tuple[int, np.ndarray]], folds: np.ndarray, genuine: np.ndarray
) -> list[Choice]:
    """For each fold, choose the row with the lowest EER on the other folds, and measure it on this one.

    `rows` gives each row's number and trial scores. A tie goes to the earlier row.
    """
    masks = fold_masks(folds, genuine)
    trials = {
        fold: [(np.flatnonzero(mask & genuine), np.flatnonzero(mask & ~genuine)) for mask in both]
        for fold, both in masks.items()
    }
    lowest = dict.fromkeys(masks, np.inf)
    choices = {}
    for number, scores in rows:
        for fold, (training, held_out) in trials.items():
            if (eer := exact_eer(*map(scores.take, training))) < lowest[fold]:
                lowest[fold] = eer
                measured = exact_eer(*map(scores.take, held_out))
                choices[fold] = Choice(fold, np.array([number]), np.array([1.0, 0.0]), measured)
    return list(choices.values())


def mean_eer(choices: Sequence[Choice]) -> float | None:
    return float(np.mean([choice.eer for choice in choices])) if choices else None


class Folds:
    """Cross-validates fusions over folds of people. `folds` is as for `fold_masks`."""

    def __init__(self, columns: ScoreTable, folds: np.ndarray, genuine: np.ndarray) -> None:
        self._columns = columns
        self._genuine = genuine
        self.masks = fold_masks(folds, genuine)
        self.usable = list(self.masks)

    def _split(self, fold: int) -> list[ScoreTable]:
        return [self._columns.only(mask[self._genuine], mask[~self._genuine]) for mask in self.masks[fold]]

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
