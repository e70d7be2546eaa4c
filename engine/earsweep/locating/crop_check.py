"""Tell ear crops from photographs, so that a command which needs crops does not run on the others."""

import logging
from collections.abc import Iterator

import numpy as np
import torch

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.features.hub import WeightsUnavailable
from earsweep.imaging.pixels import Reader
from earsweep.imaging.readers import View
from earsweep.locating.backbone import REPO, Backbone
from earsweep.locating.heads import CONTENT_SIZE, CONTENTS, EAR_CROP, EYE_CROP, PHOTOGRAPH, Heads
from earsweep.settings.shared import SegmenterSettings

log = logging.getLogger(__name__)

FIRST, MOST = 8, 32  # images that are looked at: more only if the first differ in kind
SURE = 0.7  # the probability from which an image counts as a photograph


def content_probabilities(samples: Samples, rows: list[int], bit_depth: int | None) -> Iterator[np.ndarray]:
    """Yield the probabilities of `CONTENTS` for the usable ones of these rows, `FIRST` rows at a time.

    It runs on the host, where so few images cost less than a GPU's first convolution.
    """
    host = torch.device("cpu")
    backbone, classifier = Backbone(host), Heads.load().content
    reader, view = Reader("pillow", host, False, Progress(), bit_depth, FIRST), View(CONTENT_SIZE)
    for batch in reader.stream(samples, rows, [view]):
        if batch.pixels:
            yield classifier(backbone.pooled(batch.pixels[view])).softmax(1).numpy()


def _contents(samples: Samples, bit_depth: int | None) -> np.ndarray | None:
    """Return [N, contents] probabilities of a few images, or None if the backbone cannot be had."""
    rows = evenly_spaced(len(samples), MOST)
    step = MOST // FIRST if len(rows) == MOST else 1
    found = np.empty((0, len(CONTENTS)))
    try:
        for part in content_probabilities(
            samples, [r for i in range(step) for r in rows[i::step]], bit_depth
        ):
            found = np.vstack([found, part])
            if len(found) >= FIRST and (found[:, EAR_CROP] > 0.5).all():
                break
    except WeightsUnavailable:
        log.warning("%s cannot be downloaded, so nothing checks that these images are ear crops.", REPO)
        return None
    return found


def is_checked(settings: SegmenterSettings) -> bool:
    """Tell whether a command may check its images. `--random-weights` promises that nothing is downloaded."""
    return not (settings.no_crop_check or settings.random_weights)


def are_ear_crops(samples: Samples, bit_depth: int | None) -> bool | None:
    """Tell whether most images are ear crops. Return None if that cannot be checked."""
    found = _contents(samples, bit_depth)
    return None if found is None else bool(2 * (found.argmax(1) == EAR_CROP).sum() > len(found))


def require_ear_crops(samples: Samples, bit_depth: int | None, or_eyes: bool = False) -> None:
    """Raise if most images are photographs of more, or of something else, than an ear. Drawings pass."""
    if (found := _contents(samples, bit_depth)) is None:
        return
    wrong = found[:, [PHOTOGRAPH] if or_eyes else [PHOTOGRAPH, EYE_CROP]].sum(1)
    if 2 * (count := (wrong > SURE).sum()) > len(found):
        raise EarsweepError(
            f"{samples.source}: {count} of {len(found)} images checked are no ear crops, and this command "
            "needs crops. Find the ears with `earsweep locate DATA --find ears --out ears`, and give "
            "ears/manifest.csv as DATA, or give your own --boxes. If they are crops, add --no-crop-check."
        )
