"""Compare systems on the same pairs, by one paired resampling of people."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import combinations, zip_longest
from typing import Any

import numpy as np

from earsweep.evaluation.intervals import MIN_PEOPLE, RESAMPLES, Bootstrap, paired_test, with_intervals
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


def holm(p: Sequence[float]) -> np.ndarray:
    """Correct p-values for their number, by Holm's step-down method."""
    order = np.argsort(p, kind="stable")
    corrected = np.maximum.accumulate(np.take(p, order) * np.arange(len(p), 0, -1)).clip(max=1)
    return corrected[order.argsort()]


def compare_systems(
    systems: Sequence[System], people: np.ndarray, genuine: np.ndarray
) -> tuple[list[SystemMetrics], list[Difference]]:
    """Give each system its intervals, and test each two. `people` is [T, 2], for the trials."""
    pairs = list(combinations(range(len(systems)), 2))
    resampler = Bootstrap(
        people, genuine, min(max(RESAMPLES, RESAMPLES_PER_TEST * len(pairs)), MAX_RESAMPLES)
    )
    deltas = [resampler(each.scores) for each in systems] if resampler.people >= MIN_PEOPLE else []
    lines = []
    for system, own in zip_longest(systems, deltas):
        ends = with_intervals(system.metrics["eer"], system.metrics["auc"], own)
        known = {**system.metrics, **ends, "system": system.name}
        cells: dict[str, Any] = {entry.name: known.get(entry.name) for entry in fields(SystemMetrics)}
        lines.append(SystemMetrics(**cells))
    gaps = [(lines[a].system, lines[b].system, lines[a].eer - lines[b].eer) for a, b in pairs]
    if not deltas:
        return lines, [Difference(*gap) for gap in gaps]
    tests = [
        paired_test(gap[2], deltas[a].eer - deltas[b].eer) for gap, (a, b) in zip(gaps, pairs, strict=True)
    ]
    corrected = holm([test["p"] for test in tests]).tolist()
    found = zip(gaps, tests, corrected, strict=True)
    return lines, [Difference(*gap, test["low"], test["high"], test["p"], p) for gap, test, p in found]
