"""AWE and UERC: an `annotations.json` in a subject's folder gives the side of each of its images."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from earsweep.core.errors import EarsweepError, first_line
from earsweep.core.limits import MAX_TEXT_BYTES
from earsweep.data.table import read_text

ANNOTATIONS = "annotations.json"
_OF_SUBJECT = ("gender", "ethnicity")


def _annotations(file: Path) -> dict[str, dict[str, str]]:
    """By the image's name. Empty for a file of that name that is not AWE's."""
    try:
        content = json.loads(read_text(file, MAX_TEXT_BYTES))
        data = content.get("data", []) if isinstance(content, dict) else []
        shared = {name: str(content[name]) for name in _OF_SUBJECT if data and name in content}
        entries = data.values() if isinstance(data, dict) else data
        return {
            entry["file"].lower(): shared | {"side": str(entry.get("d") or "").upper()} for entry in entries
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise EarsweepError(
            f"{file}: cannot be read ({first_line(error)}). "
            f"Each entry of its `data` needs `file` and `d`. Mend or remove it."
        ) from error


def awe_columns(files: Sequence[Path]) -> dict[str, list[str]]:
    """Empty if no folder has annotations. An image that has none gets blanks."""

    @cache
    def of(folder: Path) -> dict[str, dict[str, str]]:
        return _annotations(folder / ANNOTATIONS) if (folder / ANNOTATIONS).exists() else {}

    rows = [of(file.parent).get(file.name.lower(), {}) for file in files]
    return {
        name: cells for name in ("side", *_OF_SUBJECT) if any(cells := [row.get(name, "") for row in rows])
    }
