"""Read the labels of templates: a table, a list of paths or a list of subjects."""

import re
from pathlib import Path

from earsweep.core import limits
from earsweep.data.csv_reader import Header
from earsweep.data.labels import placeholders, value_key
from earsweep.data.manifest import LIKE_SUBJECT, manifest_samples, read_columns
from earsweep.data.samples import Samples
from earsweep.data.suffixes import is_image
from earsweep.data.table import (
    HEADER_WITHIN,
    SEPARATORS,
    find_header,
    first_lines,
    is_comment,
    read_text,
    unescape_formula,
)
from earsweep.settings.parse import column_name

_HEADING = re.compile(rf"{LIKE_SUBJECT.pattern}|ids|names?|identities|people|targets?")


def _only_cell(line: str) -> str:
    """Return the text of a line with one cell, without a spreadsheet's quotes and empty columns."""
    cell = line.strip().rstrip(SEPARATORS).strip()
    return unescape_formula(cell[1:-1].replace('""', '"') if cell[:1] == cell[-1:] == '"' else cell)


def _below_heading(cells: list[str]) -> int:
    """Return the index below a heading such as `label`, or 0. A word that comes again is a subject."""
    for index, cell in enumerate(cells[:HEADER_WITHIN]):
        if _HEADING.fullmatch(column_name(cell.lstrip("#"))) and cells.count(cell) == 1:
            return index + 1
        if cell and " " not in cell and not is_comment(cell) and index:  # no title, so the rows have begun
            break
    return 0


def labels_header(file: Path) -> Header:
    """Find the columns of `--labels`. A file with no header that names them is a list of paths."""
    for required in ("path", "subject"), ("path",), ("subject",):
        if header := find_header(file, required):
            return header
    cells = [*map(_only_cell, first_lines(file))]
    images = [index for index, cell in enumerate(cells) if is_image(cell) and not is_comment(cell)]
    if not images and (start := _below_heading(cells)) and not any("/" in cell for cell in cells[start:]):
        return Header(start, "\t", ["subject"])
    return Header(images[0] if images else 0, "\t", ["path"])


def read_labels(file: Path) -> Samples:
    """Read the labels of templates, row for row: a CSV with `path`, `subject` or both, or a list of paths."""
    header = labels_header(file)
    required = ["path"] if "path" in header.names else []
    return manifest_samples(file, "labels", *read_columns(file, header, required, limits.MAX_IMAGES))


def _is_title(cell: str, below: list[str]) -> bool:
    """Recognise words above one-word labels, or text above numbers."""
    labels = set(below) - placeholders(below, "subject")
    if not labels or not cell or placeholders([cell], "subject"):
        return False
    if " " in cell and not any(" " in label for label in labels):
        return True
    return not value_key(cell).isdecimal() and all(value_key(label).isdecimal() for label in labels)


def read_subject_list(file: Path, count: int) -> list[str]:
    """Read one subject per line, below any title, comments and heading. An empty line is an unknown subject.

    A line that may be a subject is taken for a title only if there are more than the `count` that is wanted.
    """
    if (header := find_header(file, ("subject",))) and sum(map(bool, header.names)) > 1:
        return list(read_labels(file).columns["subject"])
    cells = [*map(_only_cell, read_text(file).removesuffix("\n").split("\n"))]
    start = _below_heading(cells)
    while start < min(len(cells), HEADER_WITHIN):
        has_spare = len(cells) - start > count
        is_gap = not cells[start] and (start or cells[-1] or is_comment(cells[1 % len(cells)]))
        is_title = has_spare and (is_gap or _is_title(cells[start], cells[-count:]))
        if not (is_title or is_comment(cells[start])):
            break
        start += 1
    cells = cells[start:]
    return cells if any(cells[count:]) else cells[:count]
