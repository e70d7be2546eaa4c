"""The periocular crop: a square of 7.6 radii around the centre of the sclera circle."""

from collections.abc import Collection
from math import isfinite

import torch

from earsweep.alignment.base import Alignment
from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size
from earsweep.data.samples import Samples
from earsweep.imaging.decoder import Box, map_usable
from earsweep.imaging.image import UnusableImage, upright_size
from earsweep.imaging.pixels import Pixels, Reader, require_usable
from earsweep.settings.shared import AlignSettings
from earsweep.store.fingerprint import fingerprint

RADII = 7.6
COLUMNS = ("x", "y", "radius", "corner_distance")
MAX_OVERHANG = 4  # a crop of this many times the image's longer side is a mistake in the units


class EyeCrop(Alignment):
    """`--align eye`: crops a square around the eye that the manifest locates, and stretches it to size."""

    def __init__(self, settings: AlignSettings, samples: Samples, device: torch.device) -> None:
        super().__init__(settings, samples, device)
        for name in ("x", "y", "corner_distance" if "corner_distance" in samples.columns else "radius"):
            if not any(samples.column(name)):
                raise EarsweepError(f"{samples.source}: --align eye needs `{name}`, and no sample has one.")
        self._ratio = settings.eye_ratio
        positions = fingerprint(samples.columns.get(name) for name in COLUMNS)
        self.identity = {"eye_ratio": self._ratio, "eye_positions_fingerprint": positions}
        self.default_orient = "labels" if "side" in samples.columns else "none"

    def pixels(self, samples: Samples, size: Size, mirrored: Collection[str], reader: Reader) -> Pixels:
        unusable: dict[int, str] = {}
        found = map_usable(lambda row: eye_box(samples, row, self._ratio), range(len(samples)), unusable)
        boxes = {samples.paths[row]: box for row, box in found.items()}
        return reader.decode(require_usable(samples, unusable, reader.strict), size, mirrored, boxes)


def eye_box(samples: Samples, row: int, ratio: float) -> Box:
    """Return a sample's crop as left, top, right and bottom, in fractions of the image.

    `ratio` turns the distance between the eye's corners into a radius, where none is given.
    """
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
