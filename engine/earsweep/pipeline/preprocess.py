"""Samples to model-ready pixels: decode, orient and align. Every command that reads images uses this path."""

import copy
import logging
import multiprocessing
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from earsweep.alignment import orient
from earsweep.alignment.methods import alignment_class
from earsweep.alignment.orient import Orienter, right_sides
from earsweep.alignment.segmenter import load_segmenter
from earsweep.core import tuning
from earsweep.core.batches import split_rows
from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.size import Size
from earsweep.core.timing import best_seconds
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.data.sidecars import find_sidecars
from earsweep.features.network import Preprocessing
from earsweep.imaging.pixels import NothingUsable, Pixels, Reader
from earsweep.pipeline.masks import MaskWriter
from earsweep.settings.base import option
from earsweep.settings.shared import AlignSettings, ImageSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.identity import PreprocessingIdentity
from earsweep.store.rows import Skipped

log = logging.getLogger(__name__)

MASK_FOLDER = ".masks"  # inside --out; hidden, so that a folder of canvases is still a set of images
MAP_FLAGS = ("map", "masks", "landmarks", "distil")

S = TypeVar("S", bound=ImageSettings)


class Part(NamedTuple):
    """Some of a set's images, for a job that reads the set a part at a time."""

    samples: Samples  # the usable ones
    pixels: list[torch.Tensor]  # [N, H, W, 3] for each size
    fallbacks: list[tuple[str, str]]
    uncertain_side: list[str]  # paths


def warn_of_problems(skipped: Sequence[Skipped], fallbacks: Sequence[tuple[str, str]]) -> None:
    if skipped:
        log.warning("Skipped %d unusable file(s); the first is %s (%s).", len(skipped), *skipped[0])
    if fallbacks:
        log.warning("%d map fallback(s); the first is %s (%s).", len(fallbacks), *fallbacks[0])


def log_uncertain_sides(count: int, total: int) -> None:
    text = "The side of %d of %d images is uncertain, so they are left as they are."
    if count > total / 4:
        log.warning(
            text + " If they show both sides, learn the sides on more images like them.", count, total
        )
    elif count:
        log.info(text, count, total)


def _with_defaults(settings: ImageSettings, trained: Preprocessing) -> ImageSettings:
    """Use a trained model's preprocessing wherever no flag is given."""
    changes = {}
    for name, value in trained.named.items():
        if (given := getattr(settings, name)) == getattr(AlignSettings, name):
            changes[name] = value
        elif given != value:
            log.warning("The model was made with %s %s, and runs here with %s.", option(name), value, given)
    if settings.align and not alignment_class(settings.align).uses_maps:
        changes.pop("map", None)
    return replace(settings, **changes)


