"""Read a mask in any of the forms in which segmentation and painting tools save one."""

from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from earsweep.core.errors import EarsweepError
from earsweep.imaging.depth import deep_values, is_deep
from earsweep.imaging.image import UnusableImage, opened_image
from earsweep.store.pictures import FALLBACK_KEY

# In order of preference, where an image has several.
MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".gif", ".pgm", ".pbm", ".ppm", ".webp", ".jpg", ".jpeg")
MAX_LABELS = 32
MAX_HALF_TONES = 0.4  # of the frame: a soft edge has fewer, and a photograph more

_NEIGHBOURS = np.ones((3, 3), np.uint8)


def read_mask(file: Path) -> tuple[np.ndarray, str]:
    """Read a mask as a bool array that is true on the ear, and a note if it is a fallback."""
    with opened_image(file) as image:
        values, note = _channels(image), image.info.get(FALLBACK_KEY, "")
    background = _background(values)
    if values.shape[2] == 1 and values.dtype == np.uint8:  # the usual mask, of two values, takes few passes
        marked = values[..., 0] != background[0].astype(np.uint8)
        if len(ear := values[..., 0][marked]) and ear.min() == ear.max():
            return marked, note
    contrast = np.abs(values - background).max(2)
    if not contrast.any():
        is_full = bool(values.any())
        return np.full(contrast.shape, is_full), "the mask has one value: used the whole frame" * is_full
    return _ear(contrast / contrast.max()), note


def require_an_ear(files: Iterable[Path | None]) -> None:
    """Raise if every mask of a set is empty, since each image would get the fallback."""
    empty = []
    for file in filter(None, files):
        try:
            if read_mask(file)[0].any():
                return
            empty.append(file)
        except UnusableImage:  # the stream lists it
            return
    if len(empty) > 1:
        raise EarsweepError(f"{empty[0]}: is empty, as are all the other masks. Save the ear white on black.")


def _channels(image: Image.Image) -> np.ndarray:
    """Return the upright [H, W, C] values that hold the mask: its opacity, or else its colours."""
    if image.mode == "RGB" and is_deep(image):
        return deep_values(image)
    ImageOps.exif_transpose(image, in_place=True)
    values = np.atleast_3d(np.asarray(image))
    if image.mode in ("P", "PA", "LA", "RGBA"):
        painted = np.asarray(image.convert("RGBA"))
        colours, alpha = painted[..., :3], painted[..., 3:]
        if alpha.min() < alpha.max() / 2:
            values = alpha
        elif image.mode != "P" or (colours != colours[0, 0]).any():  # else only the indices differ
            values = colours
    if image.mode == "1":
        return values.astype(np.uint8)
    return np.nan_to_num(values) if image.mode == "F" else values


def _background(values: np.ndarray) -> np.ndarray:
    """Return the darkest corner's colour, unless a dark ear reaches from the centre into that corner."""
    corners = values[[0, 0, -1, -1], [0, -1, 0, -1]].astype(np.float32)
    darkest, second = corners[corners.sum(1).argsort()[:2]]
    centre = values[values.shape[0] // 2, values.shape[1] // 2]
    return second if 2 * abs(centre - darkest).max() < abs(second - darkest).max() else darkest


def _ear(contrast: np.ndarray) -> np.ndarray:
    """Find the ear in the [H, W] differences from the background, of which the largest is 1."""
    marked, strong = contrast > 0, contrast >= 0.5
    faint = marked & ~strong
    if not faint.any():
        return strong
    lowest, highest = cv2.erode(contrast, _NEIGHBOURS), cv2.dilate(contrast, _NEIGHBOURS)
    # A label fills an area, whereas a soft edge and a JPEG's ripples change from pixel to pixel.
    has_labels = (lowest == highest)[faint].mean() > 0.5 and len(np.unique(contrast)) <= MAX_LABELS
    # A picture that was cut out begins abruptly on a flat ground, and has no plateau.
    is_cut_out = (
        (highest == 0).mean() > 0.02
        and np.median(contrast[marked & (lowest == 0)]) > 0.1
        and np.median(contrast[marked]) < 0.9
    )
    if has_labels or is_cut_out:
        return marked
    if ((contrast > 0.1) & (contrast < 0.8)).mean() > MAX_HALF_TONES:
        raise UnusableImage("has no plain background, like a photograph; save the ear white on black")
    return strong
