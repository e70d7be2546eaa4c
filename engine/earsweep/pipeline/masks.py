"""Write one model-labelled mask per image, for `segment` and for commands that lack the masks they need."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from earsweep.alignment import compact
from earsweep.alignment.geometry import hull_iou, stretch
from earsweep.alignment.mask_files import read_mask
from earsweep.alignment.sam import Sam
from earsweep.alignment.segmenter import Segmenter, checked_mask, load_segmenter
from earsweep.alignment.sheets import mask_sheet
from earsweep.core.batches import split_rows
from earsweep.core.device import is_gpu
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.core.version import versions
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.data.sidecars import relative_names
from earsweep.imaging.boxes import box_corners, size_of
from earsweep.imaging.image import upright_size
from earsweep.imaging.pixels import Reader, require_usable
from earsweep.pipeline.cluster import Workers, cluster
from earsweep.settings.shared import ClusterSettings, SegmenterSettings
from earsweep.settings.sweeping import SegmentSettings
from earsweep.store.pictures import FALLBACK_KEY, SEGMENTER, PictureFolder, save_sheet
from earsweep_kernels.fan import CANVAS
from earsweep_kernels.threads import in_threads

log = logging.getLogger(__name__)

SHOWN = 100  # images on the contact sheet
HELD_OUT = 10  # one in so many of the teacher's masks measures the student
MIN_TEACHER_MASKS = 10
WORKER_IMAGES = 64  # that a worker gets at once

RowMask = tuple[int, np.ndarray, str]  # the row, its mask, and why it is a fallback


def _masks(
    segmenter: Segmenter, reader: Reader, samples: Samples, unusable: dict[int, str]
) -> Iterator[RowMask]:
    """Segment the samples and yield their checked masks. Files that fail are added to `unusable`."""

    def checked(found: tuple[int, np.ndarray]) -> RowMask:
        row, scores = found
        return row, *checked_mask(
            scores, size_of(box_corners(samples.box(row), upright_size(samples.files[row])))
        )

    found = reader.map(segmenter, samples, segmenter.size, unusable, "Segmenting", segmenter.batch)
    while batch := list(islice(found, segmenter.batch)):
        yield from in_threads(checked, batch)


def _set_up_worker(settings: SegmentSettings, device: torch.device) -> tuple[Segmenter, Reader]:
    segmenter = load_segmenter(settings.segmenter, settings.input_size, device)
    return segmenter, Reader(settings.decoder, device, settings.strict, Progress(), settings.bit_depth)


def _segment_part(tools: tuple[Segmenter, Reader], part: tuple[range, Samples]) -> tuple[list[RowMask], dict]:
    unusable: dict[int, str] = {}
    return list(_masks(*tools, part[1], unusable)), unusable


class MaskWriter:
    """Fills a folder with masks, and can resume. After `write`, its public attributes say what happened."""

    def __init__(self, samples: Samples, out: Path, reader: Reader) -> None:
        self._samples = self.usable = samples
        self._names = relative_names(samples, ".png")
        self._folder = PictureFolder(out)
        self._reader = reader
        self._done: set[int] = set()
        self._unusable: dict[int, str] = {}
        self.watch = Stopwatch(reader.device)
        self.reused = 0
        self.fallbacks: list[tuple[str, str]] = []
        self.hull_iou: float | None = None  # of a distilled network against its teacher

    def write(self, settings: SegmenterSettings, overwrite: bool) -> None:
        """Write the missing masks. With `--distil`, the segmenter labels a few and a student the rest."""
        samples = self._samples
        folder = self._folder
        self._reader.require_depth(samples)
        teacher = load_segmenter(settings.segmenter, settings.input_size, self._reader.device)
        credit = Path(settings.segmenter).name  # masks get shared, so they name no folder
        identity = {
            "pictures": "masks, model-labelled",
            "segmenter_fingerprint": teacher.fingerprint,
            "size": teacher.size,
            "distil": settings.distil,
            "images_fingerprint": samples.fingerprint,
        }
        if self._reader.bit_depth:
            identity["bit_depth"] = self._reader.bit_depth
        with folder.claim_pictures(identity, self._names, overwrite):
            self._done = {row for row, name in enumerate(self._names) if folder.has(name)}
            self.reused = len(self._done)
            taught = evenly_spaced(len(samples), min(settings.distil or len(samples), len(samples)))
            is_slow = isinstance(teacher, Sam) and not is_gpu(self._reader.device)
            if is_slow and len(taught) - self.reused > 1000:
                log.info("SAM is slow on a CPU. With --distil 400, it trains a fast network to take over.")
            with self.watch.stage("teacher"):
                self._label(teacher, taught, credit, settings)
            if len(taught) < len(samples):
                with self.watch.stage("distil"):
                    student = self._distil(taught, settings.random_weights)
                with self.watch.stage("student"):
                    self._label(student, range(len(samples)), f"a network distilled from {credit}")
            self.usable = require_usable(samples, self._unusable, self._reader.strict)
            self._write_summary()
            outcome = {"segmenter": settings.segmenter, "held_out_hull_iou": self.hull_iou}
            folder.update(**outcome, versions=versions(), complete=True)

    def _read(self, row: int) -> tuple[np.ndarray, str]:
        return read_mask(self._folder.path / self._names[row])

    def _write_summary(self) -> None:
        """Write the lists of skipped files and fallbacks, and the contact sheet."""
        done = sorted(self._done)
        notes = {row: self._read(row)[1] for row in done}
        self.fallbacks = [(self._samples.paths[row], note) for row, note in notes.items() if note]
        self._folder.save_list("skipped", self.usable.skipped)
        self._folder.save_list("fallbacks", self.fallbacks)
        shown = [done[index] for index in evenly_spaced(len(done), SHOWN)]
        pixels, masks = self._images_and_masks(shown, CANVAS)
        flags = [bool(notes[row]) for row in shown]
        cells = list(zip(pixels.numpy(), masks.numpy() >= 0.5, flags, strict=True))
        save_sheet(self._folder.path, mask_sheet(cells))

    def _label(self, segmenter: Segmenter, rows: Sequence[int], credit: str, settings: object = None) -> None:
        """Write the masks of those rows that have none yet. `settings` may name a cluster to make them on."""
        if not (todo := [row for row in rows if row not in self._done and row not in self._unusable]):
            return
        samples = self._samples.take(todo)
        unusable: dict[int, str] = {}
        on = settings if isinstance(settings, ClusterSettings) else ClusterSettings()
        with cluster(on) as workers:
            if workers:
                masks = self._from_workers(workers, on, samples, unusable)
            else:
                masks = _masks(segmenter, self._reader, samples, unusable)
            for index, mask, note in masks:
                text = {"Comment": f"Model-labelled by {credit}"} | ({FALLBACK_KEY: note} if note else {})
                self._folder.save(self._names[todo[index]], mask * np.uint8(255), text)
                self._done.add(todo[index])
        self._unusable |= {todo[index]: reason for index, reason in unusable.items()}

    def _from_workers(
        self, workers: Workers, settings: ClusterSettings, samples: Samples, unusable: dict[int, str]
    ) -> Iterator[RowMask]:
        step = min(WORKER_IMAGES, -(-len(samples) // workers.count))
        bare = replace(samples, skipped=(), filtered=frozenset())
        parts = [(rows, bare.take(rows)) for rows in split_rows(range(len(samples)), step)]
        with self._reader.progress.task("Segmenting", len(samples)) as advance:
            for (rows, _), (masks, failed) in workers.map(settings, _set_up_worker, _segment_part, parts):
                unusable |= {rows[index]: reason for index, reason in failed.items()}
                yield from ((rows[index], mask, note) for index, mask, note in masks)
                advance(len(rows))

    def _images_and_masks(self, rows: Sequence[int], size: int) -> tuple[torch.Tensor, torch.Tensor]:
        masks = np.stack([stretch(self._read(row)[0], size, size) for row in rows])
        return self._reader.decode(self._samples.only(rows), size).values.cpu(), torch.tensor(masks)

    def _distil(self, taught: Sequence[int], random_weights: bool) -> Segmenter:
        """Train or load the compact network, and measure it on masks of the teacher that it never saw."""
        path = self._folder.path
        reader = self._reader
        rows = [row for row in taught if row in self._done and not self._read(row)[1]]
        if len(rows) < MIN_TEACHER_MASKS:
            raise EarsweepError(
                f"{path}: only {len(rows)} masks passed their check, and distilling needs "
                f"{MIN_TEACHER_MASKS}. Raise --distil, or leave it out."
            )
        pixels, masks = self._images_and_masks(rows, compact.SIZE)
        test = torch.arange(len(rows)) % HELD_OUT == 0
        if (path / SEGMENTER).exists():
            student = compact.Compact.load(path / SEGMENTER, reader.device)
        else:
            pretrained = not random_weights
            student = compact.distil(pixels[~test], masks[~test], reader.device, pretrained, reader.progress)
            student.save(path / SEGMENTER)
        guesses = [checked_mask(scores, (compact.SIZE, compact.SIZE))[0] for scores in student(pixels[test])]
        self.hull_iou = float(np.mean(list(map(hull_iou, guesses, masks[test].numpy() >= 0.5))))
        return student
