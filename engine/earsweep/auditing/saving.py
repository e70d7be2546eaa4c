"""Write an audit's files: its findings, the cleaned manifest, and what its report is drawn from."""

from collections.abc import Mapping

from earsweep.auditing.findings import HEADERS, Findings, Line
from earsweep.core.paths import without_root
from earsweep.data.boxes import with_box
from earsweep.data.samples import evenly_spaced
from earsweep.evaluation.curve import Roc
from earsweep.store.atomic import write_csv
from earsweep.store.folder import Record
from earsweep.store.measurements import AuditFolder

SHOWN = 24  # findings of each kind that the report pictures


def _shown_lines(name: str, lines: list[Line]) -> dict[str, list[Line]]:
    """Choose probable findings evenly, from the clearest to the least clear, and then the next few."""
    probable = [line for line in lines if line["probable"]]
    kinds = {"Probable": probable}
    if name == "duplicates":
        kinds = {
            "Across subjects": [line for line in probable if line["subject_a"] != line["subject_b"]],
            "Within a subject": [line for line in probable if line["subject_a"] == line["subject_b"]],
        }
    shown = {
        f"{title} ({len(own):,})": [own[k] for k in evenly_spaced(len(own), SHOWN)]
        for title, own in kinds.items()
        if own
    }
    return shown | {"Doubtful, and kept": [line for line in lines if not line["probable"]][: SHOWN // 2]}


def _examples(findings: Findings, folder: AuditFolder) -> Record:
    """Return the findings to picture, by file and then by title. Each has its cells and its images."""
    sets = findings.sets
    short = {a: b for each in sets.both for a, b in zip(each.paths, without_root(each.paths), strict=True)}

    def example(name: str, line: Line) -> Record:
        rows = findings.images_of(line)
        files = [with_box(folder.image_path(sets.location(row)), sets.joined.box(row)) for row in rows]
        return {"cells": {key: short.get(line[key], line[key]) for key in HEADERS[name]}, "files": files}

    examples = {}
    for name, lines in findings.lines.items():
        shown = _shown_lines(name, lines)
        examples[name] = {title: [example(name, line) for line in own] for title, own in shown.items()}
    return examples


def save_audit(folder: AuditFolder, findings: Findings, curves: Mapping[str, Roc], pictures: bool) -> None:
    """Write the files. Without `pictures`, the report's data names no image."""
    for name, header in HEADERS.items():
        cells = (map(line.get, header) for line in findings.lines[name])
        write_csv(folder.path / f"{name}.csv", header, cells)
    columns, *lines = findings.manifest(folder.path)
    write_csv(folder.path / "cleaned.csv", columns, lines)
    points = {name.replace("_", " "): [roc.fmr.tolist(), roc.fnmr.tolist()] for name, roc in curves.items()}
    data = {
        "roc": points,
        "listed": {name: len(lines) for name, lines in findings.lines.items()},
        "notices": findings.notices,
        "examples": _examples(findings, folder) if pictures else {},
    }
    folder.save_report_data(data)
