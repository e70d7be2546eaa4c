"""Compare systems on the same pairs, by one paired resampling of people."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import combinations, zip_longest
from typing import Any

import numpy as np

from earsweep.evaluation.fold_bootstrap import FoldBootstrap, NestedEer, nested_test
from earsweep.evaluation.intervals import RESAMPLES, bootstrap, paired_test, with_intervals
from earsweep.evaluation.nested import fold_masks
from earsweep.store.rows import Difference, SystemMetrics

RESAMPLES_PER_TEST = 200  # so that a corrected p-value can come down to 0.01
MAX_RESAMPLES = 20_000


@dataclass(frozen=True)
class System:
    """One system's results on the pairs that all share."""

    name: str
    metrics: Mapping[str, Any]  # by the names of `SystemMetrics`; always `eer` and `auc`
    scores: np.ndarray  # on the trial list
    fmr: np.ndarray
    fnmr: np.ndarray
    cmc: np.ndarray = field(default_factory=lambda: np.empty(0))
    notices: Sequence[str] = ()
    # If it was chosen on these pairs: for each usable fold, the scores of what the other folds chose.
    by_fold: Sequence[np.ndarray] | None = None


def holm(p: Sequence[float]) -> np.ndarray:
    """Correct p-values for their number, by Holm's step-down method."""
    order = np.argsort(p, kind="stable")
    corrected = np.maximum.accumulate(np.take(p, order) * np.arange(len(p), 0, -1)).clip(max=1)
    return corrected[order.argsort()]


def _nested_eers(
    systems: Sequence[System], people: np.ndarray, genuine: np.ndarray, folds: np.ndarray | None, count: int
) -> dict[int, NestedEer]:
    """Measure the systems fold by fold, if one was chosen on these pairs and there are people enough."""
    if folds is None or not any(each.by_fold for each in systems):
        return {}
    masks = fold_masks(folds, genuine)
    resampler = FoldBootstrap(masks, people, genuine, count)
    by_fold = ([each.scores] * len(masks) if each.by_fold is None else each.by_fold for each in systems)
    return {index: resampler(own) for index, own in enumerate(by_fold) if own and resampler.has_enough_people}


def compare_systems(
    systems: Sequence[System], people: np.ndarray, genuine: np.ndarray, folds: np.ndarray | None = None
) -> tuple[list[SystemMetrics], list[Difference]]:
    """Give each system its intervals, and test each two. `people` and `folds` are [T, 2], for the trials.

    If either of two was chosen on these pairs, both are measured fold by fold.
    """
    pairs = list(combinations(range(len(systems)), 2))
    count = min(max(RESAMPLES, RESAMPLES_PER_TEST * len(pairs)), MAX_RESAMPLES)
    resampler = bootstrap(people, genuine, count)
    deltas = [resampler(each.scores) for each in systems] if resampler else []
    nested = _nested_eers(systems, people, genuine, folds, count)
    lines = []
    for index, (system, own) in enumerate(zip_longest(systems, deltas)):
        ends = with_intervals(system.metrics["eer"], system.metrics["auc"], own)
        on_new_people = nested[index].eer if system.by_fold and index in nested else None
        known = {"eer_nested": on_new_people, **system.metrics, **ends, "system": system.name}
        cells: dict[str, Any] = {entry.name: known.get(entry.name) for entry in fields(SystemMetrics)}
        lines.append(SystemMetrics(**cells))

    tests = {}
    for a, b in pairs:
        if deltas and systems[a].by_fold is None and systems[b].by_fold is None:
            tests[a, b] = paired_test(lines[a].eer - lines[b].eer, deltas[a].eer - deltas[b].eer)
        elif a in nested and b in nested:
            tests[a, b] = nested_test(nested[a], nested[b])
    corrected = dict(zip(tests, holm([test["p"] for test in tests.values()]).tolist(), strict=True))
    differences = []
    for a, b in pairs:
        figures = [lines[a].eer - lines[b].eer]
        if test := tests.get((a, b)):
            figures = [test["gap"], test["low"], test["high"], test["p"], corrected[a, b]]
        differences.append(Difference(lines[a].system, lines[b].system, *figures))
    return lines, differences
