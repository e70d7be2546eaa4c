"""Confidence intervals and Cllr for a run's top rows, from their scores on the trial list."""

from collections.abc import Sequence

import numpy as np

from earsweep.evaluation.curve import cllr
from earsweep.evaluation.intervals import BootstrapDeltas, bootstrap, paired_test, with_intervals
from earsweep.evaluation.logistic import calibrated
from earsweep.store.folder import Record
from earsweep.store.rows import Row
from earsweep.store.run import TrialTable


def top_row_metrics(
    rows: Sequence[Row], scores: Sequence[np.ndarray], trials: TrialTable
) -> tuple[list[Record], Record | None]:
    """Compute each row's intervals and calibrated Cllr, and test the first row against the runner-up.

    The runner-up is the next row whose scores differ from the first's.
    """
    resampler = bootstrap(trials.people, trials.genuine)
    genuine = int(trials.genuine.sum())
    deltas: list[BootstrapDeltas | None] = [resampler(each) if resampler else None for each in scores]
    metrics = [
        with_intervals(row.eer, row.auc, resampled)
        | {"cllr": cllr(*np.split(calibrated(each, genuine), [genuine]))}
        for row, each, resampled in zip(rows, scores, deltas, strict=True)
    ]
    for row, each, resampled in zip(rows, scores, deltas, strict=True):
        if deltas[0] and resampled and not np.allclose(each, scores[0], rtol=0, atol=1e-6):
            test = paired_test(row.eer - rows[0].eer, resampled.eer - deltas[0].eer)
            return metrics, {"best": rows[0].label, "runner_up": row.label, **test}
    return metrics, None
