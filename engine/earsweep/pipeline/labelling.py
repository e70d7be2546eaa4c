"""Give the rows of a template file their subjects and other columns, under a manifest's rules."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError, first_line, require_regular, suggest
from earsweep.core.paths import with_root
from earsweep.data.label_files import labels_header, read_labels, read_subject_list
from earsweep.data.labels import known_subjects
from earsweep.data.layouts import label_images
from earsweep.data.manifest import LIKE_SUBJECT, manifest_samples
from earsweep.data.pair_lists import has_labels, with_listed_subjects
from earsweep.data.samples import Samples
from earsweep.data.table import clean_labels, clean_path, find_header, has_columns
from earsweep.data.uerc import ANNOTATED, ANNOTATIONS, read_annotations, subject_columns
from earsweep.store.rows import Skipped
from earsweep.store.template_formats import text_cells
from earsweep.store.templates import TemplateFile

log = logging.getLogger(__name__)

Columns = dict[str, Sequence[str]]

_MORE_THAN_A_PATH = re.compile(r"\.(jpe?g|png|bmp|tiff?|p[gp]m|webp)\"?[ ,;|][^./]*$", re.IGNORECASE)
_MISSING = {"nan", "NaN", "None", "<NA>"}  # what NumPy and pandas make of a missing value, as text


def _require_count(given: object, count: int, origin: Path, file: TemplateFile) -> None:
    if count != len(file.paths):
        cause = f"gives {count:,} labels, and {origin} has {len(file.paths):,} templates"
        remedy = "Give one for each row, in the same order. In a CSV, an empty line does not count."
        raise EarsweepError(f"{given}: {cause}. {remedy}")


def _read_subjects(subjects: Any, origin: Path, file: TemplateFile) -> list[str]:
    """Read one subject per row from a sequence, an array, a `.npy` file or the lines of a text file."""
    name = subjects if isinstance(subjects, Path) else "subjects"
    try:
        if isinstance(subjects, Path) and subjects.suffix.lower() == ".npy":
            require_regular(subjects)
            with subjects.open("rb") as stream:
                subjects = np.lib.format.read_array(stream, allow_pickle=False)
        elif isinstance(subjects, Path):
            subjects = read_subject_list(subjects, len(file.paths))
        cells = text_cells(subjects)
    except (ValueError, TypeError) as error:
        raise EarsweepError(f"{name}: {first_line(error)}. Give one text or number per template.") from error
    _require_count(name, len(cells), origin, file)
    return cells


def _label_columns(labels: Path, origin: Path, file: TemplateFile) -> Columns:
    """Read `--labels` in the templates' order: by `path` if both have paths, and otherwise row for row."""
    if labels.suffix.lower() == ".npy":
        raise EarsweepError(f"{labels}: --labels takes a CSV. Give an array of subjects as --subjects.")
    table = read_labels(labels)
    names = labels_header(labels).names
    has_subjects, has_paths = "subject" in names, "path" in names
    if has_paths and (crowded := next(filter(_MORE_THAN_A_PATH.search, table.paths), None)):
        remedy = "Start the file with a header, such as path,subject."
        raise EarsweepError(f"{labels}: `{crowded}` is more than a path. {remedy}")
    if has_paths and file.has_paths:
        rows = {path: row for row, path in enumerate(table.paths)}
        paths = with_root([*map(clean_path, file.paths)], rows)
        if absent := [path for path in paths if path not in rows]:
            cause = f"has no line for {absent[0]}, a path of {origin} ({len(absent):,} are missing)"
            remedy = f"Write paths as that file has them.{suggest(absent[0], table.paths[:10_000])}"
            raise EarsweepError(f"{labels}: {cause}. {remedy}")
        table = table.take([rows[path] for path in paths])
    _require_count(labels, len(table), origin, file)
    given = {"path": has_paths, "subject": has_subjects}
    return {name: cells for name, cells in table.columns.items() if given.get(name, True)}


def _is_by_subject(labels: Path, file: TemplateFile) -> bool:
    """Return whether `--labels` has a line for each subject, as UERC's annotations do."""
    if labels.suffix.lower() == ".npy" or has_columns(labels, ("path",)):
        return False
    if not (header := find_header(labels, ("subject",))):
        return labels.name == ANNOTATIONS or has_columns(labels, ANNOTATED)
    if not (any(file.subjects) or file.has_paths) or sum(map(bool, header.names)) < 2:
        return False
    subjects = read_labels(labels).columns["subject"]
    return len(set(subjects)) == len(subjects) != len(file.paths)


