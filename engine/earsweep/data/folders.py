"""Find the images in a folder."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from earsweep.core import limits
from earsweep.core.errors import EarsweepError
from earsweep.data.known_sets import Parts
from earsweep.data.layouts import USE_MANIFEST, label_images
from earsweep.data.samples import Samples
from earsweep.data.suffixes import image_suffixes
from earsweep.store.pictures import MARKER, SHEET

_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", SHEET)


def _natural(entry: os.DirEntry[str]) -> tuple[list[str | int], str]:
    """Return a sort key that puts 2 before 10."""
    pieces = re.split(r"(\d+)", entry.name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], entry.name


def _is_output(folder: Path) -> bool:
    return (folder / MARKER).exists() or ((folder / "run.json").exists() and (folder / "figures").exists())


def _images(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Parts]:
    """Yield the images in natural order. Symbolic links are followed, except into a loop."""
    real = folder.resolve()
    if real in above:
        return
    for entry in sorted(os.scandir(folder), key=_natural):
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        if entry.is_dir():
            if not _is_output(folder / entry.name):  # masks, canvases or plots that were written into the set
                yield from ((entry.name, *parts) for parts in _images(folder / entry.name, above | {real}))
        elif "." + entry.name.rpartition(".")[2].lower() in image_suffixes() and "." in entry.name:
            yield (entry.name,)


def read_folder(root: Path, labelled: bool = True, pattern: str | None = None) -> Samples:
    """Find the images below `root`, and label them by `pattern` or by the detected layout."""
    images = list(islice(_images(root), limits.MAX_IMAGES + 1))
    if not images:
        raise EarsweepError(f"{root}: holds no images, such as .jpg or .png. {USE_MANIFEST}")
    if len(images) > limits.MAX_IMAGES:
        raise EarsweepError(f"{root}: holds more than the limit of {limits.MAX_IMAGES:,} images. Split it.")
    return label_images(root, images, labelled, pattern)
