"""AWE and UERC: an `annotations.json` in a subject's folder gives the side of each of its images."""

import json
import os
from collections import defaultdict
from functools import cache
from pathlib import Path

from earsweep.core.errors import EarsweepError, first_line
from earsweep.core.limits import MAX_TEXT_BYTES
from earsweep.data.listing import Listing
from earsweep.data.table import read_text

ANNOTATIONS = "annotations.json"
_SUBJECT_FIELDS = ("gender", "ethnicity")


def _annotations(file: Path) -> dict[str, dict[str, str]]:
    """Return the annotations by image name, or {} if the file is not in AWE's format."""
    try:
        content = json.loads(read_text(file, MAX_TEXT_BYTES))
        data = content.get("data", []) if isinstance(content, dict) else []
        shared = {name: str(content[name]) for name in _SUBJECT_FIELDS if data and name in content}
        entries = data.values() if isinstance(data, dict) else data
        sides = {entry["file"].lower(): str(entry.get("d") or "").upper() for entry in entries}
        return {name: shared | {"side": side} for name, side in sides.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        remedy = "Each entry of its `data` needs `file` and `d`. Fix or remove it."
        raise EarsweepError(f"{file}: cannot be read ({first_line(error)}). {remedy}") from error


def awe_columns(images: Listing) -> dict[str, list[str]]:
    """Return the annotation columns that have any value. An image without annotations gets blanks."""

    @cache
    def read(prefix: str) -> dict[str, dict[str, str]]:
        file = f"{images.root}/{prefix}{ANNOTATIONS}"
        return _annotations(Path(file)) if os.access(file, os.F_OK) else {}

    columns: dict[str, list[str]] = defaultdict(lambda: [""] * len(images))
    for folder in images.folders:
        if annotations := read(folder.prefix):
            for row, image in zip(folder.rows, images.names(folder), strict=True):
                for name, cell in annotations.get(image.lower(), {}).items():
                    columns[name][row] = cell
    return {name: columns[name] for name in ("side", *_SUBJECT_FIELDS) if any(columns.get(name, ()))}
