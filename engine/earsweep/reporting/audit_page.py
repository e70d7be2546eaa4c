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
from earsweep.store.folder import Record
from earsweep.store.summaries import AuditFolder

SHOWN = 24  # findings of each kind
_TEXTS = {
    "duplicates": (
        "Duplicates",
        "Copies of one photograph. Within a subject they are genuine pairs that cannot fail.",
    ),
    "mislabelled": (
        "Probably mislabelled",
        "Images that are more like another subject than like their own. A picture of one is followed by the "
        "likest of its own subject and of the other, up to three each.",
    ),
    "same_person": (
        "Probably one person",
        "Subjects that are far closer than their nearest impostors. The pictures are up to three of one, and "
        "then of the other.",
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


def _answer(record: Record, findings: Findings) -> str:
    """Say what was found, what the copies do to the EER, and what to do next."""
    counts = record["counts"]
    kinds = {
        "pair(s) of copies": sum(count for name, count in counts.items() if "duplicates" in name),
        "mislabelled image(s)": counts["mislabelled"],
        "pair(s) of subjects that are one person": counts["same_person"],
        "image(s) or people in both training and test": counts["overlap"],
    }
    size = f"Among {record['images']:,} images of {record['subjects']:,} subjects"
    if not (found := [f"{count:,} {kind}" for kind, count in kinds.items() if count]):
        return f"{size}, the audit has no probable finding. So cleaned.csv lists the whole set."
    answer = f"{size}, there are probably {', and '.join(found)}. "
    whole, without = (line["eer"] for line in record["sets"][:2])
    if kinds["pair(s) of copies"] and None not in (whole, without):
        answer += f"The EER is {whole:.2%} with the copies, and {without:.2%} without. "
    kept = findings.cleaned.sum()
    return f"{answer}Check these findings, and then use cleaned.csv, which keeps {kept:,} images."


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
            listed = f"{name}.csv lists all {len(findings.lines[name]):,}."
            sections.append(Section(title, [f"{text} {listed}", *galleries]))
    notices = [
        "These findings are a model's, and no person has checked them. No file of the set was changed."
    ]
    if record["settings"]["random_weights"]:
        notices.append(
            "The network ran on random weights, so it misses more wrong labels than a trained one."
        )
    lead = _answer(record, findings)
    return Page("Audit", lead, notices + findings.notices, sections, record_facts(record)).write(folder.path)
