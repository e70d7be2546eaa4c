"""A folder of images -> samples."""

import re
from collections.abc import Iterator
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data import ubipr
from earsweep.data.samples import Samples, Skipped, as_text
from earsweep.store.pictures import MARKER, SHEET

SUFFIXES = frozenset(
    f".{suffix}" for suffix in ("jpg", "jpeg", "png", "bmp", "tif", "tiff", "webp", "pgm", "ppm", "gif")
)

Parts = tuple[str, ...]  # a path below the root

_NUMBERED = re.compile(r"(\d+)_")
_USE_MANIFEST = "Give one folder per subject, or a manifest CSV with the columns path and subject."


def _natural(path: Path) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    pieces = re.split(r"(\d+)", path.name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name


def _images(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Parts]:
    """Images in natural order. Links are followed, but not round a loop."""
    real = folder.resolve()
    if real in above:
        return
    for entry in sorted(folder.iterdir(), key=_natural):
        if entry.name.startswith(".") or entry.name in ("__MACOSX", SHEET):
            continue
        if entry.is_dir():
            if (entry / MARKER).exists():  # masks or canvases that were written into the set
                continue
            yield from ((entry.name, *parts) for parts in _images(entry, above | {real}))
        elif entry.suffix.lower() in SUFFIXES:
            yield (entry.name,)


def read_folder(root: Path, labelled: bool = True) -> Samples:
    """Read subject folders, or a flat folder whose file names start with the subject's number.

    Without `labelled`, every image is taken, and one whose subject is unclear gets none.
    """
    images = list(_images(root))
    if not images:
        raise EarsweepError(f"{root}: holds no images ({', '.join(sorted(SUFFIXES))}). {_USE_MANIFEST}")

    return label_images(root, images, labelled)


def label_images(root: Path, images: list[Parts], labelled: bool) -> Samples:
    """Find the layout from the paths alone."""
    # Step through folders that only wrap the set, such as EarVN1.0's `Images`.
    level = 0
    while len({parts[level] for parts in images}) == 1 and all(len(parts) > level + 1 for parts in images):
        level += 1

    extra: dict[str, list[str]] = {}
    if all(ubipr.NAME.fullmatch(parts[-1]) for parts in images):
        layout, extra = "UBIPr", ubipr.ubipr_columns([root.joinpath(*parts) for parts in images])
        subjects = dict(zip(images, extra.pop("subject"), strict=True))
    elif all(len(parts) == level + 1 or re.fullmatch(r"subset-\d+", parts[level]) for parts in images):
        layout, subjects = _flat(root, images, level, labelled)
    else:
        layout = "subject folders"
        subjects = {parts: parts[level] for parts in images if len(parts) > level + 1}
    if not labelled:
        subjects = {parts: subjects.get(parts, "") for parts in images}

    def label(parts: Parts) -> str:
        return as_text("/".join(parts))

    return Samples(
        source=root,
        layout=layout,
        columns={"path": [*map(label, subjects)], "subject": [*map(as_text, subjects.values())], **extra},
        files=[root.joinpath(*parts) for parts in subjects],
        skipped=tuple(Skipped(label(p), "not in a subject's folder") for p in images if p not in subjects),
    )


def _flat(root: Path, images: list[Parts], level: int, labelled: bool) -> tuple[str, dict[Parts, str]]:
    subjects = {parts: match[1] for parts in images if (match := _NUMBERED.match(parts[-1]))}
    if len(subjects) == len(images) or not labelled:
        return "numbered files", subjects
    if level and not subjects:
        return "subject folders", {parts: parts[level - 1] for parts in images}
    odd = next(parts for parts in images if parts not in subjects)
    raise EarsweepError(
        f"{root.joinpath(*odd)}: is in no subject's folder, and its name does not start with a subject's "
        f"number as 001_1.bmp does. {_USE_MANIFEST}"
    )
