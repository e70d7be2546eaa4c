"""Find ears and eyes: one look at each whole photograph, then close-ups of what it found."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from earsweep.core import tuning
from earsweep.core.batches import Batched, map_batches
from earsweep.core.device import move_module, to_device, to_host
from earsweep.imaging.windows import cut_windows
from earsweep.locating.backbone import Backbone
from earsweep.locating.heads import CLOSE_UP_SIZE, LOGIT, SIDE, ZOOM, H, Heads, W, X, Y

DECODED_SIZE, WHOLE_SIZE = 896, 448  # close-ups are cut from the first
MAX_STRETCH = 1.5  # a longer photograph is padded on its way to a square
MAX_PEAKS = 32  # of each kind in a photograph
MIN_PEAK = 0.1  # the probability that earns a close-up, and then another
_BOX = slice(X, H + 1)


class Detection(NamedTuple):
    """An ear or an eye. Its box is in pixels, of which the first spans 0 to 1."""

    kind: int
    x: float  # of the centre
    y: float
    width: float
    height: float
    is_left: bool  # the person's own left
    confidence: float


def _peaks(maps: Tensor) -> Tensor:
    """[B, kinds, 6, N, N] -> [B, kinds, MAX_PEAKS, 6], the most confident detections.

    A token yields to a more confident neighbour with the same object. A small face's eyes are neighbours too.
    """
    own = maps.flatten(3)[:, :, :, None]  # [B, kinds, 6, 1, N * N]
    around = functional.pad(maps.flatten(0, 1), [1] * 4, value=-30)
    around = functional.unfold(around, 3).view(*maps.shape[:3], 9, -1)
    is_same = (2 * (around - own)[:, :, X : Y + 1].abs() < own[:, :, W : H + 1]).all(2)
    yields = (is_same & (around[:, :, LOGIT] > own[:, :, LOGIT])).any(2)
    highest, places = own[:, :, LOGIT, 0].masked_fill(yields, -30).topk(MAX_PEAKS)
    others = maps.flatten(3)[:, :, X:].take_along_dim(places[:, :, None], 3)
    return torch.cat([highest[:, :, None], others], 2).transpose(2, 3)


def _central(maps: Tensor) -> Tensor:
    """[B, kinds, 6, N, N] -> [B, kinds, 6], the mean detection of the confident tokens near the centre."""
    steps = torch.linspace(-1, 1, maps.shape[3], device=maps.device)
    distance = (steps.square() + steps[:, None].square()).flatten()  # squared, in half sides
    values = maps.flatten(3)
    weights = (2 * functional.logsigmoid(values[:, :, LOGIT]) - 3 * distance).softmax(2)
    highest = values[:, :, LOGIT].masked_fill(distance > 0.3, -30).amax(2, keepdim=True)
    return torch.cat([highest, (values[:, :, X:] * weights[:, :, None]).sum(3)], 2)


def _out_of(windows: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Turn the boxes of [..., 6] detections from fractions of their [..., 4] windows into pixels."""
    moved = found.copy()
    moved[..., X : Y + 1] = windows[..., :2] + (found[..., X : Y + 1] - 0.5) * windows[..., 2:]
    moved[..., W : H + 1] *= windows[..., 2:]
    return moved


def _without_repeats(found: Sequence[Detection]) -> list[Detection]:
    """Keep the most confident of the detections of one kind where one's box holds another's centre."""
    kept: list[Detection] = []
    for new in sorted(found, key=lambda each: -each.confidence):
        if not any(
            old.kind == new.kind
            and 2 * abs(old.x - new.x) < max(old.width, new.width)
            and 2 * abs(old.y - new.y) < max(old.height, new.height)
            for old in kept
        ):
            kept.append(new)
    return kept


