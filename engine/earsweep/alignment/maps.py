"""An ear's map from its mask, its landmarks, or their union or intersection, with fallbacks for bad ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from earsweep.alignment.geometry import (
    MIN_HULL_THICKNESS,
    ellipse,
    filled_hull,
    largest_part,
    stretch,
    thickness,
)
from earsweep.alignment.landmarks import landmark_fractions
from earsweep.alignment.mask_files import read_mask
from earsweep.core.size import Size, height_width
from earsweep.data.boxes import PixelBox
from earsweep.imaging.boxes import Corners, box_corners, size_of
from earsweep.imaging.image import UnusableImage


@dataclass(frozen=True)
class Maps:
    """Where each sample's map comes from. Both tables are keyed by the sample's path."""

    kind: str  # segmentation, landmark, union or intersection
    masks: Mapping[str, Path | None]
    landmarks: Mapping[str, Path | np.ndarray | None]  # an array holds fractions of the frame

    def only(self, paths: Sequence[str]) -> "Maps":
        """Return the maps of these samples, which are quick to send to another process."""
        masks = {path: self.masks[path] for path in paths if path in self.masks}
        landmarks = {path: self.landmarks[path] for path in paths if path in self.landmarks}
        return Maps(self.kind, masks, landmarks)

    def make(
        self, path: str, size: tuple[int, int], frame: Size, box: PixelBox | None = None
    ) -> tuple[np.ndarray, list[str]]:
        """Return the map at `frame` of an image of this width and height, and notes on any fallback.

        With a `box`, it is the map of that part. A bad file raises `UnusableImage`.
        """
        notes: list[str] = []
        parts, corners = {}, box_corners(box, size) if box else None
        if self.kind != "landmark":
            parts["mask"] = _mask_map(self.masks[path], size, corners, frame, notes)
        if self.kind != "segmentation":
            parts["landmark map"] = _landmark_map(self.landmarks[path], size, corners, frame, notes)

        valid = {name: region for name, region in parts.items() if thickness(region) >= MIN_HULL_THICKNESS}
        for name in (name for name in parts if name not in valid):
            fault = "has no inside" if parts[name].any() else "is empty"
            notes.append(f"the {name} {fault}: used the {next(iter(valid), 'ellipse')}")
        if len(valid) < 2:
            return next(iter(valid.values())) if valid else ellipse(*height_width(frame)[::-1]), notes

        mask, landmarks = valid.values()
        if self.kind == "intersection":
            if thickness(shared := largest_part(mask & landmarks)) >= MIN_HULL_THICKNESS:
                return shared, notes
            notes.append("the intersection is empty or has no inside: used the union")
        return largest_part(mask | landmarks), notes


def _in_box(mask: np.ndarray, file: Path, size: tuple[int, int], corners: Corners) -> np.ndarray:
    """Return the mask of a box, from that of the box or of the whole photograph. Its size tells which."""
    own, crop = mask.shape[::-1], size_of(corners)
    is_of_crop, is_of_photograph = own == crop, own == size
    if not (is_of_crop or is_of_photograph):
        is_of_crop, is_of_photograph = (abs(own[0] / own[1] * h / w - 1) < 0.02 for w, h in (crop, size))
        if is_of_crop == is_of_photograph:
            sizes = "{} x {}, the photograph {} x {} and the box {} x {}".format(*own, *size, *crop)
            raise UnusableImage(f"mask {file.name}: is {sizes}; save it at the size of one of those")
    if not is_of_photograph:
        return mask
    return np.asarray(Image.fromarray(mask if own == size else stretch(mask, *size) >= 0.5).crop(corners))


def _mask_map(
    file: Path | None, size: tuple[int, int], corners: Corners | None, frame: Size, notes: list[str]
) -> np.ndarray:
    if file is None:
        raise UnusableImage("no mask in the manifest")
    try:
        mask, note = read_mask(file)
    except UnusableImage as error:
        raise UnusableImage(f"mask {file.name}: {error}") from error
    if note:
        notes.append(note)
    if corners:
        mask = _in_box(mask, file, size, corners)
    elif mask.shape[::-1] != size:
        sizes = "the mask is {} x {} and the image {} x {}".format(*mask.shape[::-1], *size)
        aspect = size[0] / size[1]
        if abs(aspect - 1) > 0.05 and abs(mask.shape[0] / mask.shape[1] / aspect - 1) < 0.01:
            raise UnusableImage(f"mask {file.name}: {sizes}, so it lies on its side; turn it upright")
        notes.append(f"{sizes}: stretched")
    return largest_part(stretch(mask, *height_width(frame)[::-1]) >= 0.5)


def _landmark_map(
    source: Path | np.ndarray | None,
    size: tuple[int, int],
    corners: Corners | None,
    frame: Size,
    notes: list[str],
) -> np.ndarray:
    if source is None:
        raise UnusableImage("no landmarks in the manifest")
    fractions = landmark_fractions(source, size, corners) if isinstance(source, Path) else source
    found = fractions[np.isfinite(fractions).all(1)]
    if missing := len(fractions) - len(found):
        notes.append(f"{missing} of {len(fractions)} landmarks are missing: used the others")
    shape = height_width(frame)
    scale = np.array(shape[::-1], fractions.dtype)
    return filled_hull(found * scale - 0.5, shape)
