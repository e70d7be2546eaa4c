"""The report of `compare`."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from earsweep.evaluation.comparison import System
from earsweep.reporting import plots
from earsweep.reporting.figures import Draw, Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.sweep_page import curve_plot
from earsweep.reporting.tables import Table
from earsweep.store.rows import Difference, SystemMetrics
from earsweep.store.summaries import ComparisonFolder

LEVEL = 0.05
_KEYS = ("system", "eer", "eer_low", "eer_high", "auc", "auc_low", "auc_high", "eer_nested", "rank1")
_MORE_KEYS = (
    "system",
    "fnmr_at_1e_2",
    "fnmr_at_1e_3",
    "fnmr_at_1e_4",
    "rank5",
    "learnables",
    "values",
    "source",
)


def verdict(difference: Difference) -> str:
    """Say in words what a test found, after the correction."""
    if difference.p_holm is None:
        return "too few people"
    better = difference.a if difference.difference < 0 else difference.b
    return f"{better} is better" if difference.p_holm < LEVEL else "cannot be told apart"


def _size_panels(lines: Sequence[SystemMetrics]) -> list[Draw]:
    panels: list[Draw] = []
    for name, unit, label in (
        ("learnables", 1e6, "Learnables (millions)"),
        ("values", 1, "Values per template"),
    ):
        sizes = [size / unit if (size := getattr(line, name)) else None for line in lines]
        panels += [partial(plots.eer_against_size, lines, sizes, label)] if any(sizes) else []
    return panels


def write_comparison_report(
    folder: ComparisonFolder,
    systems: Sequence[System],
    lines: Sequence[SystemMetrics],
    differences: Sequence[Difference],
) -> Path:
    """Write the `report.html` of `compare`, with its tables and plots, and return its path."""
    record = folder.record()
    rows = [*map(asdict, lines)]
    tests = [asdict(each) | {"verdict": verdict(each)} for each in differences]
    note = (
        "A difference is A's EER minus B's. Its 95% interval and p-value come from resampling people, in the "
        "same way for both. Holm's correction allows for the number of comparisons, and decides the verdict."
    )
    curves = [curve_plot({each.name: (each.fmr, each.fnmr) for each in systems})]
    # Every system is listed, so that each keeps its colour.
    cmc = {each.name: (np.arange(len(each.cmc)) + 1, 100 * each.cmc) for each in systems}
    if any(len(each.cmc) for each in systems):
        curves.append(Plot("cmc", [partial(plots.lines, cmc, "Rank", "Identified (%)", title="CMC")]))
    sections = [
        Section("Systems", [Table("systems", rows, _KEYS), Table("systems-more", rows, _MORE_KEYS)]),
        Section("Differences", [Table("differences", tests, labels=2), note]),
        Section("Curves", curves),
    ]
    if panels := _size_panels(lines):
        sections.append(Section("Accuracy against size", [Plot("size", panels)]))
    lead = f"{record['images']:,} images of {record['people']:,} people. All systems share the same pairs."
    notices = [notice for each in systems for notice in each.notices]
    return Page("Comparison of systems", lead, notices, sections, record_facts(record)).write(folder.path)