class Locator:
    """Finds both kinds, which helps to tell people apart. The `wanted` kind gets two more close-ups."""

    def __init__(self, wanted: int, device: torch.device, random_weights: bool = False) -> None:
        backbone, heads = Backbone(device, random_weights), move_module(Heads.load(), device)
        self._wanted = wanted
        self._batch = tuning.LOCATE_BATCH(device)

        def batched(work: Callable[[Tensor], Tensor]) -> Batched:
            return Batched(work, self._batch, device, replay=True)

        self._whole = batched(lambda images: _peaks(heads.whole(backbone(images).float())))
        self._close_up = batched(lambda images: _central(heads.close_up(backbone(images).float())))

    def _look(
        self, head: Batched, size: int, pixels: Tensor, images: np.ndarray, windows: np.ndarray
    ) -> np.ndarray:
        """Run a head on windows, in fractions of the images that they name. The host waits once."""
        chosen, where = to_device(images, pixels.device), to_device(windows.astype("f4"), pixels.device)

        def run(rows: range) -> Tensor:
            own = slice(rows.start, rows.stop)
            return head(cut_windows(pixels[chosen[own]], where[own], size, samples=2))

        return to_host(torch.cat([*map_batches(run, range(len(images)), self._batch)]))[0]

    def _refined(
        self, pixels: Tensor, sizes: np.ndarray, images: np.ndarray, kinds: np.ndarray, boxes: np.ndarray
    ) -> np.ndarray:
        """Return [N, 6] detections from close-ups of [N, 4] boxes. A negative width mirrors one."""
        if not len(boxes):
            return np.empty((0, 6))
        side = ZOOM * abs(boxes[:, 2:]).max(1, keepdims=True)
        windows = np.hstack([boxes[:, :2], side * np.sign(boxes[:, 2:])])
        found = self._look(self._close_up, CLOSE_UP_SIZE, pixels, images, windows / np.tile(sizes[images], 2))
        found = _out_of(windows, found[np.arange(len(kinds)), kinds])
        found[:, [W, SIDE]] *= np.sign(boxes[:, 2:3])
        return found

    def __call__(self, pixels: Tensor, sizes: Sequence[tuple[int, int]]) -> list[list[Detection]]:
        """Return each photograph's detections, for [B, S, S, 3] pixels stretched from these sizes."""
        sides = np.array(sizes, float)
        spans = np.maximum(sides, sides.max(1, keepdims=True) / MAX_STRETCH)
        windows = np.hstack([sides / 2, spans])
        peaks = self._look(
            self._whole, WHOLE_SIZE, pixels, np.arange(len(sides)), windows / np.tile(sides, 2)
        )
        images, kinds, ranks = np.nonzero(expit(peaks[..., LOGIT]) >= MIN_PEAK)
        rough = _out_of(windows[images], peaks[images, kinds, ranks])
        found = self._refined(pixels, sides, images, kinds, rough[:, _BOX])
        again = np.flatnonzero((kinds == self._wanted) & (expit(found[:, LOGIT]) >= MIN_PEAK))
        boxes = np.vstack([found[again, _BOX], found[again, _BOX] * (1, 1, -1, 1)])
        both = self._refined(pixels, sides, np.tile(images[again], 2), np.tile(kinds[again], 2), boxes)
        found[again] = both.reshape(2, -1, 6).mean(0)
        confidence = np.sqrt(expit(rough[:, LOGIT]) * expit(found[:, LOGIT]))
        is_left = rough[:, SIDE] + found[:, SIDE] > 0
        is_inside = ((found[:, X : Y + 1] > 0) & (found[:, X : Y + 1] < sides[images])).all(1)
        detections: list[list[Detection]] = [[] for _ in sizes]
        for row in np.flatnonzero(is_inside):
            x, y, width, height = found[row, _BOX].tolist()
            own = Detection(int(kinds[row]), x, y, width, height, bool(is_left[row]), float(confidence[row]))
            detections[images[row]].append(own)
        return [*map(_without_repeats, detections)]
