"""Read one file as an upright 8-bit RGB image. This is the reference that every decoder must match."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from earsweep.core.errors import first_line
from earsweep.core.limits import MAX_IMAGE_BYTES, MAX_PIXELS, size_error

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")

# Pillow warns from 89 million pixels on. The limit that counts here is MAX_PIXELS.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnusableImage(Exception):
    """An image that cannot be decoded. The message is the reason that `skipped.csv` gives."""


def read_image(file: Path) -> Image.Image:
    """Decode a file to RGB and apply its EXIF orientation, or raise `UnusableImage`."""
    with opened_image(file) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)


def size_when_upright(image: Image.Image) -> tuple[int, int]:
    """Return an open image's width and height after its EXIF orientation is applied."""
    # Pillow's TIFF reader has already swapped width and height.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size[::-1] if turned else image.size


def upright_size(file: Path) -> tuple[int, int]:
    """Return the width and height that `read_image` would give."""
    with opened_image(file) as image:
        return size_when_upright(image)


@contextmanager
def opened_image(file: Path) -> Iterator[Image.Image]:
    """Open an image. Any error in the file, even one raised inside the block, becomes `UnusableImage`."""
    try:
        if reason := size_error(file, MAX_IMAGE_BYTES):
            raise UnusableImage(reason)
        with Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except (UnusableImage, MemoryError):  # a lack of memory is not the file's fault
        raise
    except Image.DecompressionBombError as error:
        raise UnusableImage(f"larger than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnusableImage("not an image" if file.stat().st_size else "empty file") from error
    except Exception as error:  # Pillow's readers raise many kinds on a damaged file
        raise UnusableImage(getattr(error, "strerror", None) or f"damaged: {first_line(error)}") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise UnusableImage("32-bit or signed pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    image.info.pop("transparency", None)  # alpha is dropped, not blended
    return image.convert("RGB")
