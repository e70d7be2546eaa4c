"""The choice of a fusion or of one row, repeated inside each fold of people."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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
    by_fold: Mapping[int, "SearchSpace"] = field(default_factory=dict)  # if `--screen` left each fold its own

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
    masks = {}
    for fold in np.unique(folds).tolist():
        training, held_out = (within >= 0) & (within != fold), within == fold
        if all(0 < genuine[mask].sum() < mask.sum() for mask in (training, held_out)):
            masks[fold] = training, held_out
    return masks


class Leader(NamedTuple):
    """A row that leads on the other folds."""

    eer: float  # on those folds
    number: int
    scores: np.ndarray  # [T]


def fold_leaders(
    rows: Iterable[tuple[int, np.ndarray]],
    folds: np.ndarray,
    genuine: np.ndarray,
    allowed: np.ndarray | None = None,
) -> dict[int, list[Leader]]:
    """For each fold, find the row with the lowest EER on the other folds, and the next whose scores differ.

    Args:
        rows: Each row's number and trial scores. A tie goes to the earlier row.
        folds: As for `fold_masks`.
        allowed: [folds, rows] bool, if a fold may not be given every row.
    """
    trials = {
        fold: (np.flatnonzero(training & genuine), np.flatnonzero(training & ~genuine))
        for fold, (training, _) in fold_masks(folds, genuine).items()
    }
    leaders: dict[int, list[Leader]] = {}
    for number, scores in rows:
        for fold, training in trials.items():
            if allowed is None or allowed[fold, number]:
                new = Leader(exact_eer(*map(scores.take, training)), number, scores)
                first, *others = sorted([*leaders.get(fold, ()), new], key=lambda each: each.eer)
                if first is new or len(others) < 2 or others[0] is new:  # or else the two stay
                    others = [each for each in others if scores_differ(each.scores, first.scores)]
                leaders[fold] = [first, *others[:1]]
    return {fold: leaders[fold] for fold in trials} if len(leaders) == len(trials) else {}


def scores_differ(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two rows' scores differ by more than rounding."""
    return bool(abs(a - b).max() > 1e-6)


def measure_leaders(
    leaders: Mapping[int, Sequence[Leader]], folds: np.ndarray, genuine: np.ndarray
) -> list[Choice]:
    """Measure each fold with its first leader."""
    masks, choices = fold_masks(folds, genuine), []
    for fold, (first, *_) in leaders.items():
        held_out = masks[fold][1]
        eer = exact_eer(first.scores[held_out & genuine], first.scores[held_out & ~genuine])
        choices.append(Choice(fold, np.array([first.number]), np.array([1.0, 0.0]), eer))
    return choices


def mean_eer(choices: Sequence[Choice]) -> float | None:
    return float(np.mean([choice.eer for choice in choices])) if choices else None


class Folds:
    """Cross-validates fusions over folds of people. `folds` is as for `fold_masks`."""

    def __init__(self, columns: ScoreTable, folds: np.ndarray, genuine: np.ndarray) -> None:
        self._columns = columns
        self._genuine = genuine
        self.masks = fold_masks(folds, genuine)

    def tables(self, fold: int) -> list[ScoreTable]:
        """Select the trials to choose on, and those to measure on."""
        return [self._columns.only(mask[self._genuine], mask[~self._genuine]) for mask in self.masks[fold]]

    def choose(self, space: SearchSpace, advance: Advance = ignore) -> list[Choice]:
        """For each fold, search on the other folds and measure the winner on this one."""
        choices = []
        for fold in self.masks:
            training, held_out = self.tables(fold)
            ranking = space.by_fold.get(fold, space).search(training, advance)
            best = ranking.order[:1]
            combination, weights = ranking.combinations[best], ranking.weights[best]
            eer = float(held_out.eer(combination, weights)[0])
            choices.append(Choice(fold, combination[0], weights[0], eer))
        return choices

    def refit(self, combinations: np.ndarray) -> list[list[Choice]]:
        """For each combination and fold, fit weights on the other folds and measure them on this one."""
        choices: list[list[Choice]] = [[] for _ in combinations]
        for fold in self.masks:
            training, held_out = self.tables(fold)
            weights = training.logistic(combinations)
            for index, eer in enumerate(held_out.eer(combinations, weights).tolist()):
                choices[index].append(Choice(fold, combinations[index], weights[index], eer))
        return choices
