"""The alignments that use a map of the ear: background masking, and the triangular-fan warp."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from earsweep.alignment.base import Alignment
from earsweep.alignment.landmarks import landmarks_fingerprint, predict_landmarks
from earsweep.alignment.maps import Maps
from earsweep.alignment.outlines import FanStart, Outlines, outlines
from earsweep.alignment.user_model import UserModel
from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError
from earsweep.core.ops import choose_op
from earsweep.core.size import Size, as_size, height_width
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.data.sidecars import find_sidecars
from earsweep.imaging.pixels import Example, Pixels, Reader, pixel_device, require_usable
from earsweep.settings.shared import AlignSettings
from earsweep.store.fingerprint import file_fingerprint, fingerprint
from earsweep_kernels.fan import ANCHORS, CANVAS

EXAMPLES = 40  # images on a contact sheet


class Mask(Alignment):
    """Sets everything outside the ear's map to black."""

    uses_maps = True
    _default_map = "segmentation"  # where there are both masks and landmarks
    _fan_start: FanStart = None

    def __init__(self, settings: AlignSettings, samples: Samples, device: torch.device) -> None:
        super().__init__(settings, samples, device)
        masks = landmarks = model = None
        if settings.map != "landmark":
            masks = find_sidecars(samples, settings.masks, "mask", [".png"])
        if settings.map != "segmentation" and settings.landmarks and not settings.landmarks.is_dir():
            model = UserModel(settings.landmarks, settings.input_size, device)
        elif settings.map != "segmentation":
            landmarks = find_sidecars(samples, settings.landmarks, "landmarks", [".txt", ".pts"])
        with_landmarks = self._default_map if masks else "landmark"
        kind = settings.map or (with_landmarks if landmarks or model else "segmentation")

        self._maps = Maps(kind, masks or {}, landmarks or {})
        self._landmark_model = None if kind == "segmentation" else model
        self.needs_masks = kind != "landmark" and not masks
        self.identity = {"map": kind, "segmenter": settings.segmenter if self.needs_masks else None}
        if kind != "segmentation":
            if not (model or landmarks):
                raise EarsweepError(
                    f"--map {kind} needs landmarks. Give --landmarks, or a `landmarks` column."
                )
            predicted = model and fingerprint([file_fingerprint(Path(model.name)), model.size])
            files = (landmarks or {}).values()
            self.identity["landmarks_fingerprint"] = predicted or landmarks_fingerprint(files)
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

    def pixels(self, samples: Samples, size: Size, mirrored: Collection[str], reader: Reader) -> Pixels:
        maps = self._maps
        if model := self._landmark_model:
            unusable: dict[int, str] = {}
            predict = partial(predict_landmarks, model)
            found = reader.map(predict, samples, model.size, unusable, "Finding landmarks")
            maps = replace(maps, landmarks={samples.paths[row]: points for row, points in found})
            samples = require_usable(samples, unusable, reader.strict)
        return self._apply(reader.decode(samples, self.default_size or size, mirrored), maps, size, reader)

    def _apply(self, decoded: Pixels, maps: Maps, size: Size, reader: Reader) -> Pixels:
        """Compute each image's geometry and transform it, once. Every later pass reads the result."""
        samples = decoded.samples
        frame = as_size(*decoded.values.shape[1:3])
        mirrored = set(decoded.mirrored)
        as_fan = self._fan_start is not None
        out = decoded.values  # rows only move up, so the result can overwrite its source
        if frame != size:
            device = pixel_device(len(out), size, reader.device)
            out = out.new_empty(len(out), *height_width(size), 3, device=device)
        fans = np.zeros((len(samples), ANCHORS + 1, 2), np.float32)
        shown = set(evenly_spaced(len(samples), EXAMPLES))
        unusable: dict[int, str] = {}
        fallbacks, shapes, pictures = [], [], []
        filled = 0
        with reader.progress.task("Aligning", len(samples)) as advance:
            for batch in outlines(samples, maps, mirrored, frame, self._fan_start):
                unusable |= batch.unusable
                if len(rows := batch.rows):
                    images = to_device(decoded.values[to_device(rows, decoded.values.device)], reader.device)
                    results = self._transform(images, batch)
                    out[filled : filled + len(rows)] = _resized(results, size)
                    filled += len(rows)
                    if batch.fans is not None:
                        fans[rows] = batch.fans
                    for index, (row, notes) in enumerate(zip(rows.tolist(), batch.notes, strict=True)):
                        if notes:
                            fallbacks.append((samples.paths[row], "; ".join(notes)))
                        if row in shown:
                            shapes.append((batch.regions[index], fans[row] if as_fan else None))
                            pictures.append(torch.stack([images[index], results[index]]))
                advance(len(rows) + len(batch.unusable))

        pairs = torch.stack(pictures).cpu().numpy() if pictures else ()
        examples = [Example(pair[0], *shape, pair[1]) for pair, shape in zip(pairs, shapes, strict=True)]
        usable = require_usable(samples, unusable, reader.strict)
        usable_fans = np.delete(fans, list(unusable), 0) if as_fan else None
        flipped = [path for path in usable.paths if path in mirrored]
        return Pixels(usable, out[:filled], decoded.decoder, flipped, fallbacks, usable_fans, examples)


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
