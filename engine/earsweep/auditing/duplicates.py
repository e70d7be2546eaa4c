"""Find copies of one photograph: exact ones, and those resized, cropped, mirrored, rotated or saved again.

Small descriptors and the templates propose pairs. Each pair is then registered by an affine map, and judged
by the correlation of its fine detail, which two photographs share only if nothing moved between them.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch

from earsweep.core.batches import split_rows
from earsweep.core.progress import Progress
from earsweep.data.samples import Samples
from earsweep.imaging.pixels import Reader
from earsweep.scoring.gallery_reducers import BestEntries
from earsweep.scoring.search import Selection, search
from earsweep.store.templates import TemplateFile
from earsweep_kernels.threads import in_threads

SIZE = 64  # pixels of the grey thumbnails
DESCRIPTOR = 16  # pixels along the side of a descriptor
NEIGHBOURS = 3  # that each way of searching proposes for an image
MIN_PROPOSED = 0.7  # cosine of two descriptors or templates
MIN_OVERLAP = 0.5  # share of an image that the other must cover
# Correlations. Two shots of one ear, taken moments apart, reach 0.99. Two people's ears come nowhere near.
MIN_REFINED, LISTED, PROBABLE_ACROSS, PROBABLE_WITHIN = 0.75, 0.9, 0.96, 0.99
_INSIDE = np.pad(np.ones((SIZE - 12, SIZE - 12), np.uint8), 6)  # what a cropped copy still shows
_ECC_STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-4)
_TAPS = [(0, 0), *((step, 0) for step in (-2, -1, 1, 2)), *((0, step) for step in (-2, -1, 1, 2))]
_POSES = [(is_mirrored, rotation) for rotation in (0, 90, 180, 270) for is_mirrored in (False, True)]


class Copy(NamedTuple):
    a: int
    b: int
    similarity: float
    is_probable: bool
    is_exact: bool = False
    is_mirrored: bool = False
    rotation: int = 0  # degrees anticlockwise from a, after any mirroring, to b


def thumbnails(samples: Samples, reader: Reader) -> np.ndarray:
    """Decode usable samples into [N, SIZE, SIZE] grey uint8."""
    pixels = replace(reader, strict=True).decode(samples, SIZE).values.cpu().numpy()
    return cv2.cvtColor(pixels.reshape(-1, SIZE, 3), cv2.COLOR_RGB2GRAY).reshape(-1, SIZE, SIZE)


def _band_pass(grey: np.ndarray, fine: float, coarse: float) -> np.ndarray:
    """Keep the detail between two scales, given as the deviations of Gaussians in pixels."""
    values = grey.astype(np.float32)
    return cv2.GaussianBlur(values, (0, 0), fine) - cv2.GaussianBlur(values, (0, 0), coarse)


def _descriptor(grey: np.ndarray) -> np.ndarray:
    return cv2.resize(_band_pass(grey, 1, 8), (DESCRIPTOR, DESCRIPTOR), interpolation=cv2.INTER_AREA)


def _undo_pose(grey: np.ndarray, is_mirrored: bool, rotation: int) -> np.ndarray:
    """Undo a pose in the last two axes. Thumbnails are square, so they turn as their images do."""
    upright = np.rot90(grey, -rotation // 90, (-2, -1))
    return np.ascontiguousarray(upright[..., ::-1] if is_mirrored else upright)


def _neighbours(gallery: np.ndarray, probes: np.ndarray, device: torch.device) -> np.ndarray:
    """Return the [K, 2] probes and entries whose cosine is high and among the probe's best."""
    sides = (Selection(TemplateFile(each.reshape(len(each), -1), (), ())) for each in (gallery, probes))
    start = partial(BestEntries, min(NEIGHBOURS + 1, len(gallery)), device)  # one is the probe itself
    scores, entries = map(np.concatenate, zip(*search(next(sides), next(sides), start, device), strict=True))
    is_high = scores >= MIN_PROPOSED
    return np.stack([np.nonzero(is_high)[0], entries[is_high]], 1)


