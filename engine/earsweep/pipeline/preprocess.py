"""The alignment flags -> aligned pixels, with a `segment` run first where masks are needed and none given."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from earsweep.alignment import orient
from earsweep.alignment.base import Pixels, Recipe, prepare
from earsweep.alignment.eye import COLUMNS, require_eye_columns
from earsweep.alignment.maps import Maps
from earsweep.alignment.orient import Orienter, right_sides
from earsweep.alignment.segmenter import load_segmenter
from earsweep.alignment.user_model import UserModel
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import best_seconds
from earsweep.data.samples import Samples, Skipped, evenly_spaced
from earsweep.data.sidecars import find_sidecars
from earsweep.features.network import Preprocessing
from earsweep.imaging.pixels import NothingUsable, Reader
from earsweep.jobs.segment import write_masks
from earsweep.settings.base import option
from earsweep.settings.shared import AlignSettings, ImageSettings
from earsweep.store.fingerprint import file_fingerprint, fingerprint

log = logging.getLogger(__name__)

MASK_FOLDER = ".masks"  # inside --out; hidden, so that a folder of canvases is still a set of images
PART = {"cpu": 256, "cuda": 2048}  # images that a streaming job prepares together
MAP_FLAGS = ("map", "masks", "landmarks", "distil")


def _files_fingerprint(files: Mapping[str, Path | None]) -> str:
    return fingerprint(file and file_fingerprint(file) for file in files.values())


S = TypeVar("S", bound=ImageSettings)


class Part(NamedTuple):
    samples: Samples  # the usable ones
    pixels: list[torch.Tensor]  # [N, S, S, 3] for each size
    fallbacks: list[tuple[str, str]]


def warn_of_problems(skipped: Sequence[Skipped], fallbacks: Sequence[tuple[str, str]]) -> None:
    if skipped:
        log.warning("Skipped %d unusable file(s); the first is %s (%s).", len(skipped), *skipped[0])
    if fallbacks:
        log.warning("%d map fallback(s); the first is %s (%s).", len(fallbacks), *fallbacks[0])


def _with_defaults(settings: ImageSettings, carried: Preprocessing) -> ImageSettings:
    changes = {}
    for name, trained in carried.named.items():
        if (given := getattr(settings, name)) == getattr(AlignSettings, name):
            changes[name] = trained
        elif given != trained:
            log.warning("The model was made with %s %s, and runs here with %s.", option(name), trained, given)
    if settings.align not in (None, "mask", "fan"):
        changes.pop("map", None)
    return replace(settings, **changes)


class Preprocessor:
    """Checks the flags against the samples at once. `identity` is all that the pixels depend on."""

    def __init__(
        self,
        settings: ImageSettings,
        samples: Samples,
        device: torch.device,
        home: Path | None,  # the folder for masks that have to be made
        carried: Preprocessing | None = None,  # a trained model's, which stands where no flag is given
        orienter: Orienter | None = None,
    ) -> None:
        if carried:
            settings = _with_defaults(settings, carried)
        self._settings, self._samples, self._device, self._home = settings, samples, device, home
        self._silent_reader = Reader(settings.decoder, device, settings.strict, Progress())
        self._axis, self._orienter = carried.axis if carried else None, orienter
        align = settings.align or "resize"
        turn = settings.orient or ("labels" if align == "eye" and "side" in samples.columns else "none")
        self._recipe = Recipe(align, turn, settings.eye_ratio, orienter=self.orienter)
        self._segments = False
        self.identity: dict[str, Any] = {"align": align, "orient": turn, "map": None}
        if turn == "auto" and self._axis is not None:
            self.identity["orientation_fingerprint"] = fingerprint([self._axis.numpy()])
        if turn == "labels":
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
        return replace(self._silent_reader, progress=progress)

    def orienter(self) -> Orienter:
        self._orienter = self._orienter or Orienter.pretrained(self._settings.random_weights, self._axis)
        return self._orienter.to(self._device)

    def learn_orientation(self, progress: Progress) -> None:
        """From a sample, for a job that then reads the set in parts."""
        if self._recipe.orient == "auto" and not self.orienter().axis.any():
            few = self._samples.take(evenly_spaced(len(self._samples), orient.SAMPLE))
            self.orienter().sides(self._reader(progress).decode(few, orient.SIZE)[1], progress)

    @property
    def preprocessing(self) -> Preprocessing:
        """Ask once the orientation is known."""
        axis = self.orienter().axis.cpu() if self._recipe.orient == "auto" else None
        return Preprocessing(
            self._recipe.align, self._recipe.orient, self.identity["map"], self._recipe.eye_ratio, axis
        )

    def _with_masks(self, progress: Progress) -> Recipe:
        if self._segments:
            assert self._home and self._recipe.maps
            log.info("No masks were given: making model-labelled ones in %s.", self._home)
            write_masks(
                self._samples, self._settings, self._home, self._settings.overwrite, self._reader(progress)
            )
            masks = find_sidecars(self._samples, self._home, "mask", [".png"]) or {}
            self._recipe, self._segments = (
                replace(self._recipe, maps=replace(self._recipe.maps, masks=masks)),
                False,
            )
        return self._recipe

    def settled(self, settings: S, progress: Progress | None = None) -> S:
        """For a worker: the same settings, with the masks that were made here given as files."""
        if not self.identity.get("segmenter"):
            return settings
        self._with_masks(progress or Progress())
        return replace(settings, masks=self._home, map=self.identity["map"])

    def pixels(self, size: int, progress: Progress, mirrored: Collection[str] | None = None) -> Pixels:
        pixels = prepare(self._samples, self._with_masks(progress), size, self._reader(progress), mirrored)
        if self._recipe.orient == "auto":
            log.info("%d of %d images are mirrored.", len(pixels.mirrored), len(pixels.samples))
        warn_of_problems(pixels.samples.skipped, pixels.fallbacks)
        return pixels

    def part(self, rows: Sequence[int], sizes: Sequence[int], oriented: bool, progress: Progress) -> Part:
        """Some of the samples, at each size. Without `oriented`, the caller mirrors them itself."""
        recipe, reader = self._with_masks(progress), self._reader(Progress())
        samples, found = replace(self._samples.take(rows), skipped=()), []
        mirrored: list[str] | None = None if oriented else []
        try:
            for size in sizes:
                found.append(pixels := prepare(samples, recipe, size, reader, mirrored))
                samples, mirrored = pixels.samples, pixels.mirrored
        except NothingUsable as error:
            return Part(replace(samples.take([]), skipped=error.skipped), [], [])
        return Part(samples, [pixels.values for pixels in found], found[0].fallbacks)

    def rehearse(self, size: int, count: int) -> tuple[Pixels, dict[str, float]]:
        """The pixels of a spread of images and, from their time, the seconds for all. Writes nothing."""
        settings, total, seconds = self._settings, len(self._samples), {}
        recipe = replace(self._recipe, align="resize", maps=None) if self._segments else self._recipe
        if recipe.orient == "auto":
            self.orienter()  # loading it is no cost per image
        few, start = self._samples.only(evenly_spaced(total, count)), time.perf_counter()
        pixels = prepare(few, recipe, size, self._reader(Progress()))
        self._orienter = None  # its axis is that of the few
        seconds["decode"] = (time.perf_counter() - start) / len(few) * total
        if self._segments:
            segmenter = load_segmenter(settings.segmenter, settings.input_size, self._device)
            blank = torch.zeros(segmenter.batch, segmenter.size, segmenter.size, 3, dtype=torch.uint8)
            each = best_seconds(lambda: segmenter(blank), self._device) / len(blank)
            seconds["segment"] = each * min(settings.distil or total, total)
        return pixels, seconds
