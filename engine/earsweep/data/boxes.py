"""The box to which a sample's image is cropped, and the manifest columns that give it."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

from earsweep.core.errors import EarsweepError

Columns = Mapping[str, Sequence[str]]
Place = Callable[[int], str]  # names a row in a message

BOX = ("left", "top", "right", "bottom")
FRAME = "box_frame"  # a column such as 640x480: the image size that a box was drawn at, or 1x1 for fractions
_WITH_SIZE = ("left", "top", "width", "height")
_SPELLINGS: Sequence[tuple[str, ...]] = (
    BOX,
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    _WITH_SIZE,
)
_UNCLEAR = (("x", "y", "w", "h"), ("x", "y", "width", "height"), ("bbox",), ("box",))
_NO_BOX = ("0", "0.0", "-1", "-1.0")  # four times, as detectors write it
_GROUPED = re.compile(r"[1-9]\d?[.,]\d{3}")
_MARK = "/#box="
_NAME_THEM = "Give it as the columns left, top, right and bottom, in pixels"


class PixelBox(NamedTuple):
    """A box as Pillow's `crop` takes it, in the upright image or in a `frame` of another size."""

    left: float
    top: float
    right: float
    bottom: float
    frame: tuple[float, ...] = ()  # width and height


def _number(cell: str) -> float:
    if not isfinite(value := float(cell.replace(",", "."))):
        raise ValueError
    return value


def box_of(columns: Mapping[str, Any], row: int) -> PixelBox | None:
    """Return a row's box, from columns that `checked_boxes` has passed. None stands for the whole image."""
    if not all(name in columns and columns[name][row] for name in BOX):
        return None
    left, top, right, bottom = (_number(columns[name][row]) for name in BOX)
    frame = columns[FRAME][row].split("x") if FRAME in columns and columns[FRAME][row] else ()
    return PixelBox(left, top, right, bottom, tuple(map(_number, frame)))


def box_columns(columns: Columns) -> list[tuple[str, ...]]:
    """Return each group of four columns that spells a box, and is not empty."""
    found = [names for names in _SPELLINGS if all(any(columns.get(name, ())) for name in names)]
    return found[:-1] if len(found) > 1 and found[-1] == _WITH_SIZE else found  # it may be the image's size


def _require_no_other_box(source: Path, columns: Columns) -> None:
    """Raise if columns that would be passed over seem to give a box."""
    filled = {name for name, cells in columns.items() if any(cells)}
    for names in _SPELLINGS[:-1]:
        if len(missing := set(names) - filled) == 1:
            raise EarsweepError(f"{source}: its box has no `{missing.pop()}`. Add that column.")
    for names in () if filled & {"radius", "corner_distance"} else _UNCLEAR:
        if filled.issuperset(names):
            cause = f"`{', '.join(names)}` may be a box, which tools write in several ways"
            raise EarsweepError(f"{source}: {cause}. {_NAME_THEM}. If it is none, rename `{names[-1]}`.")


def _require_no_grouping(source: Path, columns: Columns, names: Sequence[str], place: Place) -> None:
    """Raise if a coordinate such as 1,045 may be in thousands: no other has decimals after that mark."""
    cells = [(row, cell) for name in names for row, cell in enumerate(columns.get(name, ()))]
    for mark in ".,":
        marked = [(row, cell) for row, cell in cells if mark in cell]
        if marked and all(_GROUPED.fullmatch(cell) for _, cell in marked):
            row, cell = marked[0]
            cause = f"the coordinate `{cell}` may be in thousands, or have decimals"
            raise EarsweepError(f"{source}, {place(row)}: {cause}. Write whole pixels, with no separator.")


def checked_boxes(source: Path, columns: Columns, place: Place) -> Columns:
    """Return the columns with any box under the names of `BOX`. Raise if a box cannot be right."""
    spellings = box_columns(columns)
    _require_no_grouping(source, columns, [*chain(*spellings), *("x", "y") * ("radius" in columns)], place)
    if not spellings:
        _require_no_other_box(source, columns)
        return columns
    if len(spellings) > 1:
        both = " and ".join(f"`{', '.join(names)}`" for names in spellings)
        raise EarsweepError(f"{source}: has two boxes, {both}. Rename the columns of one.")
    (names,) = spellings
    found = {name: [*cells] for name, cells in columns.items() if name not in names}
    found |= {name: [*columns[given]] for name, given in zip(BOX, names, strict=True)}
    for row, cells in enumerate(zip(*(columns[name] for name in names), strict=True)):
        if len(set(cells)) == 1 and (cells[0] in _NO_BOX or not any(map(str.isdigit, cells[0]))):
            for name in BOX:
                found[name][row] = ""
            continue
        try:
            box = box_of(found, row)
            if not box or (box.frame and (len(box.frame) != 2 or min(box.frame) <= 0)):
                raise ValueError
        except ValueError:
            cause = f"the box `{', '.join(cells)}` is not four numbers"
            cause += f", or its `{FRAME}` is no size" * (FRAME in columns)
            raise EarsweepError(f"{source}, {place(row)}: {cause}. Mend it, or remove the line.") from None
        if names == _WITH_SIZE:
            box = box._replace(right=box.left + box.right, bottom=box.top + box.bottom)
            found["right"][row], found["bottom"][row] = str(box.right), str(box.bottom)
        if box.right <= box.left or box.bottom <= box.top:
            cause = f"the box `{', '.join(cells)}` has no inside; its last two numbers may be a size"
            raise EarsweepError(f"{source}, {place(row)}: {cause}. {_NAME_THEM}.")
        if not box.frame and max(box.right, box.bottom) <= 1.5:
            cause = f"the box `{', '.join(cells)}` seems to be in fractions of the image"
            raise EarsweepError(f"{source}, {place(row)}: {cause}. {_NAME_THEM}, or add `{FRAME}` as 1x1.")
    return found


def with_box(path: str, box: PixelBox | None) -> str:
    """Append a box to an image's path, for a report that stores only where its pictures are."""
    return f"{path}{_MARK}{','.join(map(str, (*box[:4], *box.frame)))}" if box else path


def split_box(text: str) -> tuple[str, PixelBox | None]:
    """Undo `with_box`."""
    path, _, numbers = text.partition(_MARK)
    if not numbers:
        return path, None
    left, top, right, bottom, *frame = map(float, numbers.split(","))
    return path, PixelBox(left, top, right, bottom, tuple(frame))
