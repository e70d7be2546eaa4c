"""`fuse`: the best linear fusion of rows, and how well that choice does on unseen people."""

import logging
from collections.abc import Sequence

import numpy as np

from earsweep.core.device import provenance, use_device
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.evaluation.all_pairs import AllPairScores
from earsweep.evaluation.candidates import CandidatePool
from earsweep.evaluation.fusion import TOP_ROWS, ScoreTable, person_folds
from earsweep.evaluation.fusion_summary import summarise_fusion
from earsweep.evaluation.nested import Folds, choose_single
from earsweep.jobs.results import Fusion, FusionResult
from earsweep.pipeline.corrections import corrected_columns
from earsweep.reporting.fusion_page import write_fusion_report
from earsweep.settings.evaluation import FuseSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.summaries import FusionFolder
from earsweep.sweeping.rescore import rescore_candidates

log = logging.getLogger(__name__)


def fuse(settings: FuseSettings, progress: Progress, run_limits: Sequence[int] = ()) -> FusionResult:
    """Search combinations of the runs' rows for the best fusion, and cross-validate that choice by person.

    `run_limits` holds the most learnables that a row may have, for each of the first runs.
    """
    pool = CandidatePool(settings, run_limits)
    for run in pool.runs:
        corrected_columns(run, fixed=["person"])
    folder = FusionFolder(settings.out)
    space = pool.space()
    identity = {
        "scores_fingerprint": fingerprint(candidate.scores for candidate in pool.candidates),
        "people_fingerprint": fingerprint([pool.trials.people]),
        "rows_per_run": [len(rows) for rows in pool.groups],
        "joining": len(settings.with_),
        **{name: getattr(settings, name) for name in ("join_last", "max_learnables", "quick")},
    }
    with use_device(settings.device) as device, folder.claim(identity, settings.overwrite):
        if not folder.record()["complete"]:
            watch = Stopwatch(device)
            trials = pool.trials
            with watch.stage("search"):
                columns = ScoreTable.of([each.scores for each in pool.candidates], trials.genuine, device)
                sample_folds = person_folds(trials.columns["person"])
                folds = Folds(columns, sample_folds[trials.pairs], trials.genuine)
                with progress.task("Fusing", len(space.combinations) * (1 + len(folds.usable))) as advance:
                    ranking = space.search(columns, advance)
                    winners = folds.choose(space, advance)
                singles = choose_single(
                    pool.singles(), sample_folds[trials.pairs], trials.genuine, pool.allowed
                )
            if not winners:
                log.warning("There are too few people for folds, so only the in-sample EER is given.")
            with watch.stage("exact"):
                wanted = [*ranking.combinations[ranking.order[:TOP_ROWS]], *(w.combination for w in winners)]
                all_pairs = None
                if not settings.quick and len(trials.pairs) < pool.pairs:
                    needed = np.unique(
                        np.concatenate([*wanted, *(one.combination for one in singles)])
                    ).tolist()
                    rescored = rescore_candidates(pool, needed, settings, device, progress)
                    all_pairs = AllPairScores(*rescored, columns, sample_folds) if rescored else None
                record = summarise_fusion(pool, columns, folds, ranking, winners, singles, all_pairs, folder)
            folder.update(**record, **provenance(device), settings=settings.plain(), timings=watch.seconds())
            write_fusion_report(folder)
            folder.update(complete=True)
        record = folder.record()
    keys = ("combinations", "eer_in_sample", "eer_nested", "eer_nested_single", "exact", "timings")
    stored = {key: record[key] for key in keys}
    top = [Fusion(**row) for row in record["top"]]
    return FusionResult(folder.path, top, **stored)
