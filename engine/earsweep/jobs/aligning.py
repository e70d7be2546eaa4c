"""The alignment flags -> aligned pixels, with a `segment` run first where masks are needed and none given."""

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from earsweep.alignment.eye import COLUMNS, require_eye_columns
from earsweep.alignment.maps import Maps
from earsweep.alignment.orient import right_sides
from earsweep.alignment.prepare import Pixels, Recipe, prepare
from earsweep.alignment.segmenter import load_segmenter
from earsweep.alignment.user_model import UserModel
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import best_seconds
from earsweep.data.samples import Samples, spread
from earsweep.data.sidecars import find_sidecars
from earsweep.imaging.pixels import Reader
from earsweep.jobs.segment import write_masks
from earsweep.jobs.settings.shared import AlignSettings
from earsweep.jobs.settings.sweeping import ExtractSettings, SweepSettings, WarpSettings
from earsweep.store.fingerprint import file_fingerprint, fingerprint

log = logging.getLogger(__name__)

OWN_MASKS = ".masks"  # inside --out; hidden, so that a folder of canvases is still a set of images
MAP_FLAGS = ("map", "masks", "landmarks", "distil")


def _files_fingerprint(files: Mapping[str, Path | None]) -> str:
    return fingerprint(file and file_fingerprint(file) for file in files.values())


class Aligner:
    """Checks the flags against the samples at once. `identity` is all that the pixels depend on."""

    def __init__(
        self, settings: SweepSettings | ExtractSettings | WarpSettings, samples: Samples, device: torch.device
    ) -> None:
        self._settings, self._samples, self._device = settings, samples, device
        align = settings.align or "resize"
        orient = settings.orient or ("labels" if align == "eye" and "side" in samples.columns else "none")
        self._recipe = Recipe(align, orient, settings.eye_ratio, random_weights=settings.random_weights)
        self._segments = False
        self.identity: dict[str, Any] = {"align": align, "orient": orient, "map": None}
        if orient == "labels":
            self.identity["sides_fingerprint"] = fingerprint(sorted(right_sides(samples)))
        if align == "eye":
            require_eye_columns(samples)
            cells = [samples.columns.get(name) for name in COLUMNS]
            self.identity |= {
                "eye_ratio": settings.eye_ratio,
                "eye_positions_fingerprint": fingerprint(cells),
            }
        if align in ("mask", "fan"):
            self._find_maps(align)
        elif given := [
            name
            for name in (*MAP_FLAGS, "segmenter")
            if getattr(settings, name) != getattr(AlignSettings, name)
        ]:
            raise EarsweepError(
                f"--{given[0]} has no use with --align {align}. Add --align fan or --align mask."
            )

    def _find_maps(self, align: str) -> None:
        settings, samples = self._settings, self._samples
        masks = landmarks = model = None
        if settings.map != "landmark":
            masks = find_sidecars(samples, settings.masks, "mask", [".png"])
        if settings.map != "segmentation" and settings.landmarks and not settings.landmarks.is_dir():
            model = UserModel(settings.landmarks, settings.input_size, self._device)
        elif settings.map != "segmentation":
            landmarks = find_sidecars(samples, settings.landmarks, "landmarks", [".txt", ".pts"])

        both = "union" if align == "fan" else "segmentation"
        kind = settings.map or ((both if masks else "landmark") if landmarks or model else "segmentation")
        self.identity["map"] = kind
        if kind == "segmentation":
            model = None
        elif model:
            self.identity["landmarks_fingerprint"] = fingerprint(
                [file_fingerprint(Path(model.name)), model.size]
            )
        elif landmarks:
            self.identity["landmarks_fingerprint"] = _files_fingerprint(landmarks)
        else:
            raise EarsweepError(f"--map {kind} needs landmarks. Give --landmarks, or a `landmarks` column.")

        self._segments = kind != "landmark" and not masks
        if self._segments:
            made = [
                settings.segmenter,
                file_fingerprint(Path(settings.segmenter)),
                settings.input_size,
                settings.distil,
            ]
            self.identity["masks_fingerprint"] = fingerprint(made)
        elif masks:
            self.identity["masks_fingerprint"] = _files_fingerprint(masks)
        self.identity["segmenter"] = settings.segmenter if self._segments else None
        self._recipe = replace(
            self._recipe, maps=Maps(kind, masks or {}, landmarks or {}), landmark_model=model
        )

    def _reader(self, progress: Progress) -> Reader:
        return Reader(self._settings.decoder, self._device, self._settings.strict, progress)

    def pixels(self, size: int, progress: Progress, mirrored: Collection[str] | None = None) -> Pixels:
        recipe, settings, reader = self._recipe, self._settings, self._reader(progress)
        if self._segments:
            assert settings.out and recipe.maps
            folder = settings.out / OWN_MASKS
            log.info("No masks were given: making model-labelled ones in %s.", folder)
            write_masks(self._samples, settings, folder, settings.overwrite, reader)
            masks = find_sidecars(self._samples, folder, "mask", [".png"]) or {}
            recipe = replace(recipe, maps=replace(recipe.maps, masks=masks))
        return prepare(self._samples, recipe, size, reader, mirrored)

    def rehearse(self, size: int, count: int) -> tuple[Pixels, dict[str, float]]:
        """The pixels of a spread of images and, from their time, the seconds for all. Writes nothing."""
        settings, total, seconds = self._settings, len(self._samples), {}
        recipe = replace(self._recipe, align="resize", maps=None) if self._segments else self._recipe
        few, start = self._samples.only(spread(total, count)), time.perf_counter()
        pixels = prepare(few, recipe, size, self._reader(Progress()))
        seconds["decode"] = (time.perf_counter() - start) / len(few) * total
        if self._segments:
            segmenter = load_segmenter(settings.segmenter, settings.input_size, self._device)
            blank = torch.zeros(segmenter.batch, segmenter.size, segmenter.size, 3, dtype=torch.uint8)
            each = best_seconds(lambda: segmenter(blank), self._device) / len(blank)
            seconds["segment"] = each * min(settings.distil or total, total)
        return pixels, seconds
