"""`report`: write an output folder's report again."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.reporting.audit_page import write_audit_report
from earsweep.reporting.bench_page import write_bench_report
from earsweep.reporting.comparison_page import write_comparison_report
from earsweep.reporting.evaluation_page import write_evaluation_report
from earsweep.reporting.fusion_page import write_fusion_report
from earsweep.reporting.study_page import write_study_report
from earsweep.reporting.training_page import write_table_report, write_training_report
from earsweep.settings.sweeping import ReportSettings
from earsweep.store.benchmark import BenchFolder
from earsweep.store.folder import OutputFolder
from earsweep.store.measurements import AuditFolder, ComparisonFolder, EvaluationFolder
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder, StudyFolder
from earsweep.store.training import TableFolder, TrainingFolder
from earsweep.sweeping.summary import rebuild_sweep_report

log = logging.getLogger(__name__)


def report(settings: ReportSettings, progress: Progress) -> Path:
    """Write the report of any command again from what its folder holds, with those of its inner folders."""
    pages: dict[type[OutputFolder], Callable[[Any], Path]] = {
        EvaluationFolder: partial(write_evaluation_report, pictures=not settings.no_pictures),
        AuditFolder: partial(write_audit_report, pictures=not settings.no_pictures),
        ComparisonFolder: write_comparison_report,
        FusionFolder: write_fusion_report,
        StudyFolder: write_study_report,
        TrainingFolder: write_training_report,
        TableFolder: write_table_report,
        BenchFolder: write_bench_report,
    }
    for kind, write in pages.items():
        if record := (folder := kind(settings.run)).find_record():
            if not record["complete"]:
                raise EarsweepError(f"{folder.path}: is unfinished. Run its command again.")
            if (settings.by or settings.fmr) and kind is not StudyFolder:
                log.warning("%s: is no sweep, so --by and --fmr change nothing.", folder.path)
            with folder.locked():
                for path in _inner_folders(folder):
                    groups: dict[str, Any] = {} if RunFolder(path).find_record() else {"by": (), "fmr": None}
                    report(replace(settings, run=path, **groups), progress)
                return write(folder)
    return rebuild_sweep_report(settings, progress)


def _inner_folders(folder: OutputFolder) -> list[Path]:
    """List a study's sweeps and fusions, a table's finished trainings, or a training's further seeds."""
    record = folder.record()
    if isinstance(folder, StudyFolder):
        fusions = [entry.get(key) for entry in record["fusions"] for key in ("alone", "joined")]
        inner = [*record["runs"].values(), *fusions, record["handcrafted"]]
        return [folder.path / path for path in inner if path]
    pattern = {TableFolder: "runs/*", TrainingFolder: "seed-*"}.get(type(folder))
    paths = sorted(folder.path.glob(pattern)) if pattern else []
    return [path for path in paths if (TrainingFolder(path).find_record() or {}).get("complete")]
