"""An ear's map from its mask, its landmarks, or their union or intersection, with fallbacks for bad ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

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

    def make(self, path: str, size: tuple[int, int], frame: Size) -> tuple[np.ndarray, list[str]]:
        """Return the map at `frame` of an image of this width and height, and notes on any fallback.

        A bad file raises `UnusableImage`.
        """
        notes: list[str] = []
        parts = {}
        if self.kind != "landmark":
            parts["mask"] = _mask_map(self.masks[path], size, frame, notes)
        if self.kind != "segmentation":
            parts["landmark map"] = _landmark_map(self.landmarks[path], size, frame, notes)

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
        sizes = "the mask is {} x {} and the image {} x {}".format(*mask.shape[::-1], *size)
        aspect = size[0] / size[1]
        if abs(aspect - 1) > 0.05 and abs(mask.shape[0] / mask.shape[1] / aspect - 1) < 0.01:
            raise UnusableImage(f"mask {file.name}: {sizes}, so it lies on its side; turn it upright")
        notes.append(f"{sizes}: stretched")
    return largest_part(stretch(mask, *height_width(frame)[::-1]) >= 0.5)


def _landmark_map(
    source: Path | np.ndarray | None, size: tuple[int, int], frame: Size, notes: list[str]
) -> np.ndarray:
    if source is None:
        raise UnusableImage("no landmarks in the manifest")
    fractions = landmark_fractions(source, size) if isinstance(source, Path) else source
    found = fractions[np.isfinite(fractions).all(1)]
    if missing := len(fractions) - len(found):
        notes.append(f"{missing} of {len(fractions)} landmarks are missing: used the others")
    shape = height_width(frame)
    scale = np.array(shape[::-1], fractions.dtype)
    return filled_hull(found * scale - 0.5, shape)
