"""Confidence intervals, Cllr and breakdowns for a run's top rows, from their scores on the trial list."""

from collections.abc import Sequence

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.evaluation.curve import cllr
from earsweep.evaluation.intervals import BootstrapDeltas, bootstrap, paired_test, with_intervals
from earsweep.evaluation.logistic import calibrated
from earsweep.evaluation.metrics import count_scores
from earsweep.evaluation.roc import roc
from earsweep.store.folder import Record
from earsweep.store.rows import Row
from earsweep.store.run import TrialTable

MAX_GROUPS = 50
ACROSS = "(across values)"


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


def breakdown(scores: np.ndarray, trials: TrialTable, column: str) -> list[Record]:
    """Measure the pairs whose two images share each value of `column`, and those whose images differ."""
    if column not in trials.columns:
        raise EarsweepError(f"--by {column}: the run has no such column; it has {', '.join(trials.columns)}.")
    values, numbers = np.unique(trials.columns[column], return_inverse=True)
    a, b = numbers[trials.pairs].T
    group = np.where(a == b, a, len(values))
    order = np.argsort(group, kind="stable")
    parts = np.split(order, np.searchsorted(group[order], np.arange(1, len(values) + 1)))
    lines = []
    for name, chosen in zip([*values.tolist(), ACROSS], parts, strict=True):
        genuine, found = trials.genuine[chosen], scores[chosen]
        line: Record = {"value": name, "genuine": int(genuine.sum()), "impostor": int((~genuine).sum())}
        if line["genuine"] and line["impostor"]:
            curve = roc(count_scores(found[genuine], [found[~genuine]]))
            resampler = bootstrap(trials.people[chosen], genuine) if len(values) <= MAX_GROUPS else None
            line |= {"eer": curve.eer, "auc": curve.auc}
            line |= with_intervals(curve.eer, curve.auc, resampler(found) if resampler else None)
        if len(chosen):
            lines.append(line)
    return lines
