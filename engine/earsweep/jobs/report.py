"""`report`: a folder's page, again."""

from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.jobs.settings.sweeping import ReportSettings
from earsweep.reporting.fusion_page import write_fusion_report
from earsweep.reporting.study_page import write_study_report
from earsweep.reporting.sweep_page import write_sweep_report
from earsweep.store.folder import OutputFolder
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder, StudyFolder


def _is_finished(folder: OutputFolder) -> bool:
    if (record := folder.find_record()) and not record["complete"]:
        raise EarsweepError(f"{folder.path}: is unfinished. Run its command again.")
    return record is not None


def report(settings: ReportSettings, progress: Progress) -> Path:
    if _is_finished(fusion := FusionFolder(settings.run)):
        with fusion.locked():
            return write_fusion_report(fusion)
    if _is_finished(study := StudyFolder(settings.run)):
        with study.locked():
            return write_study_report(study)
    run = RunFolder(settings.run)
    record = run.record()
    if not (rows := run.finished_rows(record.get("rows", 0))):
        raise EarsweepError(f"{run.path}: has no finished row yet. Run its `sweep` command again.")
    pictures = not (settings.no_pictures or record["settings"].get("no_pictures"))
    with run.locked():
        return write_sweep_report(run, rows, settings.by or record["settings"].get("by", ()), pictures)
