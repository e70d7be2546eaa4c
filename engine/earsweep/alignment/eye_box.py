"""The square that `--align eye` crops. Readers compute it, so this module imports no torch."""

from collections.abc import Mapping
from contextlib import suppress
from math import isfinite

from earsweep.imaging.boxes import Corners, size_of
from earsweep.imaging.image import UnusableImage
from earsweep.imaging.readers import Box

RADII = 7.6
MAX_OVERHANG = 4  # a crop of this many times the image's longer side is a mistake in the units


def eye_box(cells: Mapping[str, str], ratio: float, corners: Corners) -> Box:
    """Return the crop that a manifest's cells give, as left, top, right and bottom in fractions of the image.

    `ratio` turns the distance between the eye's corners into a radius, where none is given. `corners` say
    where the image lies in the photograph, in whose pixels the cells are.
    """

    def number(name: str) -> float:
        with suppress(ValueError):
            if isfinite(value := float(cells.get(name, "").replace(",", "."))):
                return value
        raise UnusableImage(f"`{name}` of the eye is {'no number' if cells.get(name) else 'missing'}")

    width, height = size_of(corners)
    x, y = number("x") + 0.5 - corners[0], number("y") + 0.5 - corners[1]
    derived = cells.get("corner_distance") and not cells.get("radius")
    half = RADII / 2 * (number("corner_distance") * ratio if derived else number("radius"))
    if not (0 <= x <= width and 0 <= y <= height):
        raise UnusableImage(f"the eye's centre lies outside the {width} x {height} image")
    if not RADII / 2 <= half <= MAX_OVERHANG * max(width, height) / 2:
        raise UnusableImage("the eye's radius is under a pixel, or larger than the image")
    return (x - half) / width, (y - half) / height, (x + half) / width, (y + half) / height
