"""Confidence intervals and Cllr for a run's top rows, from their scores on the trial list."""

from collections.abc import Sequence

import numpy as np

from earsweep.evaluation.curve import cllr
from earsweep.evaluation.intervals import bootstrap, with_intervals
from earsweep.evaluation.logistic import calibrated
from earsweep.store.folder import Record
from earsweep.store.rows import Row
from earsweep.store.run import TrialTable


def top_row_metrics(rows: Sequence[Row], scores: Sequence[np.ndarray], trials: TrialTable) -> list[Record]:
    """Compute each row's intervals and calibrated Cllr."""
    resampler = bootstrap(trials.people, trials.genuine)
    genuine = int(trials.genuine.sum())
    return [
        with_intervals(row.eer, row.auc, resampler(each) if resampler else None)
        | {"cllr": cllr(*np.split(calibrated(each, genuine), [genuine]))}
        for row, each in zip(rows, scores, strict=True)
    ]
