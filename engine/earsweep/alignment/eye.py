"""The periocular crop: a square of 7.6 radii around the centre of the sclera circle."""

from math import isfinite

from earsweep.core.errors import EarsweepError
from earsweep.data.samples import Samples
from earsweep.imaging.decoder import Box
from earsweep.imaging.image import UnusableImage, upright_size

RADII = 7.6
COLUMNS = ("x", "y", "radius", "corner_distance")
MAX_OVERHANG = 4  # a crop of this many times the image's longer side is a mistake in the units


def require_eye_columns(samples: Samples) -> None:
    for name in ("x", "y", "corner_distance" if "corner_distance" in samples.columns else "radius"):
        if not any(samples.column(name)):
            raise EarsweepError(f"{samples.source}: --align eye needs `{name}`, and no sample has one.")


def eye_box(samples: Samples, row: int, ratio: float) -> Box:
    """`ratio` turns the distance between the eye's corners into a radius, where none is given."""
    cells = {name: samples.columns[name][row] for name in COLUMNS if name in samples.columns}

    def number(name: str) -> float:
        try:
            if isfinite(value := float(cells.get(name, "").replace(",", "."))):
                return value
        except ValueError:
            pass
        raise UnusableImage(f"`{name}` of the eye is {'no number' if cells.get(name) else 'missing'}")

    x, y = number("x") + 0.5, number("y") + 0.5
    derived = cells.get("corner_distance") and not cells.get("radius")
    half = RADII / 2 * (number("corner_distance") * ratio if derived else number("radius"))
    width, height = upright_size(samples.files[row])
    if not (0 <= x <= width and 0 <= y <= height):
        raise UnusableImage(f"the eye's centre lies outside the {width} x {height} image")
    if not RADII / 2 <= half <= MAX_OVERHANG * max(width, height) / 2:
        raise UnusableImage("the eye's radius is under a pixel, or larger than the image")
    return (x - half) / width, (y - half) / height, (x + half) / width, (y + half) / height
