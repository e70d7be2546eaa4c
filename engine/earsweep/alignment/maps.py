"""An ear's map from its mask, its landmarks, or their union or intersection, with fallbacks for bad ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ImageOps

from earsweep.alignment.geometry import (
    MIN_HULL_THICKNESS,
    ellipse,
    filled_hull,
    largest_part,
    stretch,
    thickness,
)
from earsweep.alignment.landmarks import read_landmarks
from earsweep.core.size import Size, height_width
from earsweep.imaging.image import UnusableImage, opened_image
from earsweep.store.pictures import FALLBACK_KEY


def read_mask(file: Path) -> tuple[np.ndarray, str]:
    """Read a mask, in which any value but zero is ear, and the note that `segment` left on a fallback."""
    with opened_image(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        values, note = np.atleast_3d(np.asarray(image)), image.info.get(FALLBACK_KEY, "")
        if image.format == "JPEG":  # compression leaves ripples around the edge
            return values.max(2) > values.max() / 2, note
        if image.mode == "P":  # an index is a label, unless the palette paints the background black
            painted = np.asarray(image.convert("RGBA"))[..., :3].max(2) > 0
            return painted if not painted.all() else values[..., 0] != 0, note
        if image.mode in ("LA", "RGBA"):
            values = values[..., -1:] if np.ptp(values[..., -1]) else values[..., :-1]
        return (values != 0).max(2), note


@dataclass(frozen=True)
class Maps:
    """Where each sample's map comes from. Both tables are keyed by the sample's path."""

    kind: str  # segmentation, landmark, union or intersection
    masks: Mapping[str, Path | None]
    landmarks: Mapping[str, Path | np.ndarray | None]  # an array holds fractions of the frame

    def only(self, paths: Sequence[str]) -> "Maps":
        """Return the maps of these samples, which are quick to send to another process."""
        masks = {path: self.masks[path] for path in paths if path in self.masks}
        return Maps(
            self.kind, masks, {path: self.landmarks[path] for path in paths if path in self.landmarks}
        )

    def make(self, path: str, size: tuple[int, int], frame: Size) -> tuple[np.ndarray, list[str]]:
        """Return the map at `frame` of an image of this width and height, and notes on any fallback.

        A bad file raises `UnusableImage`.
        """
        notes: list[str] = []
        parts = {}
        if self.kind != "landmark":
            parts["mask"] = _mask_map(self.masks[path], size, frame, notes)
        if self.kind != "segmentation":
            parts["landmark map"] = _landmark_map(self.landmarks[path], size, frame)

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


def _mask_map(file: Path | None, size: tuple[int, int], frame: Size, notes: list[str]) -> np.ndarray:
    if file is None:
        raise UnusableImage("no mask in the manifest")
    try:
        mask, note = read_mask(file)
    except UnusableImage as error:
        raise UnusableImage(f"mask {file.name}: {error}") from error
    if note:
        notes.append(note)
    if mask.shape[::-1] != size:
        notes.append("the mask is {} x {} and the image {} x {}: stretched".format(*mask.shape[::-1], *size))
    return largest_part(stretch(mask, *height_width(frame)[::-1]) >= 0.5)


def _landmark_map(source: Path | np.ndarray | None, size: tuple[int, int], frame: Size) -> np.ndarray:
    if source is None:
        raise UnusableImage("no landmarks in the manifest")
    fractions = (read_landmarks(source) + 0.5) / size if isinstance(source, Path) else source
    shape = height_width(frame)
    scale = np.array(shape[::-1], fractions.dtype)
    return filled_hull(fractions[np.isfinite(fractions).all(1)] * scale - 0.5, shape)
