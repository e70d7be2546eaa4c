"""Samples to model-ready pixels: decode, orient and align. Every command that reads images uses this path."""

import logging
import time
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from earsweep.alignment import orient
from earsweep.alignment.base import Aligned
from earsweep.alignment.landmark_model import MODEL_FLAGS
from earsweep.alignment.methods import alignment_class
from earsweep.alignment.orient import Orienter, Sides, right_sides
from earsweep.alignment.segmenter import load_segmenter
from earsweep.core import tuning
from earsweep.core.batches import Batched, split_rows
from earsweep.core.device import move_module, to_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.size import Size
from earsweep.core.timing import best_seconds
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.data.sidecars import find_sidecars
from earsweep.features.network import Preprocessing
from earsweep.imaging.decoder import Batch
from earsweep.imaging.pixels import (
    Decoding,
    NothingUsable,
    Pixels,
    Reader,
    empty_pixels,
    keep_digests,
    require_usable,
)
from earsweep.imaging.readers import View
from earsweep.locating.crop_check import is_checked, require_ear_crops
from earsweep.pipeline.masks import MaskWriter
from earsweep.settings.base import option
from earsweep.settings.shared import AlignSettings, ImageSettings
from earsweep.store.fingerprint import DIGEST_LENGTH, fingerprint
from earsweep.store.identity import PreprocessingIdentity
from earsweep.store.rows import Skipped

log = logging.getLogger(__name__)

MASK_FOLDER = ".masks"  # inside --out; hidden, so that a folder of canvases is still a set of images
EXAMPLES = 40  # images on a contact sheet
MAP_FLAGS = ("map", "masks", "landmarks", *MODEL_FLAGS, "distil")

S = TypeVar("S", bound=ImageSettings)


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


def _require_sides(samples: Samples, align: str, is_default: bool) -> None:
    """Raise if an image has no side, unless `--orient labels` was asked for. It may face the wrong way."""
    usable = samples.column("x") if align == "eye" else samples.paths  # an eye with no position is skipped
    rows = compress(zip(samples.paths, samples.column("side"), strict=True), usable)
    if blank := [path for path, side in rows if not side]:
        cause = f"{len(blank):,} image(s) have no side, such as {blank[0]}"
        if is_default:
            remedy = "Write L or R for each, or add --orient labels to leave them as they are."
            raise EarsweepError(f"{samples.source}: {cause}. {remedy}")
        log.warning("%s. They are not mirrored.", cause)


