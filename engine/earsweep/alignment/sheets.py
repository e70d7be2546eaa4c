"""Contact sheets, for checking masks and fans by eye."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from earsweep.alignment.geometry import hull, largest_part
from earsweep.imaging.pixels import Example

GAP = 6
OUTLINE, FIRST, FALLBACK = "#00E0FF", "#FFE000", "#FF3030"


def _grid(cells: Sequence[np.ndarray | Image.Image], columns: int) -> Image.Image:
    pictures = [Image.fromarray(cell) if isinstance(cell, np.ndarray) else cell for cell in cells]
    width, height = (side + GAP for side in pictures[0].size)
    rows = -(-len(cells) // columns)
    sheet = Image.new("RGB", (min(columns, len(cells)) * width + GAP, rows * height + GAP), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (GAP + index % columns * width, GAP + index // columns * height))
    return sheet


def mask_sheet(entries: Sequence[tuple[np.ndarray, np.ndarray, bool]]) -> Image.Image:
    """Each image, dimmed outside its mask, with the hull drawn: in red if the mask is a fallback."""
    cells = []
    for image, region, is_fallback in entries:
        cell = Image.fromarray(np.where(region[..., None], image, image // 2))
        if len(vertices := hull(largest_part(region))) > 1:
            ImageDraw.Draw(cell).polygon(
                vertices.ravel().tolist(), outline=FALLBACK if is_fallback else OUTLINE
            )
        cells.append(cell)
    return _grid(cells, 10)


def warp_sheet(examples: Sequence[Example]) -> Image.Image:
    """Image, map, fan and canvas side by side. The spoke to P1 is yellow."""
    cells = []
    for example in examples:
        drawn = Image.fromarray(example.image)
        if example.fan is not None:
            pen, (centre, *anchors) = ImageDraw.Draw(drawn), map(tuple, example.fan.tolist())
            pen.polygon(anchors, outline=OUTLINE)
            for anchor in anchors:
                pen.line([centre, anchor], OUTLINE)
            pen.line([centre, anchors[0]], FIRST, width=2)
        region = np.dstack([example.region * np.uint8(255)] * 3)
        cells.append(np.hstack([example.image, region, np.asarray(drawn), example.result]))
    return _grid(cells, 4)


def plain_sheet(images: Sequence[np.ndarray]) -> Image.Image:
    return _grid(images, 10)


def subject_sheet(subjects: Mapping[str, np.ndarray]) -> Image.Image:
    """One row of [K, S, S, 3] for each subject, under its name."""
    rows, font = [], ImageFont.truetype(findfont("DejaVu Sans"), 12)  # matplotlib's, which has Vietnamese
    columns = max(map(len, subjects.values()))
    for name, images in subjects.items():
        side = images.shape[1] + GAP
        rows.append(row := Image.new("RGB", (columns * side + GAP, side + 20), "white"))
        row.paste(_grid(list(images), columns), (0, 14))
        ImageDraw.Draw(row).text((GAP, 2), name, "black", font)
    return _grid(rows, 2)
