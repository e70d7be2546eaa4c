"""Figures and decision thresholds from the templates of a few thousand held-out images."""

from typing import Any

import numpy as np

from earsweep.evaluation.metrics import count_scores
from earsweep.evaluation.roc import roc

HeldOut = list[tuple[np.ndarray, np.ndarray]]  # the genuine and the impostor scores of each fold

FMR_POWERS = (2, 3, 4)


def pair_scores(
    templates: np.ndarray, subjects: np.ndarray, unit: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Of all pairs: the cosines, or without `unit` the plain inner products."""
    if unit:
        templates = templates / np.linalg.norm(templates, axis=1, keepdims=True).clip(1e-30)
    scores, upper, same = (
        templates @ templates.T,
        ~np.tri(len(subjects), dtype=bool),
        subjects[:, None] == subjects,
    )
    return scores[upper & same], scores[upper & ~same]


def held_out_metrics(folds: HeldOut) -> dict[str, Any]:
    """EER and AUC are means over the folds."""
    curves = [roc(count_scores(genuine, [impostor])) for genuine, impostor in folds]
    return {
        "eer": float(np.mean([curve.eer for curve in curves])),
        "auc": float(np.mean([curve.auc for curve in curves])),
        "genuine": sum(len(genuine) for genuine, _ in folds),
        "impostor": sum(len(impostor) for _, impostor in folds),
    }


def thresholds(folds: HeldOut) -> dict[str, float | None]:
    """By FMR, the lowest score that keeps to it. None with fewer than 10 / FMR impostor pairs."""
    impostor = np.sort(np.concatenate([np.empty(0, np.float32), *(scores for _, scores in folds)]))[::-1]
    return {
        f"1e-{power}": float(np.nextafter(impostor[allowed], np.inf))
        if (allowed := len(impostor) // 10**power) >= 10
        else None
        for power in FMR_POWERS
    }
