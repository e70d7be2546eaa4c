"""Read one file as an upright 8-bit RGB image. This is the reference that every decoder must match."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from earsweep.core.errors import EarsweepError, first_line, missing_extra
from earsweep.core.limits import MAX_PIXELS
from earsweep.data.files import Content, File, read_file
from earsweep.data.suffixes import HEIF_SUFFIXES, NOT_PICTURES, RAW_SUFFIXES
from earsweep.imaging.depth import MAX_BITS, deep_values, is_deep
from earsweep.imaging.pillow_flags import PillowDefaults

Source = File | Content | Image.Image  # the last is an image that a caller holds in memory

_RAW = "a camera's raw file; develop it to TIFF, PNG or JPEG"
_GREY_STEPS = {"L;2": 85, "L;4": 17}  # of a PNG's levels, by its raw mode

# Pillow warns from 89 million pixels on. The limit that counts here is MAX_PIXELS.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnusableImage(Exception):
    """An image that cannot be decoded. The message is the reason that `skipped.csv` gives."""


@cache
def readable_formats() -> tuple[str, ...]:
    """Return the names of the Pillow formats that are read, with HEIF if its extra is installed."""
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    # A format with no signature to check has to parse the file, so those are tried last.
    names = sorted(Image.OPEN, key=lambda name: Image.OPEN[name][1] is None)
    return tuple(name for name in names if name not in NOT_PICTURES)


def read_image(source: Source, bit_depth: int | None = None) -> Image.Image:
    """Decode to upright RGB, in which transparent pixels are black, or raise `UnusableImage`.

    `bit_depth` is the number of bits in use in a 16-bit image. It has no effect on other images.
    """
    with opened_image(source) as image:
        if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
            raise UnusableImage("32-bit or signed pixels have no fixed range; save it with 8 or 16 bits")
        bits = bit_depth if is_deep(image) else None
        _scale_transparent_colour(image)
        # `convert` would clip 16-bit grey to white.
        scaled = _eight_bits(deep_values(image), bits) if bits or image.mode.startswith("I") else None
        upright = ImageOps.exif_transpose(image)
        alpha = _alpha(upright)
        if scaled is not None:
            upright = scaled
        upright.info.clear()  # neither transparency nor orientation may be applied a second time
        colours = upright if upright.mode == "RGB" else upright.convert("RGB")
        if alpha is None or alpha.getbbox() is None:  # an alpha of zero everywhere is an unused channel
            return colours
        return Image.composite(colours, Image.new("RGB", colours.size), alpha)


def _eight_bits(values: np.ndarray, bit_depth: int | None) -> Image.Image:
    white = 2 ** (bit_depth or MAX_BITS) - 1
    if (peak := int(values.max())) > white:
        raise UnusableImage(f"holds values up to {peak}, and --bit-depth {bit_depth} ends at {white}")
    return Image.fromarray(np.rint(values / (white / 255)).astype(np.uint8))


def _scale_transparent_colour(image: Image.Image) -> None:
    """Scale a PNG's transparent colour to 8 bits before loading. Pillow scales only its pixels."""
    if "transparency" in image.info and (png := getattr(image, "png", None)):
        key = image.info["transparency"]
        if step := _GREY_STEPS.get(png.im_rawmode):
            image.info["transparency"] = key % (255 // step + 1) * step  # a scaled level stays as it is
        elif png.im_rawmode == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in key)


def _alpha(image: Image.Image) -> Image.Image | None:
    """Return the opacity that an alpha channel, a palette or a transparent colour gives, or None."""
    if not image.has_transparency_data:
        return None
    if image.mode.startswith("I"):
        return Image.fromarray(np.asarray(image) != image.info["transparency"])
    return image.convert("RGBA").getchannel("A")


def deep_peak(source: Source) -> int:
    """Return the highest value of a 16-bit image, or 0 for any other."""
    with opened_image(source) as image:
        return int(deep_values(image).max()) if is_deep(image) else 0


def size_when_upright(image: Image.Image) -> tuple[int, int]:
    """Return an open image's width and height after its EXIF orientation is applied."""
    # Pillow's TIFF reader has already swapped width and height.
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size[::-1] if turned else image.size


def upright_size(source: Source) -> tuple[int, int]:
    """Return the width and height that `read_image` would give."""
    with opened_image(source) as image:
        return size_when_upright(image)


@contextmanager
def opened_image(source: Source) -> Iterator[Image.Image]:
    """Open an image. Any error in the file, even one raised inside the block, becomes `UnusableImage`."""
    try:
        with (
            PillowDefaults(),
            nullcontext(source) if isinstance(source, Image.Image) else _open(source) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if not image.width * image.height:
                raise UnusableImage("has no pixels")
            if _is_raw(image):
                raise UnusableImage(_RAW)
            yield image
    except (UnusableImage, MemoryError, EarsweepError):  # the last two are not the file's fault
        raise
    except Image.DecompressionBombError as error:
        raise UnusableImage(f"larger than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's readers raise many kinds on a damaged file
        raise UnusableImage(getattr(error, "strerror", None) or f"damaged: {first_line(error)}") from error


@contextmanager
def _open(source: File | Content) -> Iterator[Image.Image]:
    content = source if isinstance(source, Content) else read_file(source)
    suffix = "." + content.name.rpartition(".")[2].lower()
    if content.problem:
        raise UnusableImage(content.problem)
    if suffix in RAW_SUFFIXES:  # most are TIFFs, of which Pillow would read the thumbnail
        raise UnusableImage(_RAW)
    try:
        with Image.open(io.BytesIO(content.data), formats=readable_formats()) as image:
            yield image
    except UnidentifiedImageError as error:
        raise UnusableImage(_why_unidentified(suffix) if content.data else "empty file") from error


def _why_unidentified(suffix: str) -> str:
    if suffix in HEIF_SUFFIXES and "HEIF" not in readable_formats():
        return str(missing_extra("pillow-heif, which reads HEIC,", "heic"))
    if Image.EXTENSION.get(suffix) in (*readable_formats(), "MPO"):
        return "not an image"
    return "not an image in a format that is read; convert it to PNG"


def _is_raw(image: Image.Image) -> bool:
    """Recognise a raw file under a TIFF's name: a DNG, or a thumbnail with the picture in a sub-directory."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    tags, known = image.tag_v2, ExifTags.Base
    return known.DNGVersion in tags or (tags.get(known.NewSubfileType) == 1 and known.SubIFDs in tags)
