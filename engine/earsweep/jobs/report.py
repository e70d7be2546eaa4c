"""`report`: write an output folder's report again."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.reporting.fusion_page import write_fusion_report
from earsweep.reporting.study_page import write_study_report
from earsweep.reporting.sweep_page import write_sweep_report
from earsweep.reporting.training_page import write_table_report, write_training_report
from earsweep.settings.sweeping import ReportSettings
from earsweep.store.folder import OutputFolder
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder, StudyFolder
from earsweep.store.training import TableFolder, TrainingFolder
from earsweep.sweeping.corrections import corrected_columns
from earsweep.sweeping.rescore import reopen
from earsweep.sweeping.spec import SweepSpec
from earsweep.sweeping.summary import record_groups, record_nested

log = logging.getLogger(__name__)

_PAGES: dict[type[OutputFolder], Callable[[Any], Path]] = {
    FusionFolder: write_fusion_report,
    StudyFolder: write_study_report,
    TrainingFolder: write_training_report,
    TableFolder: write_table_report,
}


def _is_finished(folder: OutputFolder) -> bool:
    if (record := folder.find_record()) and not record["complete"]:
        raise EarsweepError(f"{folder.path}: is unfinished. Run its command again.")
    return record is not None


def report(settings: ReportSettings, progress: Progress) -> Path:
    """Write the report of a sweep, fusion, study, training or table again, from what its folder holds."""
    for kind, write in _PAGES.items():
        if _is_finished(folder := kind(settings.run)):
            with folder.locked():
                for own in folder.record()["runs"].values() if kind is StudyFolder else ():
                    report(replace(settings, run=folder.path / own), progress)
                return write(folder)
    run = RunFolder(settings.run)
    record = run.record()
    if not (rows := run.finished_rows(record.get("rows", 0))):
        raise EarsweepError(f"{run.path}: has no finished row yet. Run its `sweep` command again.")
    given = record["settings"]
    pictures = not (settings.no_pictures or given.get("no_pictures"))
    by, fmr = settings.by or given.get("by", ()), settings.fmr or given.get("fmr")
    with run.locked(), ExitStack() as stack:

        def loaded_spec() -> SweepSpec | None:
            try:
                spec = reopen(run, {}, stack.enter_context(use_device(settings.device)))
                spec.use(spec.inputs.load(progress, record.get("mirrored")))
            except EarsweepError as error:
                log.warning(
                    "The groups rest on the trial list, since all pairs cannot be scored again: %s", error
                )
                return None
            return spec

        if corrected := corrected_columns(run):
            trials = run.trials()
            run.save_trials(replace(trials, columns={**trials.columns, **corrected}))
        if len(rows) == record["rows"]:
            record_nested(run, rows)
        return write_sweep_report(
            run, rows, record_groups(run, rows, by, fmr, loaded_spec, progress), fmr, pictures
        )
