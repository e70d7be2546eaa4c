"""The report of `audit`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from earsweep.auditing.findings import HEADERS, Findings, Line
from earsweep.data.samples import evenly_spaced
from earsweep.reporting import plots
from earsweep.reporting.page import Gallery, Page, Section, record_facts
from earsweep.reporting.sweep_page import curve_plot
from earsweep.reporting.tables import Table, heading
from earsweep.store.summaries import AuditFolder

SHOWN = 24  # findings of each kind
_TEXTS = {
    "duplicates": (
        "Duplicates",
        "Copies of one photograph. Within a subject they are genuine pairs that cannot fail.",
    ),
    "mislabelled": (
        "Probably mislabelled",
        "Each shows the image, then the likest of its own subject and of the other: up to three each.",
    ),
    "same_person": (
        "Probably one person",
        "Each shows up to three images of one subject, and then of the other.",
    ),
    "overlap": ("Overlap of training and test", "Images and people that are in both."),
}


def _caption(name: str, line: Line) -> str:
    cells = ((key, line[key]) for key in HEADERS[name] if line[key] not in (None, False))
    texts = (
        f"{heading(key)}: {cell:.3f}"
        if isinstance(cell, float)
        else heading(key)
        if cell is True
        else f"{heading(key)}: {cell}"
        for key, cell in cells
    )
    return "\n".join(texts)


def _galleries(name: str, findings: Findings, picture: Callable[[int], str]) -> list[Gallery]:
    """Show the probable findings evenly, from the clearest to the least clear, and then the next few."""
    lines = findings.lines[name]
    kinds = {"Probable": [line for line in lines if line["probable"]]}
    if name == "duplicates":
        probable = kinds.pop("Probable")
        kinds["Across subjects"] = [line for line in probable if line["subject_a"] != line["subject_b"]]
        kinds["Within a subject"] = [line for line in probable if line["subject_a"] == line["subject_b"]]
    shown = {
        f"{title} ({len(own):,})": [own[k] for k in evenly_spaced(len(own), SHOWN)]
        for title, own in kinds.items()
        if own
    }
    shown["Doubtful, and kept"] = [line for line in lines if not line["probable"]][: SHOWN // 2]
    return [
        Gallery(title, [(_caption(name, line), *map(picture, findings.images_of(line))) for line in own])
        for title, own in shown.items()
        if own
    ]


def write_audit_report(
    folder: AuditFolder, findings: Findings, curves: plots.Curves, picture: Callable[[int], str] | None
) -> Path:
    """Write the `report.html` of `audit`, and return its path. `picture` gives a row's data URL."""
    record = folder.record()
    counts = [{"finding": heading(name), "count": count} for name, count in record["counts"].items()]
    note = (
        "The EERs are those of the audit's own templates, over all pairs. Removing the images that they get "
        "wrong flatters them, so only the change without duplicates is a fair one."
    )
    parts: list[Any] = [Table("findings", counts), Table("eer", record["sets"]), note]
    sections = [Section("Summary", parts + ([curve_plot(curves)] if curves else []))]
    for name, (title, text) in _TEXTS.items():
        if findings.lines[name]:
            galleries = _galleries(name, findings, picture) if picture else []
            sections.append(
                Section(title, [f"{text} {name}.csv lists all {len(findings.lines[name]):,}.", *galleries])
            )
    lead = f"{record['images']:,} images of {record['subjects']:,} subjects. No file of the set was changed."
    notices = [
        "These findings are a model's, and no person has checked them. Look before you use cleaned.csv."
    ]
    notices += ["The network ran on random weights, so only the duplicates mean anything."] * record[
        "settings"
    ]["random_weights"]
    return Page("Audit", lead, notices + findings.notices, sections, record_facts(record)).write(folder.path)
