"""`fuse`: the best linear fusion of rows, and how well that choice does on unseen people."""

from collections.abc import Sequence
from functools import partial

from earsweep.core.device import provenance, use_device
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.evaluation.candidates import CandidatePool
from earsweep.evaluation.fusion_search import FusionSearch
from earsweep.jobs.results import FusionResult
from earsweep.pipeline.corrections import corrected_columns
from earsweep.reporting.fusion_page import write_fusion_report
from earsweep.settings.evaluation import FuseSettings
from earsweep.store.rows import Fusion
from earsweep.store.summaries import FusionFolder
from earsweep.sweeping.rescore import rescore_candidates


def fuse(settings: FuseSettings, progress: Progress, run_limits: Sequence[int] = ()) -> FusionResult:
    """Search combinations of the runs' rows for the best fusion, and cross-validate that choice by person.

    `run_limits` holds the most learnables that a row may have, for each of the first runs.
    """
    pool = CandidatePool(settings.runs, settings.with_, settings.norms, settings.max_learnables, run_limits)
    for run in pool.runs:
        corrected_columns(run, fixed=["person"])
    folder = FusionFolder(settings.out)
    space = pool.space(settings.join_last)
    options = {name: getattr(settings, name) for name in ("join_last", "max_learnables", "quick")}
    with use_device(settings.device) as device, folder.claim(pool.identity() | options, settings.overwrite):
        if not folder.record()["complete"]:
            watch = Stopwatch(device)
            rescore = partial(rescore_candidates, pool, settings=settings, device=device, progress=progress)
            with watch.stage("search"):
                search = FusionSearch(pool, space, device, progress)
            with watch.stage("exact"):
                record = search.save(folder, None if settings.quick else rescore)
            folder.update(**record, **provenance(device), settings=settings.plain(), timings=watch.seconds())
            write_fusion_report(folder)
            folder.update(complete=True)
        record = folder.record()
    keys = ("combinations", "eer_in_sample", "eer_nested", "eer_nested_single", "exact", "timings")
    top = [Fusion(**row) for row in record["top"]]
    return FusionResult(folder.path, top, **{key: record[key] for key in keys})
