"""Infer each image's subject from its relative path. An ambiguous layout is an error, never a guess."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress, groupby
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data import awe, uerc
from earsweep.data.files import File, take_files
from earsweep.data.known_sets import KNOWN_SETS, NO_CELLS, Cells, Rows, by_folder
from earsweep.data.labels import NO_FOLDER, NO_MATCH
from earsweep.data.listing import Listing, Parts
from earsweep.data.samples import SIDES, Samples, as_text
from earsweep.store.rows import Skipped

USE_MANIFEST = (
    "Give one folder per subject, --subject-pattern, or a manifest CSV with the columns path and subject."
)

NO_SUBJECTS = "no subjects"  # a layout

_NUMBERED = re.compile(r"(\d+)_")
_NO_SUBJECT = re.compile(
    r"(train(ing)?|test(ing)?|val(id(ation)?)?|gallery|probes?|raw|processed|left|right|(fe)?male|masks?|images?|"
    r"session|fold|part)([ _-]?(\d+|set|ears?))?",
    re.IGNORECASE,
)
_MIN_GROUPS = 10  # with this many groups of images in one folder, the groups look like subjects


def _by_pattern(images: Listing, pattern: str) -> Rows:
    """Label the images that match `--subject-pattern`. Its named groups become columns."""
    compiled = re.compile(pattern)
    shared: dict[tuple[str, ...], Cells] = {}

    def label(path: str) -> Cells:
        if not (found := compiled.search(path)):
            return NO_CELLS
        cells = {name.lower(): cell for name, cell in found.groupdict("").items()}
        cells.pop("path", None)
        cells["subject"] = cells.get("subject", found[1 if compiled.groups else 0])
        return shared.setdefault(tuple(cells.values()), cells) if cells["subject"] else NO_CELLS

    rows = [label("/".join((*folder.parts, name))) for folder, name in images]
    if not any(rows):
        folder, name = next(iter(images))
        example = "/".join((*folder.parts, name))
        raise EarsweepError(f"{images.root}: --subject-pattern {pattern} matches no path, such as {example}.")
    return rows


def _numbers(names: Sequence[str]) -> list[str]:
    """Return the number that each name starts with, or ""."""
    return [found[1] if found else "" for found in map(_NUMBERED.match, names)]


def _flat_layout(images: Listing, level: int, labelled: bool | None) -> tuple[str, Rows]:
    """Label images that have no subject folders by the number at the start of their names."""
    numbers: dict[str, Cells] = {}
    rows = [
        numbers.setdefault(number, {"subject": number}) if number else NO_CELLS
        for folder in images.folders
        for number in _numbers(images.names(folder))
    ]
    numbered = sum(map(bool, rows))
    # Numbers are subjects only if most names have one, and they both join some images and part others.
    if labelled is None and not (2 * numbered >= len(images) and 1 < len(numbers) < numbered):
        return NO_SUBJECTS, [NO_CELLS] * len(images)
    folder = images.folders[0].parts[level - 1] if level else ""
    alone = len(numbers) == 1 and not _NO_SUBJECT.fullmatch(folder)  # one number tells no subjects apart
    if folder and (alone or (labelled and not numbers)):
        return "subject folders", [{"subject": folder}] * len(images)
    if numbered == len(images) or labelled is False:
        return "numbered files", rows
    raise EarsweepError(
        f"{images.place(images.paths[rows.index(NO_CELLS)])}: is in no subject's folder, and its name "
        f"does not start with a subject's number as 001_1.bmp does. {USE_MANIFEST}"
    )


def _ambiguity(images: Listing, level: int) -> str | None:
    """Return why the folders at this level may be splits of a set rather than subjects, or None."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for each in images.folders:
        if len(each.parts) > level + 1:
            groups[each.parts[level]][each.parts[level + 1]] += len(each.rows)
        elif len(each.parts) > level:
            groups[each.parts[level]].update(_numbers(images.names(each)))
    named = [folder for folder in groups if _NO_SUBJECT.fullmatch(folder)]
    if {folder.lower() for folder in groups} == {"l", "r"}:
        return "its folders `L` and `R` are named like sides, not like subjects"
    if named and 2 * len(named) >= len(groups):
        return f"its folder `{named[0]}` is named like a part of a set, not like a subject"
    many = max(_MIN_GROUPS, 2 * len(groups))
    crowded = [folder for folder, sizes in groups.items() if sum(n > 1 for n in sizes.values()) >= many]
    if crowded and 2 * len(crowded) >= len(groups):
        count = len(groups[crowded[0]])
        return f"its folder `{crowded[0]}` holds {count} groups of images, which look like subjects"
    if 2 * sum(len(each.rows) for each in images.folders if len(each.parts) == level) > len(images):
        return f"most images lie beside its folder `{next(iter(groups))}`, not in a subject's folder"
    return None


