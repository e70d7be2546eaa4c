"""Images with 16 bits per value, of which a sensor may use fewer."""

import numpy as np
from PIL import Image, ImageFile, ImageOps

MAX_BITS = 16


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
