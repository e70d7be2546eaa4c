"""`table`: PaW-ViT's Table I. Every variant on every preprocessing, over several seeds and test sets."""

from pathlib import Path

from earsweep.core.progress import Progress
from earsweep.reporting.training_page import write_table_report
from earsweep.settings.training import TableSettings
from earsweep.store.training import TableFolder
from earsweep.training.runner import training_device
from earsweep.training.table import TableJob


def table(settings: TableSettings, progress: Progress) -> Path | None:
    """Train each architecture on each preprocessing with each seed, and test it on each test set.

    Returns the report's path. Under `torchrun`, the other processes only help to train, and return None.
    """
    with training_device(settings.device) as (device, group):
        if group.rank:
            return None
        job, folder = TableJob(settings, device, progress), TableFolder(settings.out)
        with folder.claim({}, settings.overwrite):
            folder.update(settings=settings.plain(), **job.run(group), complete=True)
            return write_table_report(folder)
