"""`report`: write an output folder's report again."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.reporting.fusion_page import write_fusion_report
from earsweep.reporting.study_page import write_study_report
from earsweep.reporting.training_page import write_table_report, write_training_report
from earsweep.settings.sweeping import ReportSettings
from earsweep.store.folder import OutputFolder
from earsweep.store.summaries import FusionFolder, StudyFolder
from earsweep.store.training import TableFolder, TrainingFolder
from earsweep.sweeping.summary import rebuild_sweep_report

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
    return rebuild_sweep_report(settings, progress)
