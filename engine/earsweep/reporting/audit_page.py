"""The report of `audit`."""

from pathlib import Path
from typing import Any

from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.pairs import stored_galleries
from earsweep.reporting.plots import roc_and_det
from earsweep.reporting.tables import Table, heading
from earsweep.store.folder import Record
from earsweep.store.measurements import AuditFolder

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


def _caption(cells: Record) -> str:
    lines = []
    for key, cell in cells.items():
        if cell is True:
            lines.append(heading(key))
        elif cell not in (None, False):
            text = f"{cell:.3f}" if isinstance(cell, float) else cell
            lines.append(f"{heading(key)}: {text}")
    return "\n".join(lines)


def _answer(record: Record) -> str:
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
    whole, without, _ = (line["eer"] for line in record["sets"])
    if kinds["pair(s) of copies"] and None not in (whole, without):
        answer += f"The EER is {whole:.2%} with the copies, and {without:.2%} without. "
    kept = record["sets"][-1]["images"]
    return f"{answer}Check these findings, and then use cleaned.csv, which keeps {kept:,} images."


def write_audit_report(folder: AuditFolder, pictures: bool = True) -> Path:
    """Write the `report.html` of `audit` from what the folder stores, and return its path."""
    record, data = folder.record(), folder.report_data()
    counts = [{"finding": heading(name), "count": count} for name, count in record["counts"].items()]
    note = (
        "The EERs are those of the audit's own templates, over all pairs. Removing the images that they get "
        "wrong flatters them, so only the change without duplicates is a fair one."
    )
    parts: list[Any] = [Table("findings", counts), Table("eer", record["sets"]), note]
    sections = [Section("Summary", parts + ([roc_and_det(data["roc"])] if data["roc"] else []))]
    for name, (title, text) in _TEXTS.items():
        if listed := data["listed"][name]:
            examples = data["examples"].get(name, {}) if pictures else {}
            entries = {
                kind: [(_caption(each["cells"]), each["files"]) for each in own]
                for kind, own in examples.items()
            }
            galleries = stored_galleries(folder.path, entries, record["settings"]["bit_depth"])
            sections.append(Section(title, [f"{text} {name}.csv lists all {listed:,}.", *galleries]))
    notices = [
        "These findings are a model's, and no person has checked them. No file of the set was changed."
    ]
    if record["settings"]["random_weights"]:
        notices.append(
            "The network ran on random weights, so it misses more wrong labels than a trained one."
        )
    page = Page("Audit", _answer(record), notices + data["notices"], sections, record_facts(record))
    return page.write(folder.path)
