"""Read landmarks from text files."""

import csv
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from unicodedata import normalize

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TEXT_BYTES
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.data.table import read_text
from earsweep.imaging.boxes import Corners, size_of
from earsweep.imaging.image import UnusableImage, upright_size
from earsweep.store.fingerprint import file_fingerprint, fingerprint

LANDMARK_SUFFIXES = (".txt", ".pts", ".csv", ".tsv")
MAX_FRACTION = 2  # points that all stay within it are fractions of the frame, and not pixels
CHECKED = 16  # files that tell whether a set's points are of smaller images

_NO_POINT = re.compile(r"(\W*(nan|na|n/a|none|null)\b\W*){2}", re.IGNORECASE)
_TITLE = re.compile(r"[^\W\d][^\d,;|\t]*")  # one cell of words
_AXES = {"x": "x", "col": "x", "column": "x", "y": "y", "row": "y"}


def _numbers(line: str) -> list[float]:
    """Parse a line such as `12.5 30`, `12.5,30` or `12,5;30`. Returns [] if it holds anything but numbers."""
    cells = [cell for piece in re.split(r"[;|\s]+", line) if (cell := piece.strip(",\"'"))]
    cells = cells[0].split(",") if len(cells) == 1 else [cell.replace(",", ".") for cell in cells]
    try:
        return [float(cell.strip("\"'").replace("\N{MINUS SIGN}", "-")) for cell in cells]
    except ValueError:
        return []


def _origin(file: Path) -> int:
    """Return the coordinate of the first pixel. The `.pts` format comes from MATLAB, and counts from 1."""
    return int(file.suffix.lower() == ".pts")


def landmarks_fingerprint(files: Iterable[Path | None]) -> str:
    """Return a digest of landmark files. An origin of 1 is part of it, since it moves the points."""

    def digest(file: Path) -> str:
        found = file_fingerprint(file, MAX_TEXT_BYTES)
        return f"{found} from 1" if found and _origin(file) else found

    return fingerprint(file and digest(file) for file in files)


def _cells(line: str, separator: str | None) -> list[str]:
    return next(csv.reader([line], delimiter=separator)) if separator else line.split()


def _axis(cell: str) -> str:
    """Return `x` or `y` for the name of a coordinate, such as `X (px)` or `pos_y`, and otherwise ""."""
    return "".join(_AXES.get(word, "") for word in re.findall(r"[a-z]+", cell.lower()))


def _below_header(lines: list[str]) -> tuple[int, list[str], bool]:
    """Return how many lines end with the header, the x and y of each later one, and whether y comes first."""
    if lines and lines[0] in ("0,1", ",0,1"):  # as pandas names two columns
        lines = [lines[0].replace("0,1", "x,y"), *lines[1:]]
    for index, line in enumerate(lines):
        if len(_numbers(line)) == 2:
            break
        header = re.sub(r"\s*[(\[][^,;]*?[)\]]", "", line).lstrip("# ")  # numpy.savetxt writes a comment
        separator = next((each for each in ";\t|," if each in header), None)
        axes = [*map(_axis, names := _cells(header, separator))]
        if axes.count("x") == axes.count("y") == 1:
            rest = lines[index + 1 :]
            if axes[0] and axes[1] and not "".join(names[2:]).strip():
                return index + 1, rest, axes[0] == "y"
            rows = [_cells(each, separator) for each in rest]
            if any(len(row) == len(names) and _numbers(row[axes.index("x")]) for row in rows):
                x, y = axes.index("x"), axes.index("y")
                picked = (
                    f"{row[x]};{row[y]}" if len(row) == len(names) and each[0] != "#" else each
                    for row, each in zip(rows, rest, strict=True)
                )
                return index + 1, [*picked], False
    return 0, lines, False


def without_markers(points: np.ndarray) -> np.ndarray:
    """Put NaN where [..., K, 2] points say that one is missing: at `0 0`, `-1 -1` and the like."""
    x, y = np.moveaxis(points, -1, 0)
    edges = np.stack([x == 0, y == 0, (x == 0) & (y == 0)], -1).sum(-2)
    is_corner = (edges == (2, 2, 1)).all(-1, keepdims=True) & (x.shape[-1] == 4)  # of a box
    return np.where(((x == y) & (x <= 0) & ~is_corner)[..., None], np.nan, points)


