"""The square that `--align eye` crops. Readers compute it, so this module imports no torch."""

from collections.abc import Mapping
from contextlib import suppress
from math import isfinite

from earsweep.imaging.image import UnusableImage
from earsweep.imaging.readers import Box

RADII = 7.6
MAX_OVERHANG = 4  # a crop of this many times the image's longer side is a mistake in the units


def eye_box(cells: Mapping[str, str], ratio: float, width: int, height: int) -> Box:
    """Return the crop that a manifest's cells give, as left, top, right and bottom in fractions of the image.

    `ratio` turns the distance between the eye's corners into a radius, where none is given.
    """

    def number(name: str) -> float:
        with suppress(ValueError):
            if isfinite(value := float(cells.get(name, "").replace(",", "."))):
                return value
        raise UnusableImage(f"`{name}` of the eye is {'no number' if cells.get(name) else 'missing'}")

    x, y = number("x") + 0.5, number("y") + 0.5
    derived = cells.get("corner_distance") and not cells.get("radius")
    half = RADII / 2 * (number("corner_distance") * ratio if derived else number("radius"))
    if not (0 <= x <= width and 0 <= y <= height):
        raise UnusableImage(f"the eye's centre lies outside the {width} x {height} image")
    if not RADII / 2 <= half <= MAX_OVERHANG * max(width, height) / 2:
        raise UnusableImage("the eye's radius is under a pixel, or larger than the image")
    return (x - half) / width, (y - half) / height, (x + half) / width, (y + half) / height
