"""What a reader does with a few files: read each once, digest it, check it, and prepare it for a decoder.

It imports no torch, so that a reader process starts quickly and stays small.
"""

import io
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from earsweep.core.size import Size, height_width
from earsweep.data.boxes import PixelBox
from earsweep.data.files import Content, Files, read_file, read_files
from earsweep.imaging.boxes import Corners, box_corners, read_crop, size_of
from earsweep.imaging.depth import is_deep
from earsweep.imaging.image import (
    Source,
    UnusableImage,
    deep_peak,
    opened_image,
    read_image,
    size_when_upright,
)

# Left, top, right and bottom, as fractions of the upright image. Beyond the image, its border repeats.
Box = tuple[float, float, float, float]
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)
Crop = Callable[[Corners], Box]  # from where the image lies in its file; it may raise `UnusableImage`

MAX_DALI_PIXELS = 4_000_000  # DALI holds whole batches at full size, so Pillow shrinks larger images
READ_AT_ONCE = 8  # files that a reader holds before it prepares them, so that it can time the two apart
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "BMP": b""}


class View(NamedTuple):
    """One form in which images are wanted: whole or cropped, and stretched to a size."""

    size: Size
    is_cropped: bool = False


class Task(NamedTuple):
    """A reader's share of a batch."""

    files: Sequence[Source]
    crops: Sequence[Crop]  # one per file, if a view is cropped
    views: Sequence[View]
    bit_depth: int | None
    for_dali: bool
    boxes: Sequence[PixelBox | None] = ()  # one per file, if any has one; it applies before all else


class Encoded(NamedTuple):
    """Files for DALI to decode, and how to resize them."""

    data: np.ndarray  # uint8, one file after the other
    ends: list[int]  # of each file in `data`
    geometry: np.ndarray  # [N, 6, 2] fp32, y first: see `_geometry`


@dataclass
class Loaded:
    """The result of a `Task`. The last two fields leave out the unusable files."""

    digests: list[str] = field(default_factory=list)
    unusable: dict[int, str] = field(default_factory=dict)  # index in the task -> reason
    peaks: dict[int, int] = field(default_factory=dict)  # index -> `deep_peak`, if no depth is given
    converted: int = 0  # files that Pillow decoded for DALI
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    sizes: list[tuple[int, int]] = field(default_factory=list)  # upright width and height, of whole files
    images: dict[View, np.ndarray | Encoded] = field(default_factory=dict)  # an array is [N, H, W, 3]


def stretched(image: Image.Image, box: Box, size: Size) -> Image.Image:
    """Crop to the box, repeating the border where the box leaves the image, and resize."""
    height, width = height_width(size)
    if box == WHOLE:
        return image.resize((width, height), Image.Resampling.BILINEAR)
    corners = np.reshape(box, (2, 2)) * image.size
    before, after = np.ceil(np.maximum([-corners[0], corners[1] - image.size], 0)).astype(int)
    if before.any() or after.any():
        padding = ((before[1], after[1]), (before[0], after[0]), (0, 0))
        image = Image.fromarray(np.pad(np.asarray(image), padding, "edge"))
    box_in_pixels = tuple((corners + before).ravel().tolist())
    return image.resize((width, height), Image.Resampling.BILINEAR, box_in_pixels)


def _suits_dali(image: Image.Image, data: bytes) -> bool:
    """Tell whether DALI reads a file as Pillow does. It pads a truncated JPEG with grey, in silence."""
    is_plain = image.mode in ("RGB", "L") and not (image.has_transparency_data or is_deep(image))
    return is_plain and image.format in _ENDINGS and data.endswith(_ENDINGS[image.format or ""])


