"""What each form of `evaluate` returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from earsweep.evaluation.curve import Roc, bin_scores
from earsweep.store.folder import Record
from earsweep.store.measurements import EvaluationFolder


@dataclass(frozen=True)
class Measured:
    """The figures of one system, with what only an output folder needs."""

    figures: dict[str, Any]  # the fields of the command's result
    scores: Iterable[np.ndarray]  # their fingerprint is the folder's identity
    report_data: Callable[[EvaluationFolder], Record] = lambda folder: {}


def verification_curves(curve: Roc, scores: np.ndarray, genuine: np.ndarray) -> Record:
    """Return the ROC and the histograms of the scores, as the report's data."""
    return {"roc": [curve.fmr.tolist(), curve.fnmr.tolist()], "histograms": bin_scores(scores, genuine)}
