"""Fusions measured on all pairs of a protocol, from each row's whole scores."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from earsweep.data.pairs import Protocol, numbered_pairs
from earsweep.evaluation.curve import Metrics, Roc
from earsweep.evaluation.eer import exact_eer
from earsweep.evaluation.fusion import ScoreTable
from earsweep.evaluation.metrics import all_metrics
from earsweep.evaluation.nested import Choice

_PAIRS_AT_ONCE = 2**25


class AllPairScores:
    """The scores of a few rows on all pairs, from which a fusion's exact metrics are computed."""

    def __init__(
        self,
        protocol: Protocol,
        rows: Mapping[int, np.ndarray],  # in the order of `numbered_pairs`
        columns: ScoreTable,
        folds: np.ndarray,  # [N] of each sample
    ) -> None:
        self._rows = rows
        self._columns = columns
        self._genuine = protocol.count(True)
        self._total = protocol.total
        parts: dict[int, list[np.ndarray]] = {fold: [] for fold in np.unique(folds).tolist()}
        for numbers, pairs in numbered_pairs(protocol, _PAIRS_AT_ONCE // 8):
            a, b = folds[pairs].T
            within = np.flatnonzero(a == b)
            for fold, found in parts.items():
                found.append(within[a[within] == fold] + numbers.start)
        self._within = {fold: np.concatenate(parts.pop(fold)) for fold in list(parts)}

    def _fused(self, combination: np.ndarray, weights: np.ndarray, pairs: slice | np.ndarray) -> np.ndarray:
        """Fuse these pairs' scores. The mean is subtracted first, or fp32 would lose a narrow column."""
        mean, scale = self._columns.mean, self._columns.scale
        terms = (
            (self._rows[row][pairs] - np.float32(mean[row])) * np.float32(weight * scale[row])
            for row, weight in zip(combination, weights, strict=False)
        )
        return np.asarray(sum(terms) + np.float32(weights[-1]))

    def metrics(self, combination: np.ndarray, weights: np.ndarray) -> tuple[Roc, Metrics]:
        starts = range(self._genuine, self._total, _PAIRS_AT_ONCE)
        impostors = (self._fused(combination, weights, slice(at, at + _PAIRS_AT_ONCE)) for at in starts)
        return all_metrics(self._fused(combination, weights, slice(self._genuine)), impostors)

    def measured(self, choice: Choice) -> Choice:
        """Return the choice with its EER measured on all pairs of its fold."""
        pairs = self._within[choice.fold]
        scores = self._fused(choice.combination, choice.weights, pairs)
        genuine = np.searchsorted(pairs, self._genuine)
        return replace(choice, eer=exact_eer(scores[:genuine], scores[genuine:]))
