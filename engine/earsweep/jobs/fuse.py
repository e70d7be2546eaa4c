"""`fuse`: the best linear fusion of rows, and how well that choice does on unseen people."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, astuple, fields
from typing import Any

import numpy as np
import torch

from earsweep.core.device import hardware, use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.core.version import versions
from earsweep.evaluation.all_pairs import AllPairScores
from earsweep.evaluation.candidates import CandidatePool
from earsweep.evaluation.fusion import TOP_ROWS, Ranking, ScoreTable, person_folds
from earsweep.evaluation.intervals import bootstrap, interval
from earsweep.evaluation.metrics import all_metrics, cllr
from earsweep.evaluation.nested import Choice, Folds
from earsweep.jobs.results import Fusion, FusionResult
from earsweep.reporting.fusion_page import write_fusion_report
from earsweep.settings.evaluation import FuseSettings
from earsweep.store.atomic import write_csv, write_json
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import Record
from earsweep.store.summaries import FusionFolder
from earsweep.sweeping.rescore import all_scores, reopen, require_space

log = logging.getLogger(__name__)

REFITTED = 20  # the best combinations get an `eer` with weights from other people


def fuse(settings: FuseSettings, progress: Progress) -> FusionResult:
    pool, folder = CandidatePool(settings), FusionFolder(settings.out)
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
            watch, trials = Stopwatch(device), pool.trials
            with watch.stage("search"):
                columns = ScoreTable.of([each.scores for each in pool.candidates], trials.genuine, device)
                sample_folds = person_folds(trials.columns["person"])
                folds = Folds(columns, sample_folds[trials.pairs], trials.genuine)
                with progress.task("Fusing", len(space.combinations) * (1 + len(folds.usable))) as advance:
                    ranking, winners = space.search(columns, advance), folds.choose(space, advance)
            if not winners:
                log.warning("There are too few people for folds, so only the in-sample figure is given.")
            with watch.stage("exact"):
                wanted = [*ranking.combinations[ranking.order[:TOP_ROWS]], *(w.combination for w in winners)]
                whole = _whole_scores(
                    pool, np.unique(wanted), columns, sample_folds, settings, device, progress
                )
                record = _conclude(pool, columns, folds, ranking, winners, whole, folder)
            made = {"settings": settings.plain(), "versions": versions(), "hardware": hardware(device)}
            folder.update(**record, **made, timings=watch.seconds())
            write_fusion_report(folder)
            folder.update(complete=True)
        record = folder.record()
    return FusionResult(
        folder.path,
        [Fusion(**row) for row in record["top"]],
        **{
            name: record[name] for name in ("combinations", "eer_in_sample", "eer_nested", "exact", "timings")
        },
    )


def _has_all_pairs(pool: CandidatePool) -> bool:
    return len(pool.trials.pairs) == pool.records[0]["genuine"] + pool.records[0]["impostor"]


def _whole_scores(
    pool: CandidatePool,
    rows: np.ndarray,
    columns: ScoreTable,
    folds: np.ndarray,
    settings: FuseSettings,
    device: torch.device,
    progress: Progress,
) -> AllPairScores | None:
    """None if the trial list is all there is, or all that can be had."""
    if settings.quick or _has_all_pairs(pool):
        return None
    chosen = {int(index): pool.candidates[index] for index in rows}
    runs = list(dict.fromkeys(candidate.run for candidate in chosen.values()))
    try:
        pairs = pool.records[0]["genuine"] + pool.records[0]["impostor"]
        require_space(settings.out, pairs * len(rows))
        jobs = [reopen(run, {"memory": settings.memory}, device) for run in runs]
        if any(c.row.model == "sift" and not c.row.exact for c in chosen.values()):
            raise EarsweepError("SIFT scores only the trial list of so large a set.")
    except EarsweepError as error:
        log.warning("The figures rest on the trial list, since all pairs cannot be scored again: %s", error)
        return None
    scores: dict[int, np.ndarray] = {}
    for run in runs:
        numbers = {index: candidate.number for index, candidate in chosen.items() if candidate.run is run}
        protocol, arrays = all_scores(run, jobs.pop(0), list(numbers.values()), settings.out, progress)
        scores |= {index: arrays[number] for index, number in numbers.items()}
    return AllPairScores(protocol, scores, columns, folds)


def _mean_eer(choices: Sequence[Choice]) -> float | None:
    return float(np.mean([choice.eer for choice in choices])) if choices else None


def _conclude(
    pool: CandidatePool,
    columns: ScoreTable,
    folds: Folds,
    ranking: Ranking,
    winners: list[Choice],
    whole: AllPairScores | None,
    folder: FusionFolder,
) -> Record:
    """Measure the leaders and the folds' winners as exactly as can be, and write the tables."""
    combinations, weights, genuine = ranking.combinations, ranking.weights, pool.trials.genuine
    leaders, on_trials = ranking.order[:TOP_ROWS].tolist(), ranking.eer.copy()
    exact = np.full(len(combinations), _has_all_pairs(pool))
    measured = (
        {index: whole.metrics(combinations[index], weights[index]) for index in leaders} if whole else {}
    )
    for index, (curve, _) in measured.items():
        ranking.eer[index], exact[index] = curve.eer, True
    order, best = ranking.order, min(leaders, key=lambda index: ranking.eer[index])

    refitted = sorted({*order[:REFITTED].tolist(), *leaders})
    held_out = dict(zip(refitted, folds.refit(combinations[refitted]), strict=True))
    if whole:
        winners = list(map(whole.measured, winners))
        held_out |= {index: list(map(whole.measured, held_out[index])) for index in leaders}

    learnables = pool.learnables(combinations)
    rows = [
        Fusion(
            pool.label(combinations[index]),
            int(learnables[index]),
            float(ranking.eer[index]),
            _mean_eer(held_out.get(index, ())),
            bool(exact[index]),
            "logistic" if ranking.fitted[index] else "fisher",
        )
        for index in order.tolist()
    ]
    write_csv(folder.path / "fusion.csv", [entry.name for entry in fields(Fusion)], map(astuple, rows))

    fused = columns.fused(combinations[best], weights[best])
    curve, metrics = measured.get(best) or all_metrics(fused[genuine], [fused[~genuine]])
    folder.save_search(
        {"combinations": combinations, "eer": on_trials, "learnables": learnables}
        | {"scores": fused, "genuine": genuine, "fmr": curve.fmr, "fnmr": curve.fnmr}
    )
    *factors, offset = columns.raw(combinations[best], weights[best]).tolist()
    parts = [pool.candidates[index] for index in combinations[best]]
    write_json(
        folder.path / "weights.json",
        {
            "format": "earsweep fusion weights",
            "format_version": 1,
            "offset": offset,
            "rows": [
                {
                    "run": folder.relative(part.run.path),
                    "number": part.number,
                    "row": part.row.label,
                    "weight": factor,
                }
                for part, factor in zip(parts, factors, strict=True)
            ],
        },
    )
    first = pool.records[0]
    return {
        **_nested(pool, columns, folds, winners),
        "eer_in_sample": curve.eer,
        "exact": bool(exact[best]),
        "best": {"layers": pool.label(combinations[best]), "rows": combinations[best].tolist()}
        | {"learnables": int(learnables[best]), "weights": factors, "offset": offset}
        | {"cllr": cllr(fused[genuine], fused[~genuine]), **metrics},
        "top": [asdict(row) for row in rows[:REFITTED]],
        "combinations": len(combinations),
        "candidates": [asdict(candidate.row) for candidate in pool.candidates],
        "trials": len(genuine),
        **{name: first[name] for name in ("images", "subjects", "genuine", "impostor")},
    }


def _nested(pool: CandidatePool, columns: ScoreTable, folds: Folds, winners: list[Choice]) -> Record:
    record: dict[str, Any] = {
        "eer_nested": _mean_eer(winners),
        "eer_nested_interval": None,
        "cllr_nested": None,
        "folds": [{"layers": pool.label(choice.combination), "eer": choice.eer} for choice in winners],
    }
    if winners:
        people, genuine = pool.trials.people, pool.trials.genuine
        parts = [(folds.within == w.fold, columns.fused(w.combination, w.weights)) for w in winners]
        record["cllr_nested"] = float(
            np.mean([cllr(s[mask & genuine], s[mask & ~genuine]) for mask, s in parts])
        )
        resamplers = [bootstrap(people[mask], genuine[mask]) for mask, _ in parts]
        if all(resamplers):
            deltas = [each(s[mask]).eer for each, (mask, s) in zip(resamplers, parts, strict=True) if each]
            record["eer_nested_interval"] = interval(record["eer_nested"], np.mean(deltas, axis=0))
    return record
