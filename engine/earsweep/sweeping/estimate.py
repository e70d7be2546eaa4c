"""`sweep --dry-run`: a plan's seconds by stage, from small pieces of the work that are timed now."""

import numpy as np
import torch

from earsweep.allpairs.cost import measure_rates
from earsweep.allpairs.plan import Plan
from earsweep.allpairs.single_row import RowScorer
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import AllPairs
from earsweep.sweeping.spec import SweepSpec

ROW_IMAGES = 1024  # of the synthetic row that is timed


def _row_seconds(images: int, device: torch.device) -> float:
    """Time a row's ranks, ROC and other metrics, which outweigh its sort on a small set."""
    subjects = np.arange(max(8, min(images, ROW_IMAGES))) // 4
    templates = np.random.default_rng(0).standard_normal((len(subjects), 8), np.float32)
    watches = [Stopwatch(device), Stopwatch(device)]  # the first may pay for warming up
    for watch in watches:
        RowScorer.of_templates(templates, device).measure(AllPairs(subjects), watch)
    return min(watch.seconds()["tally"] for watch in watches)


def estimate_seconds(spec: SweepSpec, plan: Plan) -> dict[str, float]:
    """Estimate the plan's seconds by stage, by timing samples of the work."""
    loaded, loading = spec.inputs.time_sample(256)
    batch = min(plan.batch, len(loaded.samples))
    rates = measure_rates(spec.rates(plan), loaded.source, spec.inputs.layers, batch, plan)
    seconds = loading | rates.seconds(plan)
    seconds["tally"] += len(plan.rows) * _row_seconds(len(plan.protocol.order), plan.backend.device)
    return seconds
