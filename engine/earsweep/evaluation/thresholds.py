"""Metrics and decision thresholds from the templates of a few thousand held-out images."""

from typing import Any, NamedTuple

import numpy as np

from earsweep.evaluation.metrics import count_scores
from earsweep.evaluation.rates import MIN_ERRORS, THRESHOLD_FMRS, allowed_false_matches, lowest_threshold
from earsweep.evaluation.roc import roc

Scores = tuple[np.ndarray, np.ndarray]  # genuine and impostor
HeldOut = list[Scores]  # of each fold


class Fold(NamedTuple):
    """Held-out images that are compared with each other."""

    templates: np.ndarray  # [N, D], whose inner products are their scores
    subjects: np.ndarray  # [N]
    people: np.ndarray  # [N] numbers, which no two folds share

    def scores(self) -> Scores:
        return pair_scores(self.templates, self.subjects, unit=False)


def pair_scores(templates: np.ndarray, subjects: np.ndarray, unit: bool = True) -> Scores:
    """Return the genuine and impostor cosines of all pairs, or their inner products if not `unit`."""
    if unit:
        templates = templates / np.linalg.norm(templates, axis=1, keepdims=True).clip(1e-30)
    scores = templates @ templates.T
    upper = ~np.tri(len(subjects), dtype=bool)
    same = subjects[:, None] == subjects
    return scores[upper & same], scores[upper & ~same]


def held_out_metrics(folds: HeldOut) -> dict[str, Any]:
    """Average the EER and AUC over the folds, and count their pairs."""
    curves = [roc(count_scores(genuine, [impostor])) for genuine, impostor in folds]
    return {
        "eer": float(np.mean([curve.eer for curve in curves])),
        "auc": float(np.mean([curve.auc for curve in curves])),
        "genuine": sum(len(genuine) for genuine, _ in folds),
        "impostor": sum(len(impostor) for _, impostor in folds),
    }


def thresholds(folds: HeldOut) -> dict[str, float | None]:
    """Find the lowest threshold that keeps to each FMR. It is None with under 10 / FMR impostor pairs."""
    impostor = np.sort(np.concatenate([np.empty(0, np.float32), *(scores for _, scores in folds)]))
    allowed = {fmr: allowed_false_matches(fmr, len(impostor)) for fmr in THRESHOLD_FMRS}
    found = {fmr: float(lowest_threshold(impostor, n)) for fmr, n in allowed.items() if n >= MIN_ERRORS}
    return dict.fromkeys(allowed) | found
