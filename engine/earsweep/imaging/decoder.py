"""The decoder interface, and the Pillow decoder."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from earsweep.core.size import Size, height_width
from earsweep.imaging.image import Source, UnusableImage, read_image

# Left, top, right and bottom, as fractions of the upright image. Beyond the image, its border repeats.
Box = tuple[float, float, float, float]
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)

T = TypeVar("T")


@dataclass(frozen=True)
class Decoded:
    pixels: Tensor  # [B, H, W, 3] uint8, on any device; an unusable file's row is undefined
    unusable: dict[int, str]  # row -> reason


class Decoder(Protocol):
    """Turns up to `tuning.DECODE_BATCH` files into upright RGB pixels: cropped, resized, then mirrored."""

    name: str
    size: Size
    bit_depth: int | None

    def decode(
        self, files: Sequence[Source], mirror: Sequence[bool], boxes: Sequence[Box] = ()
    ) -> Decoded: ...
    def resized(self, size: Size) -> "Decoder":
        """Return the same decoder for another size, without repeating its setup."""


def map_usable(work: Callable[[int], T], rows: Sequence[int], unusable: dict[int, str]) -> dict[int, T]:
    """Run `work` on each row in threads. A row that raises `UnusableImage` is added to `unusable`."""

    def attempt(row: int) -> list[T]:
        try:
            return [work(row)]
        except UnusableImage as error:
            unusable[row] = str(error)
            return []

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return {row: done[0] for row, done in zip(rows, pool.map(attempt, rows), strict=True) if done}


@dataclass
class PillowDecoder:
    """Decodes on a thread pool, which scales because Pillow releases the GIL to decode and resize."""

    size: Size
    bit_depth: int | None = None
    name = "pillow"

    def resized(self, size: Size) -> "PillowDecoder":
        return PillowDecoder(size, self.bit_depth)

    def decode(self, files: Sequence[Source], mirror: Sequence[bool], boxes: Sequence[Box] = ()) -> Decoded:
        pixels = np.zeros((len(files), *height_width(self.size), 3), np.uint8)
        unusable: dict[int, str] = {}

        def decode_one(row: int) -> None:
            image = _stretched(
                read_image(files[row], self.bit_depth), boxes[row] if boxes else WHOLE, self.size
            )
            pixels[row] = np.asarray(ImageOps.mirror(image) if mirror[row] else image)

        map_usable(decode_one, range(len(files)), unusable)
        return Decoded(torch.from_numpy(pixels), unusable)


def _stretched(image: Image.Image, box: Box, size: Size) -> Image.Image:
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
