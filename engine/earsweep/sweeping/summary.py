"""What a run's record says beyond its rows: the nested EER, and the best rows' intervals and groups."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from earsweep.allpairs.groups import measure_groups
from earsweep.allpairs.single_row import RowScorer
from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.pairs import Protocol
from earsweep.evaluation.choices import run_leaders
from earsweep.evaluation.fold_bootstrap import FoldBootstrap, nested_test
from earsweep.evaluation.fusion import person_folds
from earsweep.evaluation.groups import DEFAULT_FMR, within_groups, without_rough_rates
from earsweep.evaluation.intervals import interval
from earsweep.evaluation.nested import fold_masks, mean_eer, measure_leaders, scores_differ
from earsweep.evaluation.top_rows import top_row_metrics
from earsweep.pipeline.corrections import corrected_columns
from earsweep.reporting.sweep_page import write_sweep_report
from earsweep.settings.sweeping import ReportSettings
from earsweep.store.folder import Record
from earsweep.store.rows import Group, Row, best_rows
from earsweep.store.run import RunFolder
from earsweep.store.screening import lacks_fold_finalists
from earsweep.sweeping.rescore import reopen
from earsweep.sweeping.spec import LoadedSpec

log = logging.getLogger(__name__)


def _record_nested(run: RunFolder, rows: Mapping[int, Row]) -> None:
    """Measure each fold of people with the row that the other folds choose. Stores the mean EER.

    It also stores the `paired_test` of that row against the runner-up of the same folds.
    """
    trials = run.trials()
    sample_folds = person_folds(trials.columns["person"])
    if lacks_fold_finalists(run, sample_folds):
        run.update(eer_nested=None, eer_nested_interval=None, folds=None, paired_test=None)
        return
    folds, leaders = sample_folds[trials.pairs], run_leaders(run, trials)
    choices = measure_leaders(leaders, folds, trials.genuine)
    chosen = [rows[choice.combination[0]] for choice in choices]
    lines = [
        {"layer": row.layer, "norm": row.norm, "eer": choice.eer}
        for row, choice in zip(chosen, choices, strict=True)
    ]
    ends = test = None
    if leaders and len(rows) > 1:
        resampler = FoldBootstrap(fold_masks(folds, trials.genuine), trials.people, trials.genuine)
        if resampler.has_enough_people:
            best = resampler(own[0].scores for own in leaders.values())
            ends = interval(*best)
            if all(len(own) > 1 for own in leaders.values()):
                test = nested_test(resampler(own[1].scores for own in leaders.values()), best)
    run.update(eer_nested=mean_eer(choices), eer_nested_interval=ends, folds=lines, paired_test=test)


def _record_groups(
    run: RunFolder,
    rows: Mapping[int, Row],
    columns: Sequence[str],
    fmr: float | None,
    loaded_spec: Callable[[], LoadedSpec | None],
    progress: Progress,
) -> list[Group]:
    """Measure the best row's groups, unless the record holds them. `loaded_spec` can score it again."""
    (best,) = best_rows(rows.values(), 1)
    number = next(number for number, row in rows.items() if row is best)
    record = run.record()
    asked = {"row": best.label, "fmr": fmr or DEFAULT_FMR, "columns": list(columns)}
    stored = record.get("groups") or {}
    if stored.get("asked") == asked and all(line["exact"] for line in stored["lines"]):
        return without_rough_rates([Group(**line) for line in stored["lines"]], fmr or DEFAULT_FMR)
    if not columns or not (found := run.load_row(number)) or not len(found[1].trial_scores):
        return []

    def rescore() -> tuple[RowScorer, Protocol] | None:
        spec = loaded_spec() if best.exact else None
        return (spec.scorer(number), spec.protocol) if spec else None

    pairs = record["genuine"], record["impostor"]
    groups = measure_groups(columns, fmr, found[1].trial_scores, run.trials(), pairs, rescore, progress)
    run.update(groups={"asked": asked, "lines": [*map(asdict, groups)]})
    return groups


def _record_leaders(run: RunFolder, rows: Mapping[int, Row], test: Record | None) -> None:
    """Store the best rows with their intervals, and name the best and the runner-up in the paired `test`."""
    best, stored = zip(*run.top_rows(rows), strict=True)
    scores = [own.trial_scores for own in stored]
    metrics = top_row_metrics(best, scores, run.trials())
    rival = next((row for row, own in zip(best, scores, strict=True) if scores_differ(own, scores[0])), None)
    named = test | {"best": best[0].label, "runner_up": rival.label} if test and rival else None
    run.update(leaders=[asdict(row) | own for row, own in zip(best, metrics, strict=True)], paired_test=named)


def summarise(
    run: RunFolder,
    rows: Mapping[int, Row],
    by: Sequence[str],
    fmr: float | None,
    loaded_spec: Callable[[], LoadedSpec | None],
    progress: Progress,
) -> list[Group]:
    """Store all that a report shows beside the rows, and return the groups of `_record_groups`."""
    if is_finished := len(rows) == run.record()["rows"]:
        _record_nested(run, rows)
    _record_leaders(run, rows, run.record()["paired_test"] if is_finished else None)
    if groups := _record_groups(run, rows, by, fmr, loaded_spec, progress):
        run.save_groups(within_groups(groups))
    return groups


def rebuild_sweep_report(settings: ReportSettings, progress: Progress) -> Path:
    """Summarise a stored run again under its present labels, and write its report."""
    run = RunFolder(settings.run)
    record = run.record()
    if not (rows := run.finished_rows(record.get("rows", 0))):
        raise EarsweepError(f"{run.path}: has no finished row yet. Run its `sweep` command again.")
    given = record["settings"]
    pictures = not (settings.no_pictures or given["no_pictures"])
    by, fmr = settings.by or given["by"], settings.fmr or given["fmr"]
    with run.locked(), ExitStack() as stack:

        def loaded_spec() -> LoadedSpec | None:
            try:
                spec = reopen(run, {}, stack.enter_context(use_device(settings.device)))
                return spec.load(progress, record.get("mirrored"))
            except EarsweepError as error:
                log.warning(
                    "The groups rest on the trial list, since all pairs cannot be scored again: %s", error
                )
                return None

        if corrected := corrected_columns(run):
            trials = run.trials()
            run.save_trials(replace(trials, columns={**trials.columns, **corrected}))
        groups = summarise(run, rows, by, fmr, loaded_spec, progress)
        return write_sweep_report(run, rows, groups, fmr, pictures)
