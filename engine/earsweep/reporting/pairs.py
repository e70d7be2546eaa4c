"""Images as pictures inside a page, such as the hardest pairs of a row."""

import base64
import io
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from earsweep.core.errors import EarsweepError
from earsweep.data.boxes import box_of, split_box, with_box
from earsweep.data.member_paths import find_members, home_of
from earsweep.data.samples import split_tag
from earsweep.imaging.boxes import read_crop
from earsweep.imaging.image import UnusableImage
from earsweep.reporting.page import Gallery
from earsweep.store.run import TrialTable

log = logging.getLogger(__name__)

SHOWN = 8


def pictures(data: Path, paths: Sequence[str], bit_depth: int | None) -> dict[str, str]:
    """Return small pictures of samples as data URLs, by path, which may come `with_box`.

    An image that is gone or unusable has none.
    """
    home = home_of(data)
    files = {path: home / split_tag(split_box(path)[0])[0] for path in paths}
    found = {}
    with suppress(EarsweepError):  # an archive that can no longer be read
        members = find_members(files.values())
        for path, file in files.items():
            with suppress(UnusableImage):
                found[path] = _data_url(read_crop(members.get(file, file), split_box(path)[1], bit_depth))
    return found


def _data_url(image: Image.Image) -> str:
    small = ImageOps.pad(image, (120, 150), color="white")
    small.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def stored_galleries(
    folder: Path, shown: Mapping[str, Sequence[tuple[str, Sequence[str]]]], bit_depth: int | None = None
) -> list[Gallery]:
    """Make a gallery for each title, from captions with their images' paths relative to `folder`.

    An entry with an image that cannot be read is left out, with a warning.
    """
    paths = {path for entries in shown.values() for _, own in entries for path in own}
    found = pictures(folder, list(paths), bit_depth)
    if gone := paths - found.keys():
        text = "%d image(s) cannot be read, such as %s, so the report's pictures leave them out."
        log.warning(text, len(gone), folder / min(gone))
    galleries = []
    for title, entries in shown.items():
        if kept := [(text, *(found[path] for path in own)) for text, own in entries if gone.isdisjoint(own)]:
            galleries.append(Gallery(title, kept))
    return galleries


def hardest_pairs(scores: np.ndarray, trials: TrialTable, data: Path, bit_depth: int | None) -> list[Gallery]:
    """Picture the lowest genuine and the highest impostor pairs, without images that are gone.

    No image is shown twice, or one bad image would fill the page.
    """
    galleries = []
    kinds = ("Lowest genuine scores", trials.genuine, 1), ("Highest impostor scores", ~trials.genuine, -1)
    for title, mask, sign in kinds:
        numbers = np.flatnonzero(mask)
        seen: set[str] = set()
        candidates = []
        for number in numbers[np.argsort(sign * scores[numbers], kind="stable")[:2000]]:
            a, b = trials.columns["path"][trials.pairs[number]].tolist()
            if not seen & {a, b}:
                seen |= {a, b}
                first, second = (box_of(trials.columns, row) for row in trials.pairs[number])
                candidates.append(
                    (f"{scores[number]:.4g}\n{a}\n{b}", with_box(a, first), with_box(b, second))
                )
        pairs: list[tuple[str, str, str]] = []
        for count in (SHOWN, 4 * SHOWN, len(candidates)):  # more are read only if some are gone
            if len(pairs) < SHOWN:
                tried, candidates = candidates[:count], candidates[count:]
                found = pictures(data, [path for _, *ends in tried for path in ends], bit_depth)
                pairs += [(text, found[a], found[b]) for text, a, b in tried if a in found and b in found]
        if pairs:
            galleries.append(Gallery(title, pairs[:SHOWN]))
    return galleries
