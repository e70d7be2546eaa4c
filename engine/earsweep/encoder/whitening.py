"""Learn the projection: whiten what varies within a subject, then keep what varies most overall.

Features have tens of thousands of values, so they are first expressed in the span of a sample. There, sums
and second moments are all that is kept of the other images.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import scipy.linalg
import torch
from sklearn.covariance import shrunk_covariance
from torch import Tensor

from earsweep.core.progress import Advance
from earsweep.evaluation.thresholds import HeldOut, held_out_metrics, pair_scores

SHRINKAGES, POWERS, LENGTHS = (0.05, 0.15, 0.4, 0.8), (0.25, 0.5, 1.0), (64, 128, 256)
MAX_HELD = 2048  # images of each fold that are kept to measure on


@dataclass(frozen=True)
class Hyperparameters:
    shrinkage: float = 0.3
    power: float = 0.5  # each direction is weighted by this power of its ratio of total to within variance
    values: int = 256


class SampleBasis:
    """An orthonormal basis of the sample's features, held as mixes of the sample itself."""

    def __init__(self, sample: Tensor) -> None:  # [n, D]
        self._sample, gram = sample, (sample @ sample.T).double()
        variances, mixes = torch.linalg.eigh(gram)
        kept = variances > variances[-1] * 1e-6
        self._mixes = (mixes[:, kept] / variances[kept].sqrt()).float()
        self.of_sample = gram.float() @ self._mixes

    def __call__(self, features: Tensor) -> Tensor:  # [B, D] -> [B, R]
        return features @ self._sample.T @ self._mixes

    def widened(self, projection: np.ndarray) -> Tensor:  # [R, K] -> [K, D]
        return (self._mixes @ torch.from_numpy(projection).float()).T @ self._sample


class Statistics:
    """Sums by subject and second moments by fold, so that any folds can be left out afterwards."""

    def __init__(self, subjects: np.ndarray, folds: np.ndarray, width: int) -> None:
        """`subjects` is [N] numbers, and `folds` is [subjects]."""
        self._subjects, self._folds = subjects, folds
        self._counts, self._sums = np.zeros(len(folds)), np.zeros((len(folds), width))
        self._squares = np.zeros((folds.max() + 1, width, width))
        self._held: list[list[tuple[int, np.ndarray]]] = [[] for _ in self._squares]
        self._strides = -(-np.bincount(folds[subjects], minlength=len(self._squares)) // MAX_HELD)

    def add(self, rows: Sequence[int], features: np.ndarray) -> None:
        subjects, values = self._subjects[rows], features.astype(float)
        for subject, own in zip(subjects.tolist(), features, strict=True):
            if self._counts[subject] % self._strides[self._folds[subject]] == 0:
                self._held[self._folds[subject]].append((subject, own.copy()))
            self._counts[subject] += 1
            self._sums[subject] += own
        for fold in np.unique(self._folds[subjects]):
            part = values[self._folds[subjects] == fold]
            self._squares[fold] += part.T @ part

    def can_fit(self, without: int = -1) -> bool:
        counts = self._counts[self._folds != without]
        return (counts > 0).sum() > 1 and counts.max() > 1

    def directions(self, shrinkage: float, most: int, without: int = -1) -> tuple[np.ndarray, ...]:
        """The mean, [R, K] directions with the best first, and their ratios of total to within variance."""
        used = (self._folds != without) & (self._counts > 0)
        counts, sums = self._counts[used], self._sums[used]
        squares = sum(part for fold, part in enumerate(self._squares) if fold != without) / counts.sum()
        mean, scaled = sums.sum(0) / counts.sum(), sums / np.sqrt(counts * counts.sum())[:, None]
        total, width = squares - np.outer(mean, mean), len(mean)
        within = shrunk_covariance(squares - scaled.T @ scaled, shrinkage)
        within.flat[:: width + 1] += 1e-6 * np.trace(total) / width + 1e-30  # all copies have no variance
        ratios, directions = scipy.linalg.eigh(total, within, driver="gvd")
        kept = np.flatnonzero(ratios >= ratios[-1] * 1e-6)[::-1][:most]
        return mean, directions[:, kept], ratios[kept]

    def held_out(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each fold that can be measured, with its subjects and features."""
        for fold, held in enumerate(self._held):
            subjects = np.array([subject for subject, _ in held])
            if self.can_fit(without=fold) and 1 < len(np.unique(subjects)) < len(subjects):
                yield fold, subjects, np.stack([features for _, features in held])

    @property
    def rounds(self) -> int:
        return len(self._squares) * len(SHRINKAGES)


def choose(statistics: Statistics, most: int, advance: Advance) -> tuple[Hyperparameters, HeldOut]:
    """The settings with the best mean AUC over the folds of people, and their scores on those folds."""
    lengths, folds = sorted({min(length, most) for length in (*LENGTHS, most)}), []
    for fold, subjects, features in statistics.held_out():
        projected = {}
        for shrinkage in SHRINKAGES:
            mean, directions, ratios = statistics.directions(shrinkage, most, without=fold)
            projected[shrinkage] = (
                ((features - mean) @ directions).astype(np.float32),
                ratios.astype(np.float32),
            )
            advance(1)
        folds.append((subjects, projected))

    def scores(choice: Hyperparameters) -> HeldOut:
        parts = ((subjects, *projected[choice.shrinkage]) for subjects, projected in folds)
        return [
            pair_scores((values * ratios**choice.power)[:, : choice.values], subjects)
            for subjects, values, ratios in parts
        ]

    if not folds:
        return Hyperparameters(values=min(most, Hyperparameters.values)), []
    choices = [Hyperparameters(*each) for each in product(SHRINKAGES, POWERS, lengths)]
    best = max(choices, key=lambda choice: held_out_metrics(scores(choice))["auc"])
    return best, scores(best)


def weight_and_bias(
    statistics: Statistics, span: SampleBasis, choice: Hyperparameters
) -> tuple[Tensor, Tensor]:
    """The weight and the bias of the map from features to templates, fitted on everyone."""
    mean, directions, ratios = statistics.directions(choice.shrinkage, choice.values)
    directions = directions * (ratios / ratios[0]) ** choice.power
    directions /= np.abs(directions).max()
    return span.widened(directions), torch.from_numpy(-mean @ directions)
