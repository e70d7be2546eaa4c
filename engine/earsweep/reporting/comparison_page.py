"""The report of `compare`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from earsweep.evaluation.intervals import WITH_INTERVALS
from earsweep.reporting import plots
from earsweep.reporting.figures import Draw, Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.tables import Table
from earsweep.store.measurements import ComparisonFolder
from earsweep.store.rows import Difference, SystemMetrics

LEVEL = 0.05
_KEYS = ("system", *WITH_INTERVALS, "eer_nested", "rank1")
_FNMR_KEYS = ("fnmr_at_1e_2", "fnmr_at_1e_3", "fnmr_at_1e_4")
_MORE_KEYS = ("system", *_FNMR_KEYS, "rank5", "learnables", "values", "source")
_SIZE_AXES = {"learnables": (1e6, "Learnables (millions)"), "values": (1, "Values per template")}


def _better(difference: Difference) -> str | None:
    """Name the system that the test shows to be better, after the correction."""
    if difference.p_holm is None or difference.p_holm >= LEVEL:
        return None
    return difference.a if difference.difference < 0 else difference.b


def _verdict(difference: Difference) -> str:
    """Say in words what a test found, after the correction."""
    if difference.p_holm is None:
        return "too few people"
    return f"{better} is better" if (better := _better(difference)) else "cannot be told apart"


def _answer(lines: Sequence[SystemMetrics], differences: Sequence[Difference]) -> str:
    """Say which system leads, and which others it is shown to beat."""
    # Two systems' difference is fair to both, where one EER is on all pairs and the other is nested.
    wins = Counter(each.a if each.difference <= 0 else each.b for each in differences)
    best = min(lines, key=lambda line: (-wins[line.system], line.eer))
    eer = f"{best.eer:.2%}" if best.eer_nested is None else f"{best.eer_nested:.2%} on new people"
    sentences = [f"{best.system} leads, with an EER of {eer}."]
    own = {
        each.b if each.a == best.system else each.a: each
        for each in differences
        if best.system in (each.a, each.b)
    }
    if beaten := [name for name, each in own.items() if _better(each) == best.system]:
        sentences.append(f"It is better than {', '.join(beaten)}, beyond what chance explains.")
    if undecided := [name for name in own if name not in beaten]:
        sentences.append(f"On these people it cannot be told from {', '.join(undecided)}.")
    return " ".join(sentences)


def _size_panels(lines: Sequence[SystemMetrics]) -> list[Draw]:
    panels: list[Draw] = []
    for name, (unit, label) in _SIZE_AXES.items():
        sizes = [size / unit if (size := getattr(line, name)) else None for line in lines]
        panels += [partial(plots.eer_against_size, lines, sizes, label)] if any(sizes) else []
    return panels


def write_comparison_report(folder: ComparisonFolder) -> Path:
    """Write the `report.html` of `compare` from what the folder stores, and return its path."""
    record, data = folder.record(), folder.report_data()
    rows = data["systems"]
    lines = [SystemMetrics(**row) for row in rows]
    differences = [Difference(**row) for row in data["differences"]]
    tests = [asdict(each) | {"verdict": _verdict(each)} for each in differences]
    note = (
        "A difference is A's EER minus B's. Its 95% interval and p-value come from resampling people, in the "
        "same way for both. Holm's correction allows for the number of comparisons, and decides the verdict."
    )
    if chosen := data["chosen"]:
        note += (
            f" Chosen on these pairs: {', '.join(chosen)}. Such a system counts with its nested EER, and the "
            "other is measured on the same folds of people. So the EER column gives another difference."
        )
    counts = f"{record['images']:,} images of {record['people']:,} people. All systems share the same pairs."
    curves = [plots.roc_and_det(data["roc"])]
    if any(data["cmc"].values()):  # every system is listed, so that each keeps its colour
        curves.append(Plot("cmc", [partial(plots.cmc_curves, data["cmc"])]))
    sections = [
        Section("Systems", [counts, Table("systems", rows, _KEYS)]),
        Section("Differences", [Table("differences", tests, labels=2), note]),
        Section("Curves", curves),
    ]
    if panels := _size_panels(lines):
        sections.append(Section("Accuracy against size", [Plot("size", panels)]))
    sections.append(Section("More metrics", [Table("systems-more", rows, _MORE_KEYS)], folded=True))
    lead, notices = _answer(lines, differences), data["notices"]
    return Page("Comparison of systems", lead, notices, sections, record_facts(record)).write(folder.path)