def _geometry(corners: Corners, box: Box, size: Size) -> tuple[tuple[float, ...], ...]:
    """Return the crop's corners, the size after each resize, and the origin and size of the sample's box."""
    # Pillow resizes one axis, rounds to 8 bits, then the other; rows first if they shrink twice as much.
    # The rounding is enough to move an EER by 0.003, so it is repeated here.
    (width, height), (rows, columns) = size_of(corners), height_width(size)
    halfway = (rows, width) if height - rows > max(0, 2 * (width - columns)) else (height, columns)
    resizes = halfway if box == WHOLE else (rows, columns), (rows, columns)
    return box[1::-1], box[:1:-1], *resizes, corners[1::-1], (height, width)


def _as_bmp(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def _prepare(source: Content | Image.Image, index: int, task: Task, loaded: Loaded) -> list:
    """Return one image in each view: as pixels, or for DALI as a file with its geometry."""
    crop = task.crops[index] if task.crops else None
    with opened_image(source) as header:
        deep = is_deep(header)
        data = source.data if isinstance(source, Content) and _suits_dali(header, source.data) else None
        upright = size_when_upright(header)  # last, since it loads a PNG's pixels, and so hides their depth
    own_box = task.boxes[index] if task.boxes else None
    corners = box_corners(own_box, upright)
    boxes = [crop(corners) if crop and view.is_cropped else WHOLE for view in task.views]
    is_small = upright[0] * upright[1] <= MAX_DALI_PIXELS
    is_inside = min(corners) >= 0 and corners[2] <= upright[0] and corners[3] <= upright[1]
    fits = is_small and is_inside and all(min(box) >= 0 and max(box) <= 1 for box in boxes)
    views = [(box, view.size) for box, view in zip(boxes, task.views, strict=True)]
    prepared: list
    if task.for_dali and fits:
        # DALI still resizes what Pillow decodes, so that the pixels do not depend on the format.
        file = data or _as_bmp(read_image(source, task.bit_depth))
        prepared = [(file, _geometry(corners, *view)) for view in views]
    else:
        image = read_crop(source, own_box, task.bit_depth)
        resized = [stretched(image, *view) for view in views]
        prepared = [
            (_as_bmp(each), _geometry((0, 0, *each.size), WHOLE, size)) if task.for_dali else np.asarray(each)
            for each, (_, size) in zip(resized, views, strict=True)
        ]
    if deep and not task.bit_depth and (peak := deep_peak(source)):
        loaded.peaks[index] = peak
    loaded.converted += task.for_dali and not (data and fits)
    loaded.sizes.append(upright)
    return prepared


def _joined(prepared: Sequence[tuple[bytes, tuple]]) -> Encoded:
    files, geometry = zip(*prepared, strict=True)
    ends = np.cumsum([len(file) for file in files]).tolist()
    return Encoded(np.frombuffer(bytearray().join(files), np.uint8), ends, np.array(geometry, np.float32))


def load(task: Task) -> Loaded:
    """Read a task's files. Each is decoded here, or else checked and left to DALI."""
    loaded, prepared = Loaded(), []
    given = read_files(task.files) if isinstance(task.files, Files) else task.files
    contents = (each if isinstance(each, Content | Image.Image) else read_file(each) for each in given)
    for first in range(0, len(task.files), READ_AT_ONCE):
        start, converted = time.perf_counter(), loaded.converted
        sources = [*islice(contents, READ_AT_ONCE)]
        loaded.digests += [source.digest if isinstance(source, Content) else "" for source in sources]
        read = time.perf_counter()
        for index, source in enumerate(sources, first):
            try:
                prepared.append(_prepare(source, index, task, loaded))
            except UnusableImage as error:
                loaded.unusable[index] = str(error)
        done = time.perf_counter()
        if task.for_dali and loaded.converted == converted:  # it has only checked headers
            read = done
        loaded.read_seconds += read - start
        loaded.decode_seconds += done - read
        sources.clear()
    for view, images in zip(task.views, zip(*prepared, strict=True), strict=False):
        loaded.images[view] = _joined(images) if task.for_dali else np.stack(images)
    return loaded
