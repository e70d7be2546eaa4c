"""Images with 16 bits per value, of which a sensor may use fewer."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageFile, ImageOps

from earsweep.core.errors import EarsweepError

MAX_BITS = 16
DIM = 2**14  # an image that stays below it may be a 14-bit sensor's
DARK = 2**12


def is_deep(image: Image.Image) -> bool:
    """Tell whether an image stores 16 bits per value. Ask before its pixels are loaded."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0].args if tiles else ""
    if image.format == "PPM":  # under any other maximum than 65535, Pillow scales by the one in the header
        return arguments[-1] == 65535 if isinstance(arguments, tuple) else image.mode == "I"
    if image.mode in ("RGB", "RGBA"):
        return image.format in ("PNG", "TIFF") and ";16" in str(arguments)
    return image.mode.startswith("I;16")


def deep_values(image: Image.Image) -> np.ndarray:
    """Return an image's upright 16-bit values: [H, W] if grey, else [H, W, 3] RGB."""
    if image.mode.startswith("I"):
        return np.asarray(ImageOps.exif_transpose(image))
    import cv2  # Pillow keeps only the upper 8 bits of a colour

    assert isinstance(image, ImageFile.ImageFile) and image.fp
    image.fp.seek(0)
    values = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if values is None:
        raise ValueError("its 16-bit colours cannot be decoded")
    return values[..., ::-1]


def require_full_range(peaks: Mapping[str, int]) -> None:
    """Raise if a set's 16-bit images, whose highest values these are by name, seem to use fewer bits.

    A few may just be dark. Most being dim, or many being nearly black, takes a sensor with fewer bits.
    """
    dim, dark = ({name: peak for name, peak in peaks.items() if peak < limit} for limit in (DIM, DARK))
    if found := dim if len(dim) > len(peaks) / 2 else dark if len(dark) > max(1, len(peaks) / 10) else {}:
        peak = max(found.values())
        bits = next(bits for bits in (8, 10, 12, 14) if peak < 2**bits)
        remedy = f"add --bit-depth {bits}" if 10 * len(found) > 9 * len(peaks) else "scale them to 16"
        raise EarsweepError(
            f"{next(iter(found))}: would be read as nearly black. {len(found)} of the {len(peaks)} 16-bit "
            f"images checked hold no value above {peak}, of 65535. If they have {bits} bits, {remedy}. If "
            "they are just dark, add --bit-depth 16. In Python, that is `bit_depth`."
        )
