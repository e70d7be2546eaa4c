"""Infer each image's subject from its relative path. An ambiguous layout is an error, never a guess."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data import awe, uerc
from earsweep.data.known_sets import KNOWN_SETS, Parts, Rows
from earsweep.data.samples import SIDES, Samples, as_text
from earsweep.store.rows import Skipped

USE_MANIFEST = (
    "Give one folder per subject, --subject-pattern, or a manifest CSV with the columns path and subject."
)

_NUMBERED = re.compile(r"(\d+)_")
_NO_SUBJECT = re.compile(
    r"(train(ing)?|test(ing)?|val(id(ation)?)?|gallery|probes?|raw|processed|left|right|(fe)?male|masks?|images?|"
    r"session|fold|part)([ _-]?(\d+|set|ears?))?",
    re.IGNORECASE,
)
_MIN_GROUPS = 10  # with this many groups of images in one folder, the groups look like subjects


def _by_pattern(root: Path, images: Sequence[Parts], pattern: str) -> Rows:
    """Label the images that match `--subject-pattern`. Its named groups become columns."""
    rows = {}
    compiled = re.compile(pattern)
    for parts in images:
        if found := compiled.search("/".join(parts)):
            cells = {name.lower(): cell for name, cell in found.groupdict("").items()}
            cells.pop("path", None)
            if subject := cells.get("subject", found[1 if compiled.groups else 0]):
                rows[parts] = cells | {"subject": subject}
    if not rows:
        example = "/".join(images[0])
        raise EarsweepError(f"{root}: --subject-pattern {pattern} matches no path, such as {example}.")
    return rows


def _flat_layout(root: Path, images: Sequence[Parts], level: int, labelled: bool) -> tuple[str, Rows]:
    """Label images that have no subject folders by the number at the start of their names."""
    rows = {parts: {"subject": match[1]} for parts in images if (match := _NUMBERED.match(parts[-1]))}
    numbers = {cells["subject"] for cells in rows.values()}
    folder = images[0][level - 1] if level else ""
    alone = len(numbers) == 1 and not _NO_SUBJECT.fullmatch(folder)  # one number tells no subjects apart
    if folder and (alone or (labelled and not rows)):
        return "subject folders", {parts: {"subject": folder} for parts in images}
    if len(rows) == len(images) or not labelled:
        return "numbered files", rows
    stray = next(parts for parts in images if parts not in rows)
    raise EarsweepError(
        f"{root.joinpath(*stray)}: is in no subject's folder, and its name does not start with a subject's "
        f"number as 001_1.bmp does. {USE_MANIFEST}"
    )


def _ambiguity(images: Sequence[Parts], level: int) -> str | None:
    """Return why the folders at this level may be splits of a set rather than subjects, or None."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for folder, *below in (parts[level:] for parts in images if len(parts) > level + 1):
        numbered = _NUMBERED.match(below[-1])
        groups[folder][below[0] if len(below) > 1 else numbered[1] if numbered else ""] += 1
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
    if 2 * sum(len(parts) == level + 1 for parts in images) > len(images):
        return f"most images lie beside its folder `{next(iter(groups))}`, not in a subject's folder"
    return None


def _detect_layout(root: Path, images: Sequence[Parts], labelled: bool) -> tuple[str, Rows]:
    """Return the name of the layout and the cells of each image that has a subject."""
    # Step through folders that only wrap the set, such as EarVN1.0's `Images`.
    level = 0
    while len({parts[level] for parts in images}) == 1 and all(len(parts) > level + 1 for parts in images):
        level += 1

    for name, recognise in KNOWN_SETS.items():
        if rows := recognise(root, images, level):
            return name, rows
    if all(len(parts) == level + 1 or re.fullmatch(r"subset-\d+", parts[level]) for parts in images):
        return _flat_layout(root, images, level, labelled)
    if reason := _ambiguity(images, level):
        if not labelled:
            return "no subjects", {}
        raise EarsweepError(
            f"{root.joinpath(*images[0][:level])}: is ambiguous: {reason}. "
            "Give one of its folders as DATA, or name the subject with --subject-pattern. "
            f"For these very folders that is '^{'[^/]+/' * level}([^/]+)/'."
        )
    return "subject folders", {parts: {"subject": parts[level]} for parts in images if len(parts) > level + 1}


def _folder_side(parts: Parts, subject: str) -> str:
    """Return the side that the nearest folder named L, R, left or right gives, unless it is the subject's."""
    folders = (folder.lower() for folder in reversed(parts[:-1]) if folder != subject)
    return next((SIDES[folder] for folder in folders if folder in SIDES), "")


def label_images(root: Path, images: Sequence[Parts], labelled: bool, pattern: str | None = None) -> Samples:
    """Build the sample table. Without `labelled`, an image with no clear subject is included too."""
    if pattern:
        layout, rows = "pattern", _by_pattern(root, images, pattern)
    else:
        layout, rows = _detect_layout(root, images, labelled)
    kept = [parts for parts in images if parts in rows or not labelled]
    files = [root.joinpath(*parts) for parts in kept]
    paths = [as_text("/".join(parts)) for parts in kept]
    names = dict.fromkeys(("subject", *next(iter(rows.values()), {})))
    columns = {name: [as_text(rows.get(parts, {}).get(name, "")) for parts in kept] for name in names}
    if root.is_dir() and (annotated := awe.awe_columns(files)):
        layout = "AWE" if layout == "subject folders" else layout
        columns |= {name: cells for name, cells in annotated.items() if name not in columns}
    if root.is_dir() and (annotated := uerc.uerc_columns(root, paths)):
        layout = "UERC 2023 and 2026" if layout in ("subject folders", "AWE") else layout
        columns |= annotated if layout != "pattern" else annotated | columns
    if "side" not in columns and any(sides := list(map(_folder_side, kept, columns["subject"]))):
        columns["side"] = sides
    reason = "does not match --subject-pattern" if pattern else "not in a subject's folder"
    unlabelled = [parts for parts in images if labelled and parts not in rows]
    skipped = tuple(Skipped(as_text("/".join(parts)), reason) for parts in unlabelled)
    return Samples(root, layout, {"path": paths, **columns}, files, skipped)
