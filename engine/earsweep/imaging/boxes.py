"""Where a sample's box lies in its image."""

from PIL import Image

from earsweep.data.boxes import PixelBox
from earsweep.imaging.image import Source, UnusableImage, read_image

Corners = tuple[int, int, int, int]  # left, top, right and bottom, in pixels

MIN_INSIDE = 0.4  # of a box's area; with less, the box is of another image or of another size


def box_corners(box: PixelBox | None, size: tuple[int, int]) -> Corners:
    """Return a box in whole pixels of an image of this width and height, or without a box the whole image."""
    width, height = size
    if box is None:
        return 0, 0, width, height
    across, down = (width / box.frame[0], height / box.frame[1]) if box.frame else (1, 1)
    if box.frame not in ((), (1, 1)) and abs(across / down - 1) > 0.02:
        drawn = "{:g} x {:g}".format(*box.frame)
        raise UnusableImage(f"its box was drawn on an image of {drawn}, and upright it is {width} x {height}")
    left, top, right, bottom = (
        round(v * scale) for v, scale in zip(box[:4], (across, down) * 2, strict=True)
    )
    inside = max(0, min(right, width) - max(left, 0)) * max(0, min(bottom, height) - max(top, 0))
    if right <= left or bottom <= top:
        raise UnusableImage("its box is under a pixel wide or high")
    if inside < MIN_INSIDE * (right - left) * (bottom - top):
        raise UnusableImage(
            f"its box {left} {top} {right} {bottom} lies outside the {width} x {height} image"
        )
    return left, top, right, bottom


def size_of(corners: Corners) -> tuple[int, int]:
    left, top, right, bottom = corners
    return right - left, bottom - top


def read_crop(source: Source, box: PixelBox | None, bit_depth: int | None = None) -> Image.Image:
    """Decode as `read_image` does, and crop to the box. Beyond the image it is black."""
    image = read_image(source, bit_depth)
    return image.crop(box_corners(box, image.size)) if box else image