class Preprocessor:
    """Decodes, orients and aligns samples on demand. The settings are checked when it is made."""

    def __init__(
        self,
        settings: ImageSettings,
        samples: Samples,
        device: torch.device,
        mask_folder: Path | None,  # where to write masks, if they are needed and none are given
        trained: Preprocessing | None = None,
        orienter: Orienter | None = None,
    ) -> None:
        self._settings = settings = _with_defaults(settings, trained) if trained else settings
        self._samples = samples
        self._mask_folder = mask_folder
        self._reader = Reader(settings.decoder, device, settings.strict, Progress(), settings.bit_depth)
        self._axis = trained.axis if trained else None
        self._margin = trained.margin if trained else 0.0
        self._orienter = orienter
        self._alignment = alignment = alignment_class(settings.align)(settings, samples, device)
        named = {"align": settings.align or "resize", "orient": settings.orient or alignment.default_orient}
        if named["align"] != "eye":
            samples.require_own_images()
        for name in () if alignment.uses_maps else (*MAP_FLAGS, "segmenter"):
            if getattr(settings, name) != getattr(AlignSettings, name):
                problem = f"--{name} has no use with --align {named['align']}"
                raise EarsweepError(f"{problem}. Add --align fan or --align mask.")
        if named["orient"] == "auto" and self._axis is not None:
            margin = [self._margin] if self._margin else []
            named["orientation_fingerprint"] = fingerprint([self._axis.numpy(), *margin])
        if named["orient"] == "labels":
            named["sides_fingerprint"] = fingerprint(sorted(right_sides(samples)))
        self.identity = PreprocessingIdentity.from_json(
            named | alignment.identity | {"bit_depth": settings.bit_depth}
        )
        if not multiprocessing.current_process().daemon:  # a Dask worker leaves the warning to its client
            self._reader.check_range(samples)

    def for_samples(self, samples: Samples) -> "Preprocessor":
        """Return a preprocessor of other images that shares this one's decoder and orienter.

        It is only for preprocessing that needs nothing but pixels.
        """
        assert self.identity.align == "resize" and self.identity.orient != "labels"
        other = copy.copy(self)
        other._samples = samples
        return other

    def orienter(self) -> Orienter:
        """Return the model behind `--orient auto`, which is loaded on first use."""
        if self._orienter is None:
            self._orienter = Orienter.pretrained(self._settings.random_weights, self._axis, self._margin)
        return self._orienter.to(self._reader.device)

    def learn_orientation(self, progress: Progress) -> None:
        """Learn `--orient auto`'s axis from a sample, for a job that then reads the set in parts."""
        if self.identity.orient == "auto" and not self.orienter().has_axis:
            few = self._samples.take(evenly_spaced(len(self._samples), orient.SAMPLE))
            reader = replace(self._reader, progress=progress)
            sides = self.orienter().sides(reader.decode(few, orient.SIZE).values, progress)
            log_uncertain_sides(sides.uncertain.sum(), len(sides.uncertain))

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing that a trained model stores. Read it once the orientation is learned."""
        made = self.identity
        named = Preprocessing(made.align, made.orient, made.map, self._settings.eye_ratio)
        if made.orient != "auto":
            return named
        return replace(named, axis=self.orienter().axis.cpu(), margin=self.orienter().margin)

    def _make_masks(self, progress: Progress) -> None:
        if self._alignment.needs_masks:
            assert self._mask_folder
            log.info("No masks were given: making model-labelled ones in %s.", self._mask_folder)
            writer = MaskWriter(self._samples, self._mask_folder, replace(self._reader, progress=progress))
            writer.write(self._settings, self._settings.overwrite)
            self._alignment.use_masks(find_sidecars(self._samples, self._mask_folder, "mask", [".png"]) or {})

    def for_workers(self, settings: S, progress: Progress | None = None) -> S:
        """Make any missing masks here, and return settings that give them to Dask workers as files."""
        if not self.identity.segmenter:
            return settings
        self._make_masks(progress or Progress())
        return replace(settings, masks=self._mask_folder, map=self.identity.map)

    def _process(
        self,
        samples: Samples,
        size: Size,
        reader: Reader,
        mirrored: Collection[str] | None = None,  # an earlier decision, to repeat
        orient_size: Size = orient.SIZE,  # of the plain resize that `--orient auto` looks at
    ) -> Pixels:
        uncertain = None
        if mirrored is None and self.identity.orient == "auto":
            plain = reader.decode(samples, orient_size)
            samples = plain.samples
            sides = self.orienter().sides(plain.values, reader.progress)
            rows = np.flatnonzero(sides.mirror)
            uncertain = list(compress(samples.paths, sides.uncertain))
            mirrored = [samples.paths[row] for row in rows.tolist()]
            if self.identity.align == "resize" and size == orient_size:  # no need to decode again
                for batch in split_rows(to_device(rows, plain.values.device), tuning.DECODE_BATCH):
                    plain.values[batch] = plain.values[batch].flip(2)
                return replace(plain, mirrored=mirrored, uncertain_side=uncertain)
            del plain
        elif mirrored is None and self.identity.orient == "labels":
            labelled = zip(samples.paths, samples.column("side"), strict=True)
            if blank := [path for path, side in labelled if not side]:
                log.warning("%d images have no side and are not mirrored, such as %s.", len(blank), blank[0])
            mirrored = right_sides(samples)
        if self._alignment.needs_masks:  # only `--dry-run` comes here without its masks
            return reader.decode(samples, size, set(mirrored or ()))
        aligned = self._alignment.pixels(samples, size, set(mirrored or ()), reader)
        usable = set(aligned.samples.paths)
        return replace(aligned, uncertain_side=uncertain and [path for path in uncertain if path in usable])

    def pixels(self, size: Size, progress: Progress, mirrored: Collection[str] | None = None) -> Pixels:
        """Preprocess all samples. `mirrored` repeats an earlier run's orientation, so no pixel changes."""
        self._make_masks(progress)
        pixels = self._process(self._samples, size, replace(self._reader, progress=progress), mirrored)
        if self.identity.orient == "auto":
            log.info("%d of %d images are mirrored.", len(pixels.mirrored), len(pixels.samples))
            log_uncertain_sides(len(pixels.uncertain_side or ()), len(pixels.samples))
        warn_of_problems(pixels.samples.skipped, pixels.fallbacks)
        return pixels

    def part(self, rows: Sequence[int], sizes: Sequence[Size], orient_size: Size, progress: Progress) -> Part:
        """Preprocess some samples at each size. The first size decides which images are mirrored."""
        self._make_masks(progress)
        samples = replace(self._samples.take(rows), skipped=())
        orient_size = orient_size if self.identity.align == "resize" else orient.SIZE
        try:
            first = self._process(samples, sizes[0], self._reader, orient_size=orient_size)
            others = [self._process(first.samples, size, self._reader, first.mirrored) for size in sizes[1:]]
        except NothingUsable as error:
            return Part(replace(samples.take([]), skipped=error.skipped), [], [], [])
        values = [pixels.values for pixels in (first, *others)]
        return Part(first.samples, values, first.fallbacks, first.uncertain_side or [])

    def time_sample(self, size: Size, count: int) -> tuple[Pixels, dict[str, float]]:
        """Preprocess about `count` images for `--dry-run`, and estimate the seconds that all would take."""
        settings = self._settings
        total = len(self._samples)
        if self.identity.orient == "auto":
            self.orienter()  # loading it is no cost per image
        few = self._samples.only(evenly_spaced(total, count))
        start = time.perf_counter()
        pixels = self._process(few, size, self._reader)
        seconds = {"decode": (time.perf_counter() - start) / len(few) * total}
        self._orienter = None  # its axis was learned from these few
        if self._alignment.needs_masks:
            segmenter = load_segmenter(settings.segmenter, settings.input_size, self._reader.device)
            blank = torch.zeros(segmenter.batch, segmenter.size, segmenter.size, 3, dtype=torch.uint8)
            each = best_seconds(lambda: segmenter(blank), self._reader.device) / len(blank)
            seconds["segment"] = each * min(settings.distil or total, total)
        return pixels, seconds
