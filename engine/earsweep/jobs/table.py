"""`table`: PaW-ViT's Table I. Every variant on every preprocessing, over several seeds and test sets."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch, seconds_to_start
from earsweep.jobs.results import Estimate
from earsweep.reporting.training_page import write_table_report
from earsweep.settings.training import TableSettings
from earsweep.store.training import TableFolder
from earsweep.training.runner import training_device
from earsweep.training.table import TableJob


def table(settings: TableSettings, progress: Progress) -> Path | Estimate | None:
    """Train each architecture on each preprocessing with each seed, and test it on each test set.

    Returns the report's path. Under `torchrun`, the other processes only help to train, and return None.
    """
    with training_device(settings.device) as (device, group):
        if group.rank:
            return None
        if settings.dry_run or settings.out is None:
            return _estimate(settings, device, progress)
        job, folder = TableJob(settings, settings.out, device, progress), TableFolder(settings.out)
        with folder.claim({}, settings.overwrite):
            folder.update(settings=settings.plain(), **job.run(group), complete=True)
            return write_table_report(folder)


def _estimate(settings: TableSettings, device: torch.device, progress: Progress) -> Estimate:
    """Estimate the unfinished trainings for `--dry-run`, as one process would run them."""
    watch = Stopwatch(device)
    with TemporaryDirectory() as empty:
        TableFolder(out := settings.out or Path(empty)).resumes({}, settings.overwrite)
        job = TableJob(settings, out, device, progress)
        start, cost = seconds_to_start(watch), job.cost()
    seconds = {"start": start, **cost.seconds}
    return Estimate(
        images=cost.images,
        layers=0,
        rows=0,
        pairs=0,
        passes=cost.epochs,
        split_rows=0,
        batch=cost.batch,
        memory_budget=0,
        memory_peak=0,
        memory_pixels=cost.pixels,
        memory_total=cost.memory + cost.pixels,
        disk=cost.disk,
        seconds=seconds | {"total": sum(seconds.values())},
        trainings=cost.trainings,
    )