def _path_columns(origin: Path, paths: Sequence[str], pattern: str | None) -> Columns:
    """Read the subjects, and any other columns, from the paths as from a folder's."""
    images = [PurePosixPath(path.lstrip("/")).parts for path in paths]
    found = label_images(origin, images, True, pattern).columns
    rows = {path: row for row, path in enumerate(found["path"])}
    order = [rows.get("/".join(parts)) for parts in images]
    others = (name for name in found if name != "path")
    return {name: ["" if row is None else found[name][row] for row in order] for name in others}


def _require_no_other_subjects(labels: Path | None, given: Columns, subjects: Sequence[str]) -> None:
    """Raise if a column that may be the subject by another name contradicts the subjects of the paths."""
    for name, cells in given.items():
        if name == "name" or (name not in ("subject", "person") and LIKE_SUBJECT.fullmatch(name)):
            values, combinations = len(set(cells)), len(set(zip(cells, subjects, strict=True)))
            if values < len(cells) and not values == combinations == len(set(subjects)):
                cause = (
                    f"has no column `subject`, and its `{name}` groups the rows otherwise than their paths do"
                )
                remedy = "Rename that to `subject`, or to something else if it does not tell who is shown."
                raise EarsweepError(f"{labels}: {cause}. {remedy}")


def _with_subjects(samples: Samples, subjects: Sequence[str]) -> Samples:
    known = known_subjects(samples.source, subjects, samples.paths)
    return replace(samples, columns={**samples.columns, "subject": known})


def clean_subjects(subjects: Sequence[str], from_embed: bool) -> list[str]:
    """Clean a gallery's subjects. A member may have any name, but another tool's NaN and None are empty."""
    return ["" if subject in _MISSING and not from_embed else subject for subject in clean_labels(subjects)]


def label_templates(
    file: TemplateFile, origin: Path, labels: Path | None, subjects: Any, pattern: str | None, protocol: str
) -> Samples:
    """Return one sample for each row of the file, with an empty subject where it is unknown.

    Subjects come from `subjects`, `labels` or `pattern`, else from the file, its paths or a pair list.
    """
    if labels and _is_by_subject(labels, file):
        samples = label_templates(file, origin, None, subjects, pattern, protocol)
        annotated = subject_columns(read_annotations(labels), samples.columns["subject"], labels)
        return replace(samples, columns={**samples.columns, **annotated})
    given = _label_columns(labels, origin, file) if labels else {}
    sources = {
        "--subjects": subjects is not None,
        "--labels": "subject" in given,
        "--subject-pattern": pattern,
    }
    if len(used := [name for name, value in sources.items() if value]) > 1:
        raise EarsweepError(f"{origin}: both {used[0]} and {used[1]} give its subjects. Leave one out.")
    if subjects is not None:
        given["subject"] = _read_subjects(subjects, origin, file)
    columns = {"path": file.paths, "subject": [""] * len(file.paths) if pattern else file.subjects} | given
    if any(sides := file.column("sides").tolist()):
        columns.setdefault("side", sides)
    samples = manifest_samples(origin, "templates", columns, lambda row: f"row {row} (from 0)")
    if subjects is None or len(set(given["subject"])) > 1:  # one name for all rows is `enrol --subject`
        samples = _with_subjects(samples, samples.columns["subject"])
    samples = replace(samples, skipped=tuple(Skipped(*entry) for entry in file.about.get("skipped", ())))
    if any(samples.columns["subject"]):
        return samples

    cause = None
    if file.has_paths or "path" in given:
        try:
            found = _path_columns(origin, samples.paths, pattern)
        except EarsweepError as error:
            if pattern:
                raise
            cause = error
        else:
            if given.keys() - {"path", "subject"} and not pattern:
                _require_no_other_subjects(labels, given, found["subject"])
                log.info("%s gives no `subject`, so the subjects are read from the paths.", labels)
            return _with_subjects(replace(samples, columns={**found, **samples.columns}), found["subject"])
    if not pattern and has_labels(protocol):
        return with_listed_subjects(samples, protocol)
    raise EarsweepError(
        f"{origin}: has no `subjects`, and {'its paths do not' if cause else 'no paths that'} tell them. "
        "Give --labels, a CSV with a `subject` column and one line per template, or --subjects."
        + (" `sweep` also takes --subject-pattern." if cause else "")
    ) from cause
