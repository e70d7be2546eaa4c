"""Contact sheets, for checking masks and fans by eye."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from earsweep.alignment.geometry import hull, largest_part
from earsweep.imaging.pixels import Example

GAP = 6
OUTLINE, FIRST, FALLBACK = "#00E0FF", "#FFE000", "#FF3030"


def contact_sheet(cells: Sequence[np.ndarray | Image.Image], columns: int = 10) -> Image.Image:
    """Arrange pictures of one size in a grid on white."""
    pictures = [Image.fromarray(cell) if isinstance(cell, np.ndarray) else cell for cell in cells]
    width, height = (side + GAP for side in pictures[0].size)
    rows = -(-len(cells) // columns)
    sheet = Image.new("RGB", (min(columns, len(cells)) * width + GAP, rows * height + GAP), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (GAP + index % columns * width, GAP + index // columns * height))
    return sheet


def mask_sheet(entries: Sequence[tuple[np.ndarray, np.ndarray, bool]]) -> Image.Image:
    """Draw each image, dimmed outside its mask, with the mask's hull: in red if the mask is a fallback."""
    cells = []
    for image, region, is_fallback in entries:
        cell = Image.fromarray(np.where(region[..., None], image, image // 2))
        if len(vertices := hull(largest_part(region))) > 1:
            colour = FALLBACK if is_fallback else OUTLINE
            ImageDraw.Draw(cell).polygon(vertices.ravel().tolist(), outline=colour)
        cells.append(cell)
    return contact_sheet(cells)


def warp_sheet(examples: Sequence[Example]) -> Image.Image:
    """Draw each example's image, map, fan and result side by side. The spoke to P1 is yellow."""
    cells = []
    for example in examples:
        drawn = Image.fromarray(example.image)
        if example.fan is not None:
            pen = ImageDraw.Draw(drawn)
            centre, *anchors = map(tuple, example.fan.tolist())
            pen.polygon(anchors, outline=OUTLINE)
            for anchor in anchors:
                pen.line([centre, anchor], OUTLINE)
            pen.line([centre, anchors[0]], FIRST, width=2)
        region = np.dstack([example.region * np.uint8(255)] * 3)
        cells.append(np.hstack([example.image, region, np.asarray(drawn), example.result]))
    return contact_sheet(cells, 4)


def subject_sheet(subjects: Mapping[str, np.ndarray]) -> Image.Image:
    """Draw each subject's [K, S, S, 3] images as one row, under the subject's name."""
    rows = []
    font = ImageFont.truetype(findfont("DejaVu Sans"), 12)  # matplotlib's font, which covers Vietnamese
    columns = max(map(len, subjects.values()))
    for name, images in subjects.items():
        side = images.shape[1] + GAP
        rows.append(row := Image.new("RGB", (columns * side + GAP, side + 20), "white"))
        row.paste(contact_sheet(list(images), columns), (0, 14))
        ImageDraw.Draw(row).text((GAP, 2), name, "black", font)
    return contact_sheet(rows, 2)
