"""UERC 2023 and 2026: one folder per subject, with annotations and a split list in files beside them."""

import logging
import os
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data.csv_reader import Header
from earsweep.data.labels import value_key
from earsweep.data.listing import Listing
from earsweep.data.table import (
    SEPARATORS,
    as_list,
    clean_label,
    clean_path,
    find_header,
    first_lines,
    read_batches,
    split_line,
)

log = logging.getLogger(__name__)

ANNOTATIONS = "public_annotations.csv"
ANNOTATED = ("gender", "ethnicity")
SPLITS = ("train", "val", "test")
# From the folder of the subjects, as the kits of 2026 and 2023 write them.
SPLIT_LISTS = ("dataset_split.csv", "../train_val_test_splits.csv", "../../runs/train_val_test_splits.csv")

Table = dict[str, dict[str, str]]  # key -> column -> cell


def _keyed(file: Path, header: Header, key: str) -> Table:
    table: Table = {}
    for lines, batch in read_batches(file, header, [key]):
        for line, *row in zip(lines.tolist(), *map(as_list, batch.values()), strict=True):
            cells = dict(zip(batch, row, strict=True))
            name = cells.pop(key)
            if table.setdefault(name, cells) != cells:
                raise EarsweepError(
                    f"{file}, line {line}: contradicts an earlier line on {name}. Remove one."
                )
    return table


def read_annotations(file: Path) -> Table:
    """Read one line per subject. As in UERC's kit, unnamed columns are the subject, gender and ethnicity."""
    if not (header := find_header(file, ("subject",))):
        if header := find_header(file, ANNOTATED):
            header = header._replace(names=["subject", *header.names[1:]])
        else:
            line = first_lines(file)[0]
            separator = max(SEPARATORS, key=lambda each: len(split_line(line, each)))
            cells = split_line(line, separator)
            if len(cells) < 3:
                raise EarsweepError(f"{file}: has no header with subject, gender and ethnicity. Add one.")
            header = Header(1, separator, ["subject", *ANNOTATED, *[""] * (len(cells) - 3)])
    return {
        clean_label(subject): {name: clean_label(cell) for name, cell in cells.items()}
        for subject, cells in _keyed(file, header, "subject").items()
    }


def subject_columns(table: Table, subjects: Sequence[str], file: Path) -> dict[str, list[str]]:
    """Spread annotations over the images. `12` stands for `0012`, since spreadsheets drop the zeros."""
    plain = {value_key(subject): cells for subject, cells in table.items()}
    found: Mapping[str, Mapping[str, str]] = {
        subject: table.get(subject) or plain.get(value_key(subject), {}) for subject in set(subjects)
    }
    if not any(found.values()):
        raise EarsweepError(
            f"{file}: annotates none of the subjects, such as `{subjects[0]}`. Check its first column."
        )
    return {
        name: [found[subject].get(name, "") for subject in subjects] for name in next(iter(table.values()))
    }


def _split_header(file: Path) -> Header | None:
    """Find where a split list starts: at a line of an image and its split. Any other file gives None."""
    for above, line in enumerate(first_lines(file) if file.is_file() else ()):
        for separator in SEPARATORS:
            cells = split_line(line.rstrip(separator + " "), separator)
            if len(cells) == 2 and cells[1].lower() in SPLITS:
                return Header(above, separator, ["path", "split"])
    return None


def uerc_columns(images: Listing) -> dict[str, list[str]]:
    """Return `gender`, `ethnicity` and `split`, as far as UERC's files lie with the images."""
    parents = [posixpath.split(folder.prefix[:-1]) for folder in images.folders]
    if len(above := {parent for parent, _ in parents}) != 1 or not all(folder for _, folder in parents):
        return {}
    folder = Path(images.root, above.pop()).absolute()
    is_public = folder.resolve().name.lower() == "public" or folder.name.lower() == "public"
    paths = images.paths
    columns: dict[str, list[str]] = {}
    places = [folder / ANNOTATIONS] + [folder.parent / ANNOTATIONS] * is_public
    for file in [file for file in places if file.is_file()][:1]:
        subjects = [path.split("/")[-2] for path in paths]
        columns |= subject_columns(read_annotations(file), subjects, file)
    for name in SPLIT_LISTS[: None if is_public else 1]:
        if header := _split_header(file := Path(os.path.normpath(folder / name))):
            listed = {
                clean_path(path): cells["split"] for path, cells in _keyed(file, header, "path").items()
            }
            splits = [listed.get("/".join(path.split("/")[-2:]), "").lower() for path in paths]
            if unlisted := splits.count(""):
                log.warning("%s gives no split to %d of the %d images.", file, unlisted, len(paths))
            return columns | ({"split": splits} if any(splits) else {})
    return columns
