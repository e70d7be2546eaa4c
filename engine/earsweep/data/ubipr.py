"""UBIPr: `C<eye>_S<session>_I<shot>.jpg`, each beside an annotation `.txt`.

An annotation is a line of names separated by semicolons, then one value per line. `Size` has three values.
The eye's names start with its side, L or R. In a point, X is the row and Y the column.
"""

import re
from math import dist
from pathlib import Path

from earsweep.core.limits import MAX_TEXT_BYTES, size_error

NAME = re.compile(r"C(\d+)_S(\d+)_I\d+\.\w+", re.IGNORECASE)

# Our column -> the annotation's field.
_COPIED = dict(distance="CamDist", pose="PoseAngle", gaze="GazeAngle", gender="Gender", glasses="Glass")
_ANNOTATED = ("side", "x", "y", "corner_distance", *_COPIED)


def image_cells(file: Path) -> dict[str, str]:
    """Return an image's cells from its name and its annotation. A faulty annotation leaves blanks.

    Each eye is a subject, and eyes 2k - 1 and 2k belong to one person.
    """
    eye, session = map(int, NAME.findall(file.name)[0])
    cells = {"subject": str(eye), "person": str((eye + 1) // 2), "session": str(session)}
    try:
        return cells | _annotation(file.with_suffix(".txt"))
    except (OSError, ValueError, LookupError):
        return cells | dict.fromkeys(_ANNOTATED, "")


def _annotation(file: Path) -> dict[str, str]:
    if reason := size_error(file, MAX_TEXT_BYTES):
        raise ValueError(reason)
    header, *lines = file.read_text(encoding="latin-1").strip().splitlines()
    names = [name.strip() for name in header.split(";") if name.strip()]
    values = [line.strip().removesuffix(";").strip() for line in lines if line.strip()]
    after = names[names.index("Size") + 1 :]
    if len(values) != len(names) + 2:
        raise ValueError("values are missing")
    side = names[-1][0]
    fields = dict(zip((name.removeprefix(side) for name in after), values[-len(after) :], strict=True))

    def point(name: str) -> tuple[float, float]:
        return float(fields[f"{name}PtY"]), float(fields[f"{name}PtX"])

    x, y = point("IrisCenter")
    corners = dist(point("CornerIn"), point("CornerOut"))
    copied = {column: fields[name] for column, name in _COPIED.items()}
    return {"side": side, "x": f"{x:g}", "y": f"{y:g}", "corner_distance": f"{corners:g}"} | copied
