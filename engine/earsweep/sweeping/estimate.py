"""`sweep --dry-run`: a plan's time and memory, from small pieces of the work that are timed here and now."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import torch

from earsweep.core.timing import Stopwatch, best_seconds
from earsweep.data.protocols import AllPairs, Protocol
from earsweep.data.trials import trial_list
from earsweep.jobs.results import Estimate
from earsweep.pipeline.templates import score_templates
from earsweep.reporting.plots import Plot, render
from earsweep.store.run import Row
from earsweep.sweeping.cost import measure_rates, total_memory
from earsweep.sweeping.spec import SweepSpec

log = logging.getLogger(__name__)

ROC_BYTES = 42_000
REPORT_PLOTS = 4  # a report takes about as long as this many plots of two panels
ROW_IMAGES = 1024


def _report_seconds() -> float:
    plot = Plot("timed", [lambda axes: axes.plot([0, 1])] * 2)
    with tempfile.TemporaryDirectory() as scratch:
        return REPORT_PLOTS * best_seconds(lambda: render(plot, Path(scratch)), torch.device("cpu"), 1)


def _row_seconds(images: int, device: torch.device) -> float:
    """What a row costs beside its sort: ranks, the ROC and the other figures. On a small set that is most."""
    subjects = np.arange(max(8, min(images, ROW_IMAGES))) // 4
    templates = np.random.default_rng(0).standard_normal((len(subjects), 8), np.float32)
    watches = [Stopwatch(device), Stopwatch(device)]  # the first may pay for warming up
    for watch in watches:
        score_templates(templates, AllPairs(subjects), device, watch)
    return min(watch.seconds()["tally"] for watch in watches)


def estimate(job: SweepSpec, protocol: Protocol, finished: dict[int, Row], start: float) -> Estimate:
    if job.settings.screen or job.settings.workers or job.settings.scheduler:
        log.info(
            "The estimate is for all rows on all pairs, in one process. Screening and workers take less time."
        )
    items = job.items(range(len(job.rows)) - finished.keys())
    plan = job.plan(items, protocol)
    loaded, preparing = job.inputs.sample(256)
    batch = min(plan.batch, len(loaded.samples))
    rates = measure_rates(job.rates(protocol), loaded.source, job.inputs.layers, batch, protocol, job.backend)
    pairs = protocol.count(True) + protocol.count(False)
    seconds = {"start": start, **preparing, **rates.seconds(plan, pairs), "report": _report_seconds()}
    rows = len(job.rows) - len(finished)
    seconds["tally"] += rows * _row_seconds(len(protocol.order), job.backend.device)
    return Estimate(
        images=len(job.inputs.samples),
        layers=len(job.inputs.layers),
        rows=rows,
        pairs=pairs,
        passes=plan.passes,
        split_rows=sum(step.columns is not None for step in plan.steps),
        batch=plan.batch,
        memory_budget=plan.budget,
        memory_peak=plan.peak,
        memory_pixels=job.inputs.pixel_bytes,
        memory_total=total_memory(plan.peak + job.inputs.pixel_bytes, job.backend.device),
        disk=rows * (4 * len(trial_list(protocol).pairs) + ROC_BYTES),
        seconds=seconds | {"total": sum(seconds.values())},
    )