def _detect_layout(images: Listing, labelled: bool | None) -> tuple[str, Rows]:
    """Return the name of the layout and the cells of each image."""
    # Step through folders that only wrap the set, such as EarVN1.0's `Images`.
    folders = [folder.parts for folder in images.folders]
    level = 0
    while all(len(parts) > level and parts[level] == folders[0][level] for parts in folders):
        level += 1

    for name, recognise in KNOWN_SETS.items():
        if any(rows := recognise(images, level)):
            return name, rows
    if all(len(parts) == level or re.fullmatch(r"subset-\d+", parts[level]) for parts in folders):
        return _flat_layout(images, level, labelled)
    if reason := _ambiguity(images, level):
        if labelled is False:
            return NO_SUBJECTS, [NO_CELLS] * len(images)
        raise EarsweepError(
            f"{images.place(*folders[0][:level])}: is ambiguous: {reason}. "
            "Give one of its folders as DATA, or name the subject with --subject-pattern. "
            f"For these very folders that is '^{'[^/]+/' * level}([^/]+)/'."
        )
    rows = by_folder(images, lambda parts: {"subject": parts[level]} if len(parts) > level else NO_CELLS)
    return "subject folders", rows


def _folder_sides(images: Listing, subjects: Sequence[str]) -> list[str]:
    """Return the side that the nearest folder named L, R, left or right gives, unless it is the subject's."""
    sides = [""] * len(images)
    for folder in images.folders:
        if named := [part for part in reversed(folder.parts) if part.lower() in SIDES]:
            for row in folder.rows:
                sides[row] = next((SIDES[part.lower()] for part in named if part != subjects[row]), "")
    return sides


def _storable(cells: list[str]) -> list[str]:
    """Apply `as_text`. Only the cells that it changes are copied."""
    if all(map(str.isascii, cells)):
        return cells
    return [cell if cell.isprintable() else as_text(cell) for cell in cells]


def _only(images: Listing, rows: Rows) -> Listing:
    """Return the images that have cells."""
    kept = Listing(images.root, list(compress(images.paths, rows)))
    start = 0
    for folder in images.folders:
        if count := sum(map(bool, rows[folder.rows.start : folder.rows.stop])):
            kept.folders.append(folder._replace(rows=range(start, start + count)))
            start += count
    return kept


def label_listing(
    images: Listing, files: Sequence[File], labelled: bool | None, pattern: str | None = None
) -> Samples:
    """Build the sample table. `read_samples` explains `labelled`."""
    images = images.without_shards()
    layout, rows = ("pattern", _by_pattern(images, pattern)) if pattern else _detect_layout(images, labelled)
    skipped: tuple[Skipped, ...] = ()
    if labelled is not False and layout != NO_SUBJECTS and not all(rows):
        reason = NO_MATCH if pattern else NO_FOLDER
        pairs = zip(images.paths, rows, strict=True)
        skipped = tuple(Skipped(as_text(path), reason) for path, cells in pairs if not cells)
        files = take_files(files, compress(range(len(rows)), rows)) if files else ()
        images, rows = _only(images, rows), list(filter(None, rows))
    names = dict.fromkeys(("subject", *next(filter(None, rows), ())))
    columns = {name: _storable([cells.get(name, "") for cells in rows]) for name in names}
    if files and isinstance(files[0], Path):  # annotations are read only beside loose files on disk
        if annotated := awe.awe_columns(images):
            layout = "AWE" if layout == "subject folders" else layout
            columns |= {name: cells for name, cells in annotated.items() if name not in columns}
        if annotated := uerc.uerc_columns(images):
            layout = "UERC 2023 and 2026" if layout in ("subject folders", "AWE") else layout
            columns |= annotated if layout != "pattern" else annotated | columns
    if "side" not in columns and any(sides := _folder_sides(images, columns["subject"])):
        columns["side"] = sides
    return Samples(images.root, layout, {"path": _storable(images.paths), **columns}, files, skipped)


def label_images(
    root: Path | str, images: Sequence[Parts], labelled: bool | None, pattern: str | None = None
) -> Samples:
    """Label paths that come without their files, such as those in a template file."""
    listing = Listing(root)
    for parts, same in groupby(images, lambda image: image[:-1]):
        listing.add(parts, ["".join(image[-1:]) for image in same])
    return label_listing(listing, (), labelled, pattern)
