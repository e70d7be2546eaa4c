"""A fusion's seconds for `--dry-run`, from a small search on random scores that is timed now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import NamedTuple, Self

import numpy as np
import torch

from earsweep.core.timing import best_seconds
from earsweep.data.trials import MAX_PER_CLASS
from earsweep.evaluation.fusion import FITTED, FOLDS, TOP_ROWS, ScoreTable
from earsweep.evaluation.metrics import all_metrics

TIMED_ROWS, TIMED_TRIALS = 12, 2**16
SEARCHES = 1 + FOLDS / 2  # one on all trials, and one per fold on about half of them


class SweepEstimate(NamedTuple):
    """What a fusion's cost depends on, of a sweep's own estimate."""

    layers: int
    rows: int
    pairs: int
    seconds: Mapping[str, float]


@dataclass(frozen=True)
class FusionCost:
    """Seconds per score: to rank a combination, to fit one, and to measure one."""

    rank: float
    fit: float
    measure: float

    @classmethod
    def timed(cls, device: torch.device) -> Self:
        genuine = np.arange(TIMED_TRIALS) < TIMED_TRIALS // 2
        scores = np.random.default_rng(0).standard_normal((TIMED_ROWS, TIMED_TRIALS), np.float32) + genuine
        table, chosen = (
            ScoreTable.of([*scores], genuine, device),
            np.array([*combinations(range(TIMED_ROWS), 2)]),
        )
        rank = best_seconds(lambda: table.eer(chosen, table.fisher(chosen)), device) / len(chosen)
        fit = best_seconds(lambda: table.logistic(chosen), device) / len(chosen)
        measure = best_seconds(lambda: all_metrics(scores[0, genuine], [scores[0, ~genuine]]), device)
        return cls(rank / TIMED_TRIALS, fit / TIMED_TRIALS, measure / TIMED_TRIALS)

    def seconds(
        self,
        sweeps: Mapping[str, SweepEstimate],
        searched: Sequence[str],
        joining: Sequence[str],
        quick: bool,
    ) -> float:
        """Estimate a search among all layers of some sweeps, and the scoring of its best on all pairs."""
        count = prod(sweeps[name].layers for name in searched)
        own = [sweeps[name] for name in (*searched, *joining)]
        pairs = max(each.pairs for each in own)
        seconds = (
            SEARCHES * min(pairs, 2 * MAX_PER_CLASS) * (count * self.rank + min(count, FITTED) * self.fit)
        )
        if quick or pairs <= MAX_PER_CLASS:
            return seconds
        for each in own:
            shares = {"decode": 1, "capture": 1, "product": min(1, TOP_ROWS / max(1, each.rows))}
            seconds += sum(share * each.seconds.get(stage, 0) for stage, share in shares.items())
        return seconds + min(count, TOP_ROWS) * pairs * self.measure
