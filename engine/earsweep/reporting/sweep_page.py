"""The report of a sweep."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np

from earsweep.core.size import format_size
from earsweep.data.protocols import protocol_text
from earsweep.evaluation.curve import bin_scores
from earsweep.evaluation.intervals import WITH_INTERVALS
from earsweep.evaluation.rates import FMR_POWERS
from earsweep.reporting import figures, plots
from earsweep.reporting.figures import Plot
from earsweep.reporting.groups_section import group_sections
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.pairs import hardest_pairs
from earsweep.reporting.sweep_answer import sweep_answer
from earsweep.reporting.tables import Table
from earsweep.store.folder import Record
from earsweep.store.identity import RunIdentity
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import Group, Row
from earsweep.store.run import RowScores, RunFolder, TrialTable

MORE_METRICS = ("eer_rocch", *(f"fnmr_at_1e_{power}" for power in FMR_POWERS), "d_prime", "cllr", "min_cllr")


def counts(record: Record) -> str:
    return (
        f"{record['images']:,} images of {record['subjects']:,} subjects, with {record['genuine']:,} genuine "
        f"and {record['impostor']:,} impostor pairs."
    )


def row_notices(rows: Sequence[Row], records: Iterable[Record]) -> Iterator[str]:
    yield from TrainingOverlap.of(records).notices()
    if models := sorted({row.model for row in rows if row.random_weights}):
        yield f"{', '.join(models)} ran on random weights. These metrics say nothing about the trained model."
    if any(row.centre for row in rows):
        yield (
            "Templates are centred on the mean of these same images. That reads no labels, "
            "but it does read the test set."
        )


def _notices(record: Record, identity: RunIdentity, rows: Sequence[Row]) -> Iterator[str]:
    yield from row_notices(rows, [record])
    if len(rows) < record["rows"]:
        yield f"This run is unfinished: it has {len(rows)} of {record['rows']} rows. Run its command again."
    if estimates := sum(not row.exact for row in rows):
        yield (
            f"{estimates} row(s) are estimates from a sample of the pairs, and hollow in the plot. "
            "The tables give each row's pairs."
        )
    if identity.segmenter:
        yield f"The masks are model-labelled, by {identity.segmenter}."
    if uncertain := record.get("uncertain_side"):
        yield (
            f"The side of {len(uncertain):,} image(s) is uncertain, so --orient auto left them as they are. "
            "run.json lists them as uncertain_side."
        )
    if record["fallbacks"]:
        yield f"{record['fallbacks']:,} map(s) took a fallback; fallbacks.csv lists them."
    if record["skipped"]:
        yield f"{len(record['skipped']):,} file(s) were skipped. skipped.csv lists them."


def _method(record: Record, identity: RunIdentity) -> str:
    size = f", {format_size(identity.size)} px" if identity.size else ""
    alignment = f"{identity.align}" + (f" on the {identity.map} map" if identity.map else "")
    orientation = f"{identity.orient}" + (f" ({len(record['mirrored']):,} mirrored)" if identity.size else "")
    protocol = protocol_text(identity.protocol, identity.same, identity.different)
    return f"Protocol {protocol}{size}, alignment {alignment}, orientation {orientation}."


def _verdict(test: Mapping[str, Any] | None) -> list[str]:
    """Say in words whether the best row beats the runner-up, if there is a paired test."""
    if test is None:
        return []
    verdict = "beats" if test["p"] < 0.05 and test["gap"] > 0 else "cannot be told from"
    gap, low, high = (100 * test[key] for key in ("gap", "low", "high"))
    return [
        f"The best row {verdict} the runner-up, {test['runner_up']}. With both chosen anew for each fold, "
        f"the gap in EER is {gap:.2f} points ({low:.2f} to {high:.2f}), p = {test['p']:.3f}."
    ]


def _nested_section(record: Record) -> list[Section]:
    if record.get("eer_nested") is None or record["rows"] == 1:
        return []
    note = (
        f"The nested EER is {record['eer_nested']:.2%}: each fold of people is measured with the row that "
        "the other folds chose, on the trial list. It is the figure to publish."
    )
    folds = [{"fold": number, **line} for number, line in enumerate(record["folds"], 1)]
    parts: list[str | Table] = [note, Table("folds", folds), *_verdict(record["paired_test"])]
    return [Section("The best row on new people", parts)]


def _depth_section(rows: Sequence[Row]) -> Section:
    valid = [row for row in rows if not row.flat]
    learnables, eer = (np.array([getattr(row, name) for row in valid]) for name in ("learnables", "eer"))
    sizes = partial(plots.learnables_against_depth, {rows[0].model: rows})
    front = partial(plots.eer_against_learnables, learnables, eer)
    by_depth = Plot("eer-against-depth", [partial(plots.eer_against_depth, rows)])
    parts: list[Any] = [by_depth, "Point at a dot to see its layer.", Plot("learnables", [sizes, front])]
    if not all(row.exact for row in valid):
        parts.append("The Pareto front of EER against learnables includes the estimates.")
    if len(valid) < len(rows):
        parts.append("Flat rows are left out of the plots: their scores differ by no more than rounding.")
    return Section("Depth and size", parts)


def _curves_section(best: Sequence[Row], stored: Sequence[RowScores], trials: TrialTable) -> Section:
    named = {f"{row.layer}, {row.norm}": scores for row, scores in zip(best[:3], stored, strict=False)}
    curves = {name: (scores.fmr, scores.fnmr) for name, scores in named.items()}
    label = f"Score of {next(iter(named))}"
    panels = [partial(plots.histograms, bin_scores(stored[0].trial_scores, trials.genuine), label)]
    if cmc := {name: s.cmc for name, s in named.items() if len(s.cmc)}:
        panels.append(partial(plots.cmc_curves, cmc))
    return Section("Curves", [plots.roc_and_det(curves), Plot("scores", panels)])


def write_sweep_report(
    run: RunFolder, finished: Mapping[int, Row], groups: Sequence[Group], fmr: float | None, pictures: bool
) -> Path:
    """Write a sweep's `report.html`, with its tables and plots, and return its path."""
    record, trials = run.record(), run.trials()
    rows, top_rows = [finished[number] for number in sorted(finished)], record["leaders"]
    best, stored = zip(*run.top_rows(finished), strict=True)
    sampled = len(trials.pairs) < record["genuine"] + record["impostor"]
    basis = f"the trial list, a sample of {len(trials.pairs):,} pairs" if sampled else "all pairs"
    identity = run.identity()
    top: list[Any] = [
        f"{counts(record)} {_method(record, identity)}",
        Table("best", top_rows, ("layer", "norm", *WITH_INTERVALS, "rank1", "rank5", "learnables")),
        f"The intervals are 95%, from resampling people, and rest on {basis}."
        + " The best row is chosen on the pairs that measure it, which flatters its EER." * (len(rows) > 1),
    ]
    sections = [Section("Best rows", top), *(_nested_section(record) if len(rows) == record["rows"] else [])]
    sections += [_depth_section(rows)] if len({row.depth for row in rows}) > 1 else []
    sections.append(_curves_section(best, stored, trials))
    sections += group_sections(groups, fmr, "The best row")
    data = run.setting_path("data")
    if pictures and (galleries := hardest_pairs(stored[0].trial_scores, trials, data, identity.bit_depth)):
        note = f"Of the best row, among {basis}. --no-pictures leaves them out."
        sections.append(Section("Hardest pairs", [note, *galleries]))
    more = Table("best-more", top_rows, ("layer", "norm", *MORE_METRICS))
    note = f"Cllr is after a linear calibration, and rests on {basis}."
    sections.append(Section("More metrics of the best rows", [more, note], folded=True))
    keys = ("layer", "norm", "eer", "auc", "rank1", "depth", "kind", "learnables", "values", "flat", "exact")
    table = Table("rows", [*map(asdict, rows)], (*keys, "genuine", "impostor"))
    sections.append(Section(f"All {len(rows)} rows", [table], folded=True))

    answer = sweep_answer(record, rows, top_rows[0], len(set(trials.columns["person"])))
    notices = list(_notices(record, identity, rows))
    title = f"Layer sweep of {identity.model}"
    return Page(title, answer, notices, sections, record_facts(record)).write(run.path)


def report_seconds() -> float:
    """Estimate a report's time for `--dry-run`, as that of four plots of two panels."""
    plot = Plot("timed", [lambda axes: axes.plot([0, 1])] * 2)
    with tempfile.TemporaryDirectory() as scratch:
        return 4 * timeit(lambda: figures.render(plot, Path(scratch)), number=1)
