"""`segment`: one model-labelled mask per image."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from earsweep.alignment import compact
from earsweep.alignment.geometry import hull_iou, stretch
from earsweep.alignment.maps import read_mask
from earsweep.alignment.sam import Sam
from earsweep.alignment.segmenter import Segmenter, checked_mask, load_segmenter
from earsweep.alignment.sheets import mask_sheet
from earsweep.core.device import retry_on_oom, use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.core.version import versions
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.data.sidecars import relative_names
from earsweep.imaging.image import upright_size
from earsweep.imaging.pixels import Reader, require_usable
from earsweep.jobs.results import PictureResult
from earsweep.pipeline.cluster import Workers, cluster
from earsweep.settings.base import Settings
from earsweep.settings.shared import ClusterSettings, SegmenterSettings
from earsweep.settings.sweeping import SegmentSettings
from earsweep.store.pictures import FALLBACK_KEY, SEGMENTER, PictureFolder
from earsweep_kernels.fan import CANVAS
from earsweep_kernels.threads import in_threads

log = logging.getLogger(__name__)

SHOWN = 100
HELD_OUT = 10  # one in so many of the teacher's masks measures the student
MIN_TEACHER_MASKS = 10
SHARE = 64  # images that a worker gets at once

Mask = tuple[int, np.ndarray, str]  # the row, its mask, and why it is a fallback


def segment(settings: SegmentSettings, progress: Progress) -> PictureResult:
    with use_device(settings.device) as device:
        samples = settings.samples(labelled=False)
        reader = Reader(settings.decoder, device, settings.strict, progress)
        return write_masks(samples, settings, settings.out, settings.overwrite, reader)


def write_masks(
    samples: Samples, settings: SegmenterSettings, out: Path, overwrite: bool, reader: Reader
) -> PictureResult:
    watch, folder, names = Stopwatch(reader.device), PictureFolder(out), relative_names(samples, ".png")
    teacher = load_segmenter(settings.segmenter, settings.input_size, reader.device)
    credit = Path(settings.segmenter).name  # masks get shared, so they name no folder
    identity = {
        "pictures": "masks, model-labelled",
        "segmenter_fingerprint": teacher.fingerprint,
        "size": teacher.size,
        "distil": settings.distil,
        "images_fingerprint": samples.fingerprint,
    }
    with folder.claim_pictures(identity, names, overwrite):
        job = _Masking(samples, names, folder, reader)
        reused, everyone, agreement = len(job.done), range(len(samples)), None
        if settings.distil and settings.distil < len(samples):
            lessons = evenly_spaced(len(samples), settings.distil)
            with watch.stage("teacher"):
                job.label(teacher, lessons, credit, settings)
            with watch.stage("distil"):
                student, agreement = job.student(lessons, settings.random_weights)
            with watch.stage("student"):
                job.label(student, everyone, f"a network distilled from {credit}")
        else:
            if isinstance(teacher, Sam) and reader.device.type == "cpu" and len(samples) - reused > 1000:
                log.info(
                    "SAM is slow on a CPU. With --distil 400, a fast network learns from it and takes over."
                )
            with watch.stage("teacher"):
                job.label(teacher, everyone, credit, settings)

        usable = require_usable(samples, job.unusable, reader.strict)
        done = sorted(job.done)
        notes = {row: read_mask(out / names[row])[1] for row in done}
        fallbacks = [(samples.paths[row], note) for row, note in notes.items() if note]
        folder.save_list("skipped", usable.skipped)
        folder.save_list("fallbacks", fallbacks)
        shown = [done[index] for index in evenly_spaced(len(done), SHOWN)]
        pixels, masks = job.pairs(shown, CANVAS)
        flags = [bool(notes[row]) for row in shown]
        folder.save_sheet(mask_sheet(list(zip(pixels.numpy(), masks.numpy() >= 0.5, flags, strict=True))))
        folder.update(
            segmenter=settings.segmenter, held_out_hull_iou=agreement, versions=versions(), complete=True
        )
    return PictureResult(
        out,
        "model-labelled masks",
        len(usable),
        reused,
        [*usable.skipped],
        fallbacks,
        watch.seconds(),
        agreement,
    )


def _masks(
    segmenter: Segmenter, reader: Reader, samples: Samples, rows: Sequence[int], unusable: dict[int, str]
) -> Iterator[Mask]:
    def checked(found: tuple[int, np.ndarray]) -> Mask:
        row, scores = found
        return row, *checked_mask(scores, upright_size(samples.files[row]))

    for usable, pixels in reader.stream(
        samples, segmenter.size, unusable, "Segmenting", rows, segmenter.batch
    ):
        scores = retry_on_oom(partial(_in_parts, segmenter, pixels), len(pixels), 1, "batch")
        yield from in_threads(checked, zip(usable, scores, strict=True))


def _in_parts(segmenter: Segmenter, pixels: torch.Tensor, batch: int) -> list[np.ndarray]:
    return [scores for part in pixels.split(batch) for scores in segmenter(part)]


def _set_up(settings: SegmentSettings, device: torch.device) -> tuple[Segmenter, Reader]:
    segmenter = load_segmenter(settings.segmenter, settings.input_size, device)
    return segmenter, Reader(settings.decoder, device, settings.strict, Progress())


def _segment_share(
    tools: tuple[Segmenter, Reader], share: tuple[list[int], Samples]
) -> tuple[list[Mask], dict[int, str]]:
    unusable: dict[int, str] = {}
    return list(_masks(*tools, share[1], range(len(share[1])), unusable)), unusable


class _Masking:
    def __init__(self, samples: Samples, names: list[str], folder: PictureFolder, reader: Reader) -> None:
        self._samples, self._names, self._folder, self._reader = samples, names, folder, reader
        self.done = {row for row, name in enumerate(names) if folder.has(name)}
        self.unusable: dict[int, str] = {}

    def label(
        self, segmenter: Segmenter, rows: Sequence[int], credit: str, settings: Settings | None = None
    ) -> None:
        """Write the masks of those rows that have none yet. `settings` may name a cluster to make them on."""
        todo = [row for row in rows if row not in self.done and row not in self.unusable]
        on = settings if isinstance(settings, ClusterSettings) else ClusterSettings()
        with cluster(on, needed=bool(todo)) as workers:
            masks = (
                self._from(workers, on, todo)
                if workers
                else _masks(segmenter, self._reader, self._samples, todo, self.unusable)
            )
            for row, mask, note in masks:
                text = {"Comment": f"Model-labelled by {credit}"} | ({FALLBACK_KEY: note} if note else {})
                self._folder.save(self._names[row], mask * np.uint8(255), text)
                self.done.add(row)

    def _from(self, workers: Workers, settings: ClusterSettings, todo: list[int]) -> Iterator[Mask]:
        step = min(SHARE, -(-len(todo) // workers.count))
        bare = replace(self._samples, skipped=(), filtered=frozenset())
        shares = [
            (rows, bare.take(rows))
            for rows in (todo[start : start + step] for start in range(0, len(todo), step))
        ]
        with self._reader.progress.task("Segmenting", len(todo)) as advance:
            for (rows, _), (masks, unusable) in workers.map(settings, _set_up, _segment_share, shares):
                self.unusable |= {rows[index]: reason for index, reason in unusable.items()}
                yield from ((rows[index], mask, note) for index, mask, note in masks)
                advance(len(rows))

    def pairs(self, rows: Sequence[int], size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The pixels and the written masks of finished rows."""
        masks = [stretch(read_mask(self._folder.path / self._names[row])[0], size, size) for row in rows]
        return self._reader.decode(self._samples.only(rows), size)[1].cpu(), torch.tensor(np.stack(masks))

    def student(self, lessons: Sequence[int], random_weights: bool) -> tuple[Segmenter, float]:
        """The compact network, and its mean hull IoU with the teacher on masks that it never saw."""
        path, device = self._folder.path, self._reader.device
        rows = [row for row in lessons if row in self.done and not read_mask(path / self._names[row])[1]]
        if len(rows) < MIN_TEACHER_MASKS:
            raise EarsweepError(
                f"{path}: only {len(rows)} masks passed their check, and distilling needs {MIN_TEACHER_MASKS}. "
                "Raise --distil, or leave it out."
            )
        pixels, masks = self.pairs(rows, compact.SIZE)
        held = torch.arange(len(rows)) % HELD_OUT == 0
        if (path / SEGMENTER).exists():
            student = compact.Compact.load(path / SEGMENTER, device)
        else:
            student = compact.distil(
                pixels[~held], masks[~held], device, not random_weights, self._reader.progress
            )
            student.save(path / SEGMENTER)
        guesses = [checked_mask(scores, (compact.SIZE, compact.SIZE))[0] for scores in student(pixels[held])]
        return student, float(np.mean(list(map(hull_iou, guesses, masks[held].numpy() >= 0.5))))
