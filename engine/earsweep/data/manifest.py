"""Read a manifest CSV into a table of samples."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.boxes import Columns, Place, box_columns, checked_boxes
from earsweep.data.csv_reader import Header, has_more_lines
from earsweep.data.files import File, Files
from earsweep.data.labels import placeholders
from earsweep.data.member_paths import ARCHIVE_IN_PATH, find_members, home_of
from earsweep.data.members import Member
from earsweep.data.samples import SIDES, Samples, split_tag
from earsweep.data.table import as_list, clean_labels, clean_path, clean_paths, find_header, read_batches

PATH_COLUMNS = ("path", "mask", "landmarks")
# A column that is most likely the subject by another name.
LIKE_SUBJECT = re.compile(
    r"p?id|(label|identity|class|person|subject|user|individual|patient|participant)(s|es|_?id|_?name)?"
)


def _position(columns: Columns, names: Sequence[str], row: int) -> tuple[float, ...] | None:
    try:
        return tuple(float(columns[name][row].replace(",", ".")) for name in names)
    except (KeyError, ValueError):
        return None


def sample_names(source: Path, paths: list[str], columns: Columns, place: Place) -> list[str]:
    """Give each row its own name. Two ears or eyes of one photo become `photo.jpg#L` and `photo.jpg#R`."""
    if len(set(paths)) == len(paths):
        return paths
    counts = Counter(paths)
    names_of_position = [*next(iter(box_columns(columns)), "xy")]
    positions: dict[str, dict[tuple[float, ...] | None, int]] = defaultdict(dict)  # path -> position -> row
    for row, path in enumerate(paths):
        if counts[path] > 1:
            earlier = positions[path]
            position = _position(columns, names_of_position, row)
            if earlier and (position is None or position in earlier or None in earlier):
                other = earlier.get(position, min(earlier.values()))
                cause = f"{path} is on {place(other)} too, and would be compared with itself"
                remedy = "Remove one, or give each its own box, or two eyes of a photo their own x and y"
                raise EarsweepError(f"{source}, {place(row)}: {cause}. {remedy}.")
            earlier[position] = row
    names = list(paths)
    for path, found in positions.items():
        rows = list(found.values())
        tags = [SIDES.get(columns["side"][row].lower(), "") if "side" in columns else "" for row in rows]
        if sorted(tags) != ["L", "R"]:
            tags = [str(number) for number in range(1, len(rows) + 1)]
        for row, tag in zip(rows, tags, strict=True):
            names[row] = f"{path}#{tag}"
            if names[row] in counts:
                raise EarsweepError(
                    f"{source}, {place(row)}: its name {names[row]} is taken. Rename that file."
                )
    return names


def manifest_samples(
    source: Path, layout: str, columns: Columns, place: Place = lambda row: f"row {row + 1}"
) -> Samples:
    """Apply a manifest's rules to columns of text: clean the labels and paths, and refuse a repeated path.

    Without a `path` column the rows are numbered from 1. Missing and empty subjects are "".
    """
    count = len(next(iter(columns.values())))
    cleaned = {
        name: list(cells) if name in PATH_COLUMNS else clean_labels(cells) for name, cells in columns.items()
    }
    paths = clean_paths(columns["path"]) if columns.get("path") else list(map(str, range(1, count + 1)))
    cleaned["path"] = sample_names(source, paths, cleaned, place)
    cleaned.setdefault("subject", [""] * count)
    if unknown := placeholders(cleaned.get("side", ()), "side"):
        cleaned["side"] = ["" if side in unknown else side for side in cleaned["side"]]
    return Samples(source, layout, cleaned)


def read_columns(file: Path, header: Header, required: Sequence[str], limit: int) -> tuple[Columns, Place]:
    """Read all columns. The lines are counted first, so that too long a file is refused without parsing."""
    if has_more_lines(file, header, limit):
        raise EarsweepError(f"{file}: lists more than the limit of {limit:,} images. Split it.")
    columns: dict[str, list[str]] = defaultdict(list)
    numbers = []
    for lines, batch in read_batches(file, header, required):
        numbers.append(lines)
        for name, cells in batch.items():
            columns[name] += as_list(cells)
    if not numbers:
        cause = "has a header but no rows" if header.line else "has no rows"
        raise EarsweepError(f"{file}: {cause}. Add one line per image.")
    return dict(columns), lambda row: f"line {np.concatenate(numbers)[row]}"


def _listed_file(folder: Path, entry: str | Member) -> File:
    return folder / clean_path(entry) if isinstance(entry, str) else entry


def _listed_files(folder: Path, cells: Sequence[str]) -> Files:
    """Return the files that the cells name. A path may lead into an archive."""
    inside = {cell: folder / clean_path(cell) for cell in filter(ARCHIVE_IN_PATH.search, cells)}
    members = find_members(inside.values())
    entries = [members.get(inside[c], c) if c in inside else c for c in cells] if members else cells
    return Files(partial(_listed_file, folder), entries)


def read_manifest(manifest: Path, labelled: bool | None, limit: int) -> Samples:
    """Read a manifest with all its columns. Relative paths start from the manifest's folder."""
    needs_subjects = find_header(manifest, ("path", "subject")) if labelled is None else labelled
    required = ("path", "subject") if needs_subjects else ("path",)
    if not (header := find_header(manifest, required)):
        remedy = f"Start it with the line: {','.join(required)}"
        raise EarsweepError(f"{manifest}: has no header with the columns {' and '.join(required)}. {remedy}")
    if labelled is None and not needs_subjects:  # another name for `subject` must not pass for no labels
        for name in filter(LIKE_SUBJECT.fullmatch, header.names):
            cause = f"has no header with the columns path and subject, but a column `{name}`"
            remedy = "Rename that to `subject`, or remove it if it does not tell who is shown."
            raise EarsweepError(f"{manifest}: {cause}. {remedy}")
    columns, place = read_columns(manifest, header, required, limit)
    samples = manifest_samples(manifest, "manifest", checked_boxes(manifest, columns, place), place)
    samples = replace(samples, files=_listed_files(manifest.parent, columns["path"]))
    lefts = samples.columns["left"] if box_columns(columns) else ()
    blank = {row: "no box" for row, cell in enumerate(lefts) if not cell}
    if len(blank) == len(samples):
        raise EarsweepError(f"{manifest}: no line has a box. Fill them in, or remove those columns.")
    return samples.without(blank) if blank else samples


def manifest_cells(samples: Samples, folder: Path) -> Callable[[int], dict[str, str]]:
    """Return a function that gives a row's cells as a manifest in `folder` has to write them."""
    start, end = folder.resolve(), home_of(Path(samples.source)).resolve()

    def cells_of(row: int) -> dict[str, str]:
        cells = {name: column[row] for name, column in samples.columns.items()}
        photo, tag = split_tag(cells["path"])
        if not samples.files[row].name.endswith(tag):  # else the file's own name looks like a tag
            cells["path"] = photo
        for name in filter(cells.get, PATH_COLUMNS):
            # With ./ in front, no path starts like a formula and gets an apostrophe.
            cells[name] = "./" + Path(os.path.relpath(end / clean_path(cells[name]), start)).as_posix()
        return cells

    return cells_of
