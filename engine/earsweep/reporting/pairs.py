"""The hardest pairs of a row, as pictures inside a page."""

import base64
import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ImageOps

from earsweep.data.samples import split_eye
from earsweep.imaging.image import UnusableImage, read_image
from earsweep.reporting.page import Gallery
from earsweep.store.run import TrialTable

SHOWN = 8


def picture(data: Path, path: str, bit_depth: int | None) -> str:
    """Return a small picture of a sample of a folder or a manifest, as a data URL."""
    return file_picture((data if data.is_dir() else data.parent) / split_eye(path)[0], bit_depth)


def file_picture(file: Path, bit_depth: int | None) -> str:
    small = ImageOps.pad(read_image(file, bit_depth), (120, 150), color="white")
    small.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def hardest_pairs(
    scores: np.ndarray, trials: TrialTable, data: Path, bit_depth: int | None = None
) -> list[Gallery]:
    """Picture the lowest genuine and the highest impostor pairs, without images that are gone.

    No image is shown twice, or one bad image would fill the page.
    """
    galleries = []
    kinds = ("Lowest genuine scores", trials.genuine, 1), ("Highest impostor scores", ~trials.genuine, -1)
    for title, mask, sign in kinds:
        numbers = np.flatnonzero(mask)
        seen: set[str] = set()
        pairs: list[tuple[str, str, str]] = []
        for number in numbers[np.argsort(sign * scores[numbers], kind="stable")[:2000]]:
            a, b = trials.columns["path"][trials.pairs[number]].tolist()
            if len(pairs) < SHOWN and not seen & {a, b}:
                seen |= {a, b}
                with suppress(UnusableImage):
                    first, second = (picture(data, path, bit_depth) for path in (a, b))
                    pairs.append((f"{scores[number]:.4g}\n{a}\n{b}", first, second))
        if pairs:
            galleries.append(Gallery(title, pairs))
    return galleries
