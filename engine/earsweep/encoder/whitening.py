"""Learn the projection: whiten what varies within a subject, then keep what varies most overall.

Features have tens of thousands of values, so they are first expressed in the span of a sample. There, sums
and second moments are all that is stored of the other images.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import scipy.linalg
import torch
from sklearn.covariance import shrunk_covariance
from sklearn.preprocessing import normalize
from torch import Tensor

from earsweep.core.progress import Advance
from earsweep.evaluation.thresholds import Fold, held_out_metrics

SHRINKAGES, POWERS, LENGTHS = (0.05, 0.15, 0.4, 0.8), (0.0, 0.15, 0.3, 0.5, 1.0), (64, 128, 256)
GAR_WEIGHT = 0.1  # beside the AUC; a lower power costs a little of that, and gains much at a low FMR
MAX_VALIDATED = 2048  # images of each fold that are stored for validation


@dataclass(frozen=True)
class Hyperparameters:
    shrinkage: float = 0.3
    power: float = 0.5  # each direction is weighted by this power of its ratio of total to within variance
    values: int = 256


class SampleBasis:
    """An orthonormal basis of the sample's features, stored as linear combinations of the sample itself."""

    def __init__(self, sample: Tensor) -> None:  # [n, D]
        self._sample = sample
        gram = (sample @ sample.T).double()
        variances, coefficients = torch.linalg.eigh(gram)
        significant = variances > variances[-1] * 1e-6
        self._coefficients = (coefficients[:, significant] / variances[significant].sqrt()).float()
        self.of_sample = gram.float() @ self._coefficients

    def __call__(self, features: Tensor) -> Tensor:  # [B, D] -> [B, R]
        return features @ self._sample.T @ self._coefficients

    def widened(self, projection: np.ndarray) -> Tensor:  # [R, K] -> [K, D]
        return (self._coefficients @ torch.from_numpy(projection).float()).T @ self._sample


class Statistics:
    """Sums by subject and second moments by fold, so that any folds can be left out afterwards."""

    def __init__(self, subjects: np.ndarray, folds: np.ndarray, validated: int, width: int) -> None:
        """`subjects` is [N] numbers, and `folds` is [subjects]. The first `validated` folds can validate."""
        self._validated = validated
        self._subjects = subjects
        self._folds = folds
        self._counts, self._sums = np.zeros(len(folds)), np.zeros((len(folds), width))
        self._squares = np.zeros((folds.max() + 1, width, width))
        self._validation: list[list[tuple[int, np.ndarray]]] = [[] for _ in self._squares]
        self._strides = -(-np.bincount(folds[subjects], minlength=len(self._squares)) // MAX_VALIDATED)

    def add(self, rows: Sequence[int], features: np.ndarray) -> None:
        subjects = self._subjects[rows]
        values = features.astype(float)
        for subject, vector in zip(subjects.tolist(), features, strict=True):
            if self._counts[subject] % self._strides[self._folds[subject]] == 0:
                self._validation[self._folds[subject]].append((subject, vector.copy()))
            self._counts[subject] += 1
            self._sums[subject] += vector
        for fold in np.unique(self._folds[subjects]):
            part = values[self._folds[subjects] == fold]
            self._squares[fold] += part.T @ part

    def can_fit(self, without: int = -1) -> bool:
        """Tell whether the folds other than `without` have two subjects, and two images of one subject."""
        counts = self._counts[self._folds != without]
        return (counts > 0).sum() > 1 and counts.max() > 1

    def directions(self, shrinkage: float, max_values: int, without: int = -1) -> tuple[np.ndarray, ...]:
        """Return the mean, [R, K] directions (best first), and their ratios of total to within variance."""
        used = (self._folds != without) & (self._counts > 0)
        counts, sums = self._counts[used], self._sums[used]
        squares = sum(part for fold, part in enumerate(self._squares) if fold != without) / counts.sum()
        mean = sums.sum(0) / counts.sum()
        scaled = sums / np.sqrt(counts * counts.sum())[:, None]
        total = squares - np.outer(mean, mean)
        width = len(mean)
        within = shrunk_covariance(squares - scaled.T @ scaled, shrinkage)
        within.flat[:: width + 1] += 1e-6 * np.trace(total) / width + 1e-30  # all copies have no variance
        ratios, directions = scipy.linalg.eigh(total, within, driver="gvd")
        significant = np.flatnonzero(ratios >= ratios[-1] * 1e-6)[::-1][:max_values]
        return mean, directions[:, significant], ratios[significant]

    def held_out(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each fold that can be used for validation, with its subjects and features."""
        for fold, entries in enumerate(self._validation[: self._validated]):
            subjects = np.array([subject for subject, _ in entries])
            if self.can_fit(without=fold) and 1 < len(np.unique(subjects)) < len(subjects):
                yield fold, subjects, np.stack([features for _, features in entries])

    @property
    def rounds(self) -> int:
        return self._validated * len(SHRINKAGES)


def _merit(folds: Sequence[Fold]) -> float:
    """Add a share of the folds' mean genuine accept rate, at an FMR of 1%, to their mean AUC."""
    scores = [fold.scores() for fold in folds]
    gar = np.mean([(genuine > np.quantile(impostor, 0.99)).mean() for genuine, impostor in scores])
    return held_out_metrics(scores)["auc"] + GAR_WEIGHT * gar


def choose(
    statistics: Statistics, people: np.ndarray, max_values: int, advance: Advance
) -> tuple[Hyperparameters, list[Fold]]:
    """Return the settings that do best over the folds of people, and the folds' templates under them.

    `people` is each subject's person.
    """
    lengths = sorted({min(length, max_values) for length in (*LENGTHS, max_values)})
    folds = []
    for fold, subjects, features in statistics.held_out():
        projected = {}
        for shrinkage in SHRINKAGES:
            mean, directions, ratios = statistics.directions(shrinkage, max_values, without=fold)
            values = (features - mean) @ directions
            projected[shrinkage] = values.astype(np.float32), ratios.astype(np.float32)
            advance(1)
        folds.append((subjects, projected))

    def held_out(choice: Hyperparameters) -> list[Fold]:
        parts = ((subjects, *projected[choice.shrinkage]) for subjects, projected in folds)
        return [
            Fold(normalize((values * ratios**choice.power)[:, : choice.values]), subjects, people[subjects])
            for subjects, values, ratios in parts
        ]

    if not folds:
        return Hyperparameters(values=min(max_values, Hyperparameters.values)), []
    choices = [Hyperparameters(*each) for each in product(SHRINKAGES, POWERS, lengths)]
    best = max(choices, key=lambda choice: _merit(held_out(choice)))
    return best, held_out(best)


def weight_and_bias(
    stats: Statistics, basis: SampleBasis, choice: Hyperparameters, without: int
) -> tuple[Tensor, Tensor]:
    """Fit the linear map from features to templates on all folds but `without`. Returns weight and bias."""
    mean, directions, ratios = stats.directions(choice.shrinkage, choice.values, without)
    directions = directions * (ratios / ratios[0]) ** choice.power
    directions /= np.abs(directions).max()
    return basis.widened(directions), torch.from_numpy(-mean @ directions)
