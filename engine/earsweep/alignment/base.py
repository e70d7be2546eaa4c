"""Samples -> aligned pixels: decide the side on the plain resize, mirror image and map, then align."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from earsweep.alignment import orient
from earsweep.alignment.eye import eye_box
from earsweep.alignment.landmarks import predict_landmarks
from earsweep.alignment.maps import Maps
from earsweep.alignment.orient import Orienter
from earsweep.alignment.outlines import outlines
from earsweep.alignment.user_model import UserModel
from earsweep.alignment.warp import choose_warp
from earsweep.core.device import to_device
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.imaging.decoder import BATCH, Box, map_usable
from earsweep.imaging.pixels import Reader, pixel_device, require_usable
from earsweep_kernels.fan import ANCHORS, CANVAS

log = logging.getLogger(__name__)

EXAMPLES = 40


@dataclass(frozen=True)
class Recipe:
    align: str = "resize"
    orient: str = "none"
    eye_ratio: float = 0.2
    maps: Maps | None = None  # for `mask` and `fan`
    landmark_model: UserModel | None = None  # fills in the maps' landmarks
    orienter: Callable[[], Orienter] | None = None  # for `auto`; loaded only if it is needed


@dataclass(frozen=True)
class Example:
    """The stages of one image, for a contact sheet."""

    image: np.ndarray
    region: np.ndarray
    fan: np.ndarray | None
    result: np.ndarray


@dataclass(frozen=True)
class Pixels:
    samples: Samples  # the usable ones
    values: Tensor  # [N, S, S, 3] uint8, row for row
    decoder: str
    mirrored: list[str]  # paths
    fallbacks: list[tuple[str, str]] = field(default_factory=list)  # path, reason
    fans: np.ndarray | None = None  # [N, 17, 2], in the mirrored 112 x 112 frame
    examples: list[Example] = field(default_factory=list)


def prepare(
    samples: Samples, recipe: Recipe, size: int, reader: Reader, mirrored: Collection[str] | None = None
) -> Pixels:
    """`mirrored` repeats an earlier run's orientation, so that a resumed run sees the same pixels."""
    if mirrored is None and recipe.orient == "auto":
        upright = _oriented(samples, recipe, reader)
        if recipe.align == "resize" and size == orient.SIZE:
            return upright
        samples, mirrored = upright.samples, upright.mirrored
        del upright
    elif mirrored is None:
        mirrored = _labelled_right(samples) if recipe.orient == "labels" else ()
    flipped = set(mirrored)
    boxes: dict[str, Box] = {}
    if recipe.align == "eye":
        unusable: dict[int, str] = {}
        found = map_usable(lambda row: eye_box(samples, row, recipe.eye_ratio), range(len(samples)), unusable)
        boxes = {samples.paths[row]: box for row, box in found.items()}
        samples = require_usable(samples, unusable, reader.strict)

    maps = recipe.maps
    if maps and recipe.landmark_model:
        samples, landmarks = _predicted(samples, recipe.landmark_model, reader)
        maps = replace(maps, landmarks=landmarks)

    samples, values, decoder = reader.decode(
        samples, CANVAS if recipe.align == "fan" else size, flipped, boxes
    )
    pixels = Pixels(samples, values, decoder, [path for path in samples.paths if path in flipped])
    if maps:
        pixels = _apply_maps(pixels, maps, recipe.align == "fan", size, reader)
    return pixels


def _labelled_right(samples: Samples) -> set[str]:
    if blank := [path for path, side in zip(samples.paths, samples.column("side"), strict=True) if not side]:
        log.warning("%d images have no side and are not mirrored; the first is %s.", len(blank), blank[0])
    return orient.right_sides(samples)


def _oriented(samples: Samples, recipe: Recipe, reader: Reader) -> Pixels:
    """The plain resize that `--orient auto` decides on, with the images that it chose mirrored."""
    samples, plain, decoder = reader.decode(samples, orient.SIZE)
    assert recipe.orienter
    rows = np.flatnonzero(recipe.orienter().sides(plain, reader.progress))
    for part in to_device(rows, plain.device).split(BATCH):
        plain[part] = plain[part].flip(2)
    return Pixels(samples, plain, decoder, [samples.paths[row] for row in rows.tolist()])


def _predicted(
    samples: Samples, model: UserModel, reader: Reader
) -> tuple[Samples, Mapping[str, np.ndarray]]:
    unusable: dict[int, str] = {}
    landmarks: dict[str, np.ndarray] = {}
    for rows, pixels in reader.stream(samples, model.size, unusable, "Finding landmarks"):
        landmarks |= dict(
            zip((samples.paths[r] for r in rows), predict_landmarks(model, pixels), strict=True)
        )
    return require_usable(samples, unusable, reader.strict), landmarks


def _apply_maps(plain: Pixels, maps: Maps, as_fan: bool, size: int, reader: Reader) -> Pixels:
    """Each image's geometry is computed here, once; every later pass reads the finished pixels."""
    samples, side, flipped, device = plain.samples, plain.values.shape[1], set(plain.mirrored), reader.device
    out = plain.values  # rows move up only, so the result can overwrite its source
    if side != size:
        out = out.new_empty(len(samples), size, size, 3, device=pixel_device(len(samples), size, device))
    points = np.zeros((len(samples), ANCHORS + 1, 2), np.float32)
    shown = set(evenly_spaced(len(samples), EXAMPLES))
    unusable: dict[int, str] = {}
    fallbacks: list[tuple[str, str]] = []
    shapes, stages, filled = [], [], 0

    with reader.progress.task("Aligning", len(samples)) as advance:
        for batch in outlines(samples, maps, flipped, side, as_fan):
            unusable |= batch.unusable
            if len(rows := batch.rows):
                images = to_device(plain.values[to_device(rows, plain.values.device)], device)
                if batch.fans is not None:
                    points[rows] = batch.fans
                    results = choose_warp(device)(images, to_device(batch.fans, device))
                else:
                    results = images * to_device(np.stack(batch.regions), device)[..., None]
                out[filled : filled + len(rows)] = _resized(results, size)
                filled += len(rows)
                for index, (row, notes) in enumerate(zip(rows.tolist(), batch.notes, strict=True)):
                    if notes:
                        fallbacks.append((samples.paths[row], "; ".join(notes)))
                    if row in shown:
                        shapes.append((batch.regions[index], points[row] if as_fan else None))
                        stages.append(torch.stack([images[index], results[index]]))
            advance(len(rows) + len(batch.unusable))

    pictures = torch.stack(stages).cpu().numpy() if stages else ()
    examples = [
        Example(image, *shape, result) for (image, result), shape in zip(pictures, shapes, strict=True)
    ]
    usable = require_usable(samples, unusable, reader.strict)
    kept = np.delete(points, list(unusable), 0) if as_fan else None
    mirrored = [path for path in usable.paths if path in flipped]
    return Pixels(usable, out[:filled], plain.decoder, mirrored, fallbacks, kept, examples)


def _resized(pixels: Tensor, size: int) -> Tensor:
    if pixels.shape[1] == size:
        return pixels
    larger = torch.nn.functional.interpolate(
        pixels.permute(0, 3, 1, 2).float(), size, mode="bilinear", antialias=True
    )
    return larger.round_().permute(0, 2, 3, 1).to(torch.uint8)