def read_landmarks(file: Path) -> np.ndarray:
    """Read [K, 2] x and y, with the first pixel at 0. A missing point is NaN.

    The file may also hold a title, a header, other named columns, a count, comments and `.pts` framing.
    """
    try:
        text = read_text(file, MAX_TEXT_BYTES)
        skipped, lines, y_first = _below_header(normalize("NFKC", text).splitlines())
    except (OSError, EarsweepError, csv.Error) as error:
        reason = getattr(error, "strerror", None) or str(error).removeprefix(f"{file}: is ")
        raise UnusableImage(f"landmarks {file.name}: {reason}") from error
    points: list[list[float]] = []
    stated = None
    for number, whole in enumerate(lines, skipped + 1):
        # A comment starts with #, but so do a spreadsheet's #N/A and #DIV/0!, which must not pass for one.
        line = re.sub(r"#(?![A-Z]+[/!?]).*", "", whole).strip("{}; ,\t")
        values = _numbers(line)
        if len(values) == 2 and np.isfinite(values).all():
            points.append(values[::-1] if y_first else values)
        elif _NO_POINT.fullmatch(line):
            points.append([np.nan] * 2)
        elif not points and stated is None and (count := re.fullmatch(r"(?:n_points\s*:\s*)?(\d+)", line)):
            stated = int(count[1])
        elif not points and _TITLE.fullmatch(line) and any(map(_numbers, lines)):
            continue
        elif line and not line.startswith("version") and re.sub(r"\W", "", line.lower()) not in ("xy", "yx"):
            hint = ", or a header that names them" * (len(values) > 2)
            raise UnusableImage(f"landmarks {file.name}, line {number}: expected x and y{hint}")
    if stated not in (None, len(points)):
        raise UnusableImage(f"landmarks {file.name}: {len(points)} points, but it says {stated}")
    return without_markers(np.array(points).reshape(-1, 2)) - _origin(file)


def _are_fractions(points: np.ndarray, file: Path) -> bool:
    return not (abs(points + _origin(file)) > MAX_FRACTION).any()


def landmark_fractions(file: Path, size: tuple[int, int], corners: Corners | None = None) -> np.ndarray:
    """Read points on an image of this width and height, as fractions of it or of the box with these corners.

    Points of another image are refused.
    """
    points = read_landmarks(file)
    fractions = points + _origin(file) if _are_fractions(points, file) else (points + 0.5) / size
    if corners:
        fractions = (fractions * size - corners[:2]) / size_of(corners)
    outside = abs(fractions - 0.5).max(1) - 0.5  # a tight crop may cut off a little of the ear
    if (outside > 0.25).any() or (outside > 0.05).sum() > max(1, len(points) / 6):
        x, y = points[np.nanargmax(outside)] + _origin(file)
        box = "the box {} {} {} {} in ".format(*corners) if corners else ""
        raise UnusableImage(
            f"landmarks {file.name}: {x:g} {y:g} lies outside {box}the image of {size[0]} x {size[1]}; "
            "give them in its pixels, or as fractions of its size"
        )
    return fractions


def require_own_size(samples: Samples, files: Mapping[str, Path | None]) -> None:
    """Raise if a set's points are of smaller copies of its images: all then hug the top left corner."""
    found = []
    for row in () if samples.has_boxes else evenly_spaced(len(samples), CHECKED):
        file = files[samples.paths[row]]
        with suppress(UnusableImage):  # the stream lists it
            if file and not _are_fractions(points := read_landmarks(file), file):
                size = upright_size(samples.files[row])
                low, high = np.nanmin(points, 0), np.nanmax(points, 0)
                if (high > 0.6 * np.array(size)).any() or (low > high / 2).any():
                    return
                found.append((file, high, size))
    if len(found) > 1:
        file, (x, y), (width, height) = found[0]
        raise EarsweepError(
            f"{file}: these landmarks end at {x:g} {y:g} in an image of {width} x {height}, and the others "
            "checked are alike, so they seem to be for another image size. Give them in each image's own "
            "pixels, or as fractions of its size."
        )