def similarity(a: np.ndarray, b: np.ndarray) -> float:
    """Register two grey thumbnails, and correlate their detail where they overlap."""
    warp: np.ndarray = np.eye(2, 3, dtype=np.float32)
    with suppress(cv2.error):  # it does not converge on unlike images
        for scales in ((2, 8), (1, 4)):
            bands = _band_pass(a, *scales), _band_pass(b, *scales)
            _, warp = cv2.findTransformECC(*bands, warp, cv2.MOTION_AFFINE, _ECC_STOP, _INSIDE, 1)
    if abs(warp[1, 0] - warp[0, 1]) > np.trace(warp):  # it turned by over 45 degrees, which is another pose
        return 0.0
    move = partial(cv2.warpAffine, M=warp, dsize=(SIZE, SIZE), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    inner = np.pad(np.ones((SIZE - 6, SIZE - 6), np.float32), 3)  # a filter sees beyond the border
    shared = move(inner) * inner > 0.99
    if shared.mean() < MIN_OVERLAP:
        return 0.0
    moved = move(b.astype(np.float32), borderMode=cv2.BORDER_REFLECT)
    first, second = (_band_pass(each, 0.7, 2) for each in (a, moved))
    if (plain := _correlation(first[shared], second[shared])) < MIN_REFINED:
        return plain
    return max(_filtered_correlation(first, second, shared), _filtered_correlation(second, first, shared))


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-6))


def _filtered_correlation(source: np.ndarray, target: np.ndarray, shared: np.ndarray) -> float:
    """Correlate after the small filter that brings them closest, since a shrunk copy is a blurred one."""
    shifted = np.stack([np.roll(source, tap, (0, 1))[shared] for tap in _TAPS], 1).astype(float)
    weights = np.linalg.lstsq(shifted.T @ shifted, shifted.T @ target[shared])[0]
    return _correlation(shifted @ weights, target[shared])


def find_copies(
    digests: Sequence[str],
    grey: np.ndarray,  # [N, SIZE, SIZE] thumbnails
    templates: np.ndarray,
    subjects: np.ndarray,
    device: torch.device,
    progress: Progress,
) -> list[Copy]:
    """List the pairs that may be copies, the clearest first. An exact copy is paired with the first one."""
    first: dict[str, int] = {}
    originals = (first.setdefault(digest, row) for row, digest in enumerate(digests))
    copies = [Copy(own, row, 1.0, True, is_exact=True) for row, own in enumerate(originals) if own != row]
    rows = np.array(list(first.values()))
    small = np.stack([_descriptor(grey[row]) for row in rows])
    near = [_neighbours(small, _undo_pose(small, *pose), device) for pose in _POSES]
    near.append(_neighbours(templates[rows], templates[rows], device))
    proposed = np.unique(np.sort(np.concatenate(near)), axis=0)
    proposed = proposed[proposed[:, 0] != proposed[:, 1]]

    def judge(pairs: np.ndarray) -> list[Copy]:
        found = []
        for i, j in pairs.tolist():
            fits = [np.vdot(small[i], _undo_pose(small[j], *pose)) for pose in _POSES]
            # A crop can spoil the descriptors' fit, so the better upright pose is always tried.
            poses = [_POSES[k] for k in {np.argmax(fits[:2]), np.argmax(fits)}]
            a, b = int(rows[i]), int(rows[j])
            value, pose = max((similarity(grey[a], _undo_pose(grey[b], *pose)), pose) for pose in poses)
            is_probable = value >= (PROBABLE_WITHIN if subjects[a] == subjects[b] else PROBABLE_ACROSS)
            found += [Copy(a, b, value, is_probable, False, *pose)] * (value >= LISTED)
        return found

    with progress.task("Comparing likely copies", len(proposed)) as advance:
        for batch in split_rows(proposed, 4096):
            copies += [each for part in in_threads(judge, split_rows(batch, 128)) for each in part]
            advance(len(batch))
    return sorted(copies, key=lambda each: (not each.is_exact, not each.is_probable, -each.similarity))