def _mirror(pixels: Pixels, paths: Container[str]) -> Pixels:
    """Mirror the images with these paths, in place."""
    rows = np.flatnonzero([path in paths for path in pixels.samples.paths])
    for batch in split_rows(rows, tuning.DECODE_BATCH):
        index = to_device(batch, pixels.values.device)
        pixels.values[index] = pixels.values[index].flip(2)
    return replace(pixels, mirrored=[pixels.samples.paths[row] for row in rows.tolist()])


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
        batch: int | None = None,  # of the stream
        orients: bool = False,  # whether to turn all ears one way if `--orient` is not given
    ) -> None:
        is_default = settings.orient is None
        orients = orients and is_default
        self._settings = settings = _with_defaults(settings, trained) if trained else settings
        self._samples = samples
        self._mask_folder = mask_folder
        self.reader = Reader(settings.decoder, device, settings.strict, Progress(), settings.bit_depth, batch)
        self._axis = trained.axis if trained else None
        self._margin = trained.margin if trained else 0.0
        self._orienter = orienter
        self._ahead: Decoding | None = None
        self._measurers: dict[Size, Batched] = {}  # of the orienter, which keep their CUDA graphs
        self._alignment = alignment = alignment_class(settings.align)(settings, samples, device)
        default = alignment.default_orient or (orient.default_method(samples) if orients else "none")
        named = {
            "align": settings.align or "resize",
            "orient": default if orients else settings.orient or default,
        }
        if named["align"] != "eye":
            samples.require_own_images()
        for name in () if alignment.uses_maps else (*MAP_FLAGS, "segmenter"):
            if getattr(settings, name) != getattr(AlignSettings, name):
                problem = f"{option(name)} has no use with --align {named['align']}"
                raise EarsweepError(f"{problem}. Add --align fan or --align mask.")
        if named["orient"] == "auto" and self._axis is not None:
            margin = [self._margin] if self._margin else []
            named["orientation_fingerprint"] = fingerprint([self._axis.numpy(), *margin])
        if named["orient"] == "labels":
            _require_sides(samples, named["align"], is_default)
            named["sides_fingerprint"] = fingerprint(sorted(right_sides(samples)))
        self.identity = PreprocessingIdentity.from_json(
            named | alignment.identity | {"bit_depth": settings.bit_depth}
        )

    def orienter(self) -> Orienter:
        """Return the model behind `--orient auto`, which is loaded on first use."""
        if self._orienter is None:
            self._orienter = Orienter.pretrained(self._settings.random_weights, self._axis, self._margin)
        return move_module(self._orienter, self.reader.device)

    def orientation_sample(self) -> Samples:
        """Return the images from which `learn_orientation` learns."""
        return self._samples.take(evenly_spaced(len(self._samples), orient.SAMPLE))

    def learn_orientation(self, progress: Progress) -> None:
        """Learn `--orient auto`'s axis from a sample, for a job that then streams the set."""
        if self.identity.orient == "auto" and not self.orienter().has_axis:
            sides = self._unheld_sides(self.orientation_sample(), progress)[1]
            log_uncertain_sides(sides.uncertain.sum(), len(sides.uncertain))

    def use_orientation(self, axis: torch.Tensor, margin: float) -> None:
        """Take the axis and the margin that were learned earlier, or in another process."""
        self._axis, self._margin, self._orienter = axis, margin, None
        self._measurers.clear()

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing that a trained model stores. Read it once the orientation is learned."""
        made = self.identity
        named = Preprocessing(made.align, made.orient, made.map, self._settings.eye_ratio)
        if made.orient != "auto":
            return named
        return replace(named, axis=self.orienter().axis.cpu(), margin=self.orienter().margin)

    def make_masks(self, progress: Progress, rows: Sequence[int] | None = None) -> None:
        """Make the masks that are needed and not given: of all samples, or of these rows."""
        if self._alignment.needs_masks:
            assert self._mask_folder
            if self._settings.segmenter.startswith("hf:") and is_checked(self._settings):
                require_ear_crops(self._samples, self._settings.bit_depth)
            samples = self._samples if rows is None else self._samples.take(rows)
            if rows is not None:  # the rows may be others when the job resumes
                self._mask_folder /= samples.fingerprint
            log.info("No masks were given: making model-labelled ones in %s.", self._mask_folder)
            writer = MaskWriter(samples, self._mask_folder, replace(self.reader, progress=progress))
            masks: dict[str, Path | None] = dict.fromkeys(samples.paths)
            with suppress(NothingUsable):  # the stream then lists them, and an update has other images
                writer.write(self._settings, self._settings.overwrite)
                masks = find_sidecars(samples, self._mask_folder, "mask", [".png"]) or {}
            self._alignment.use_masks(masks)

    def for_workers(self, settings: S, progress: Progress | None = None) -> S:
        """Make any missing masks here, and return settings that give them to Dask workers as files."""
        if not self.identity.segmenter:
            return settings
        self.make_masks(progress or Progress())
        return replace(settings, masks=self._mask_folder, map=self.identity.map)

    def input_digests(self, rows: Sequence[int]) -> list[str]:
        """Digest what each row's pixels depend on besides its file and the encoder; "" if nothing."""
        samples, made = self._samples, self.identity
        if made.align == "resize" and made.orient != "labels" and not (made.bit_depth or samples.has_boxes):
            return [""] * len(rows)
        right = self._right_sides
        inputs = ((self._alignment.inputs(samples, row), samples.paths[row] in right) for row in rows)
        boxes = (samples.box(row) or () for row in rows)
        return [
            fingerprint([*own, made.bit_depth, *box])[:DIGEST_LENGTH]
            for own, box in zip(inputs, boxes, strict=True)
        ]

    @cached_property
    def _right_sides(self) -> set[str]:
        """The paths that `--orient labels` mirrors."""
        return right_sides(self._samples) if self.identity.orient == "labels" else set()

    def batches(
        self,
        rows: Sequence[int] | np.ndarray,
        sizes: Sequence[Size],
        mirrored: Container[str] | None = None,  # an earlier decision, to repeat
        shown: Sequence[int] = (),  # rows to give examples of
        samples: Samples | None = None,  # a subset, or under a plain resize any other images
    ) -> Iterator[Aligned]:
        """Stream some rows: decoded, oriented, and aligned to each size.

        `--orient auto` needs its axis by now, and decides on the device. It looks at the first size if that
        is a plain resize, as it must in ONNX.
        """
        samples, alignment = self._samples if samples is None else samples, self._alignment
        decides = mirrored is None and self.identity.orient == "auto"
        chosen = self._right_sides if mirrored is None else mirrored
        plain = View(sizes[0] if self.identity.align == "resize" else orient.SIZE)
        if decides and plain.size not in self._measurers:
            self._measurers[plain.size] = self.orienter().measurer(plain.size, self.orienter().axis)

        def oriented(batch: Batch) -> Aligned:
            if decides and batch.pixels and self._orienter:
                evidence, margin = self._measurers[plain.size](batch.pixels[plain]), self._orienter.margin
                return Aligned(batch, evidence < -margin, evidence.abs() < margin)
            flags = [samples.paths[row] in chosen for row in batch.usable] if chosen else []
            return Aligned(batch, np.array(flags) if any(flags) else None)

        views = alignment.views(sizes) + [plain] * decides
        decoded = self.reader.stream(samples, rows, views, alignment.crops(samples))
        for aligned in alignment.align(map(oriented, decoded), samples, sizes, shown):
            self.reader.check(samples, aligned.batch.unusable)
            yield aligned

    def _sides(self, plain: Pixels, progress: Progress) -> Sides:
        """Decide each image's side: from these pixels if they have the orienter's size, or its file."""
        view = View(orient.SIZE)

        def read(rows: np.ndarray) -> Iterable[torch.Tensor]:
            if plain.values.shape[1] != orient.SIZE:
                return (each.pixels[view] for each in self.reader.stream(plain.samples, rows, [view]))
            batches = split_rows(to_device(rows, plain.values.device), tuning.DECODE_BATCH)
            return (plain.values[batch] for batch in batches)

        return self.orienter().sides(len(plain.samples), read, progress)

    def _unheld_sides(self, samples: Samples, progress: Progress) -> tuple[Pixels, Sides]:
        """Decide each usable image's side in little memory: a large set is decoded twice."""
        size = orient.SIZE if len(samples) <= orient.SAMPLE else 1
        plain = replace(self.reader, progress=progress).decode(samples, size, on_host=True)
        return plain, self._sides(plain, progress)

    def _plain_sizes(self, size: Size, decides: bool) -> list[Size]:
        """List the sizes in which whole images are held: for the orienter, and under `--align resize`."""
        return [orient.SIZE] * decides + [size] * (self.identity.align == "resize")

    @contextmanager
    def decoding_ahead(self, size: Size) -> Iterator[None]:
        """Start to decode in a thread, for a call of `pixels` in this block that repeats no orientation.

        Networks, kernels and the writing of masks stay in the caller's thread, so they wait for that call.
        """
        sizes = self._plain_sizes(size, self.identity.orient == "auto")
        with ExitStack() as stack:
            if sizes and not self._alignment.needs_masks:
                self._ahead = Decoding(self.reader, self._samples, sizes)
                stack.callback(setattr, self, "_ahead", None)
                stack.enter_context(self._ahead.started())
            yield

    def _process(
        self, samples: Samples, size: Size, progress: Progress, mirrored: Collection[str] | None, hold: bool
    ) -> Pixels:
        """Orient and align all these samples, and with `hold` keep their pixels."""
        decides = mirrored is None and self.identity.orient == "auto"
        is_resize = self.identity.align == "resize"
        decoded: dict[Size, Pixels] = {}
        if hold and (sizes := self._plain_sizes(size, decides)):
            decoded = (self._ahead or Decoding(self.reader, samples, sizes)).finish(progress)
        uncertain = None
        if decides:
            if hold:
                sides = self._sides(plain := decoded[orient.SIZE], progress)
            else:
                plain, sides = self._unheld_sides(samples, progress)
            samples = plain.samples
            uncertain = list(compress(samples.paths, sides.uncertain))
            mirrored = list(compress(samples.paths, sides.mirror))
            if is_resize and not hold:  # all is known by now
                return replace(plain, mirrored=mirrored, uncertain_side=uncertain)
            del plain
        chosen = self._right_sides if mirrored is None else set(mirrored)
        if is_resize and hold:
            return replace(_mirror(decoded[size], chosen), uncertain_side=uncertain)
        del decoded
        values, filled = empty_pixels(len(samples) * hold, size, self.reader.device), 0
        unusable: dict[int, str] = {}
        fallbacks, fans, examples = [], [], []
        shown = evenly_spaced(len(samples), EXAMPLES * hold)
        with progress.task("Decoding", len(samples)) as advance:
            for each in self.batches(range(len(samples)), [size], chosen, shown, samples):
                keep_digests(samples, each.batch)
                unusable |= each.batch.unusable
                fallbacks += [(samples.paths[row], reason) for row, reason in each.fallbacks.items()]
                examples += each.examples
                for pixels in each.pixels if hold else ():
                    values[filled : filled + len(pixels)] = pixels
                    filled += len(pixels)
                    fans += [] if each.fans is None else [each.fans]
                advance(len(each.batch.rows))
        usable = require_usable(samples, unusable, self.reader.strict)
        flipped, kept = [path for path in usable.paths if path in chosen], set(usable.paths)
        notes = fallbacks, np.concatenate(fans, dtype=np.float32) if fans else None, examples
        uncertain = uncertain and [path for path in uncertain if path in kept]
        return Pixels(usable, values[:filled], self.reader.chosen_decoder, flipped, *notes, uncertain)

    def pixels(
        self, size: Size, progress: Progress, mirrored: Collection[str] | None = None, hold: bool = True
    ) -> Pixels:
        """Preprocess all samples. `mirrored` repeats an earlier run's orientation, so no pixel changes.

        Without `hold`, the result only says which images are usable and which are mirrored.
        """
        self.make_masks(progress)
        pixels = self._process(self._samples, size, progress, mirrored, hold)
        if self.identity.orient == "auto":
            log.info("%d of %d images are mirrored.", len(pixels.mirrored), len(pixels.samples))
            log_uncertain_sides(len(pixels.uncertain_side or ()), len(pixels.samples))
        warn_of_problems(pixels.samples.skipped, pixels.fallbacks)
        return pixels

    def time_sample(self, size: Size, count: int) -> tuple[Pixels, dict[str, float]]:
        """Preprocess about `count` images for `--dry-run`, and estimate the seconds that all would take."""
        settings = self._settings
        total = len(self._samples)
        if self.identity.orient == "auto":
            self.orienter()  # loading it is no cost per image
        few = self._samples.only(evenly_spaced(total, count))
        start = time.perf_counter()
        pixels = self._process(few, size, Progress(), None, hold=True)
        seconds = {"decode": (time.perf_counter() - start) / len(few) * total}
        self._orienter = None  # its axis was learned from these few
        if self._alignment.needs_masks:
            segmenter = load_segmenter(settings.segmenter, settings.input_size, self.reader.device)
            blank = torch.zeros(segmenter.batch, segmenter.size, segmenter.size, 3, dtype=torch.uint8)
            each = best_seconds(lambda: segmenter(blank), self.reader.device) / len(blank)
            seconds["segment"] = each * min(settings.distil or total, total)
        return pixels, seconds
