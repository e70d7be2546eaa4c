"""The alignments that use a map of the ear: background masking, and the triangular-fan warp."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from earsweep.alignment.base import Aligned, Alignment
from earsweep.alignment.landmark_model import load_landmark_model
from earsweep.alignment.landmarks import LANDMARK_SUFFIXES, landmarks_fingerprint, require_own_size
from earsweep.alignment.maps import Maps
from earsweep.alignment.mask_files import MASK_SUFFIXES, require_an_ear
from earsweep.alignment.outlines import FanStart, OutlineImage, Outlines, OutlineTask, outlines
from earsweep.core.device import to_device, to_host
from earsweep.core.errors import EarsweepError
from earsweep.core.ops import choose_op
from earsweep.core.size import Size, height_width
from earsweep.data.samples import Samples
from earsweep.data.sidecars import find_sidecars
from earsweep.imaging.boxes import box_corners, size_of
from earsweep.imaging.pixels import Example
from earsweep.imaging.readers import View
from earsweep.settings.shared import AlignSettings
from earsweep.store.fingerprint import file_fingerprint, fingerprint
from earsweep_kernels.fan import CANVAS


class Mask(Alignment):
    """Sets everything outside the ear's map to black."""

    uses_maps = True
    _default_map = "segmentation"  # where there are both masks and landmarks
    _fan_start: FanStart = None

    def __init__(self, settings: AlignSettings, samples: Samples, device: torch.device) -> None:
        super().__init__(settings, samples, device)
        masks = landmarks = model = None
        if settings.map != "landmark":
            masks = find_sidecars(samples, settings.masks, "mask", MASK_SUFFIXES)
        if settings.map != "segmentation" and not (model := load_landmark_model(settings, device)):
            landmarks = find_sidecars(samples, settings.landmarks, "landmarks", LANDMARK_SUFFIXES)
        with_landmarks = self._default_map if masks else "landmark"
        kind = settings.map or (with_landmarks if landmarks or model else "segmentation")
        if masks and kind != "landmark":
            require_an_ear(masks.values())
        if landmarks and kind != "segmentation":
            require_own_size(samples, landmarks)

        self._maps = Maps(kind, masks or {}, landmarks or {})
        self._landmark_model = None if kind == "segmentation" else model
        self.needs_masks = kind != "landmark" and not masks
        self.identity = {"map": kind, "segmenter": settings.segmenter if self.needs_masks else None}
        if kind != "segmentation":
            if not (model or landmarks):
                raise EarsweepError(
                    f"--map {kind} needs landmarks. Give --landmarks, or a `landmarks` column."
                )
            files = (landmarks or {}).values()
            self.identity["landmarks_fingerprint"] = (
                model.fingerprint if model else landmarks_fingerprint(files)
            )
        if self.needs_masks:
            source = [settings.segmenter, file_fingerprint(Path(settings.segmenter))]
            self.identity["masks_fingerprint"] = fingerprint([*source, settings.input_size, settings.distil])
        elif masks:
            digests = (file and file_fingerprint(file) for file in masks.values())
            self.identity["masks_fingerprint"] = fingerprint(digests)

    def use_masks(self, masks: Mapping[str, Path | None]) -> None:
        self._maps = replace(self._maps, masks=masks)
        self.needs_masks = False

    def _transform(self, images: Tensor, batch: Outlines) -> Tensor:  # [B, H, W, 3] uint8, both
        return images * to_device(np.stack(batch.regions), images.device)[..., None]

    def view(self, size: Size) -> View:
        return View(self.default_size or size)

    def views(self, sizes: Sequence[Size]) -> list[View]:
        return super().views(sizes) + ([View(self._landmark_model.size)] if self._landmark_model else [])

    def inputs(self, samples: Samples, row: int) -> list[object]:
        path, named = samples.paths[row], self.identity
        mask, points = self._maps.masks.get(path), self._maps.landmarks.get(path)
        return [
            named["masks_fingerprint"] if named["segmenter"] else mask and file_fingerprint(mask),
            landmarks_fingerprint([points])
            if isinstance(points, Path)
            else named.get("landmarks_fingerprint"),
        ]

    def _task(self, decoded: Aligned, samples: Samples, frames: Sequence[Size]) -> OutlineTask:
        """Gather what a batch's outlines need. The host waits here for `--orient auto`'s decisions."""
        batch, mirror = decoded.batch, decoded.mirror
        paths = [samples.paths[row] for row in batch.usable]
        maps, boxes = self._maps.only(paths), [*map(samples.box, batch.usable)]
        if (model := self._landmark_model) and paths:
            crops = [*map(size_of, map(box_corners, boxes, batch.sizes))]
            found = model(batch.pixels[View(model.size)], crops)
            maps = replace(maps, landmarks=dict(zip(paths, found, strict=True)))
        flags = [False] * len(paths) if mirror is None else mirror.tolist()
        images = dict(zip(batch.usable, map(OutlineImage, paths, batch.sizes, boxes, flags), strict=True))
        return OutlineTask(maps, images, frames, self._fan_start)

    def align(
        self, batches: Iterable[Aligned], samples: Samples, sizes: Sequence[Size], shown: Sequence[int] = ()
    ) -> Iterator[Aligned]:
        if self.needs_masks:  # only `--dry-run` comes here without its masks
            for each in super().align(batches, samples, sizes):
                yield replace(each, pixels=[*map(_resized, each.pixels, sizes)])
            return
        frames = [self.view(size).size for size in sizes]
        waiting: deque[Aligned] = deque()

        def tasks() -> Iterator[OutlineTask]:
            for each in batches:
                waiting.append(each)
                yield self._task(each, samples, frames)

        for found in outlines(tasks(), len(samples)):
            yield self._apply(waiting.popleft(), found, sizes, shown)

    def _apply(
        self, decoded: Aligned, found: Sequence[Outlines], sizes: Sequence[Size], shown: Sequence[int]
    ) -> Aligned:
        """Transform a batch's images at each size. The first size gives the notes, fans and examples."""
        first = found[0]
        batch = decoded.batch.without(first.unusable)
        if not batch.pixels:
            return Aligned(batch)
        device = next(iter(batch.pixels.values())).device
        kept = to_device(np.flatnonzero(np.isin(decoded.batch.usable, first.rows)), device)
        images = [decoded.mirrored(self.view(size))[kept] for size in sizes]
        results = [*map(self._transform, images, found)]
        examples = []
        if len(chosen := np.flatnonzero(np.isin(first.rows, shown))):
            picked = to_device(chosen, device)
            before, after = to_host(images[0][picked], results[0][picked])
            for index, image, result in zip(chosen, before, after, strict=True):
                fan = None if first.fans is None else first.fans[index]
                examples.append(Example(image, first.regions[index], fan, result))
        notes = zip(first.rows.tolist(), first.notes, strict=True)
        fallbacks = {row: "; ".join(own) for row, own in notes if own}
        uncertain = None if decoded.uncertain is None else decoded.uncertain[kept]
        pixels = [*map(_resized, results, sizes)]
        return Aligned(batch, None, uncertain, pixels, fallbacks, first.fans, examples)


class Fan(Mask):
    """PaW-ViT's warp: 16 quadrilaterals around the ear's centre become a 4 x 4 grid of patches."""

    default_size = CANVAS
    _default_map = "union"
    _fan_start: FanStart = "top"

    def _transform(self, images: Tensor, batch: Outlines) -> Tensor:
        assert batch.fans is not None
        return choose_op("fan", images.device)(images, to_device(batch.fans, images.device))


class AxisFan(Fan):
    """The fan, started at the upper end of the ear's long axis, so that its anchors turn with the ear."""

    _fan_start: FanStart = "axis"


def _resized(pixels: Tensor, size: Size) -> Tensor:
    if pixels.shape[1:3] == height_width(size):
        return pixels
    images = pixels.permute(0, 3, 1, 2).float()
    resized = torch.nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    return resized.round_().permute(0, 2, 3, 1).to(torch.uint8)
