"""`table`: PaW-ViT's Table I. Every variant on every preprocessing, over several seeds and test sets."""

import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.reading import read_samples
from earsweep.data.samples import Samples
from earsweep.imaging.pixels import Reader
from earsweep.pipeline.exclusions import measured_rows, people_with
from earsweep.reporting.training_page import write_table_report
from earsweep.settings.shared import FANS, AlignSettings
from earsweep.settings.training import TableSettings, TrainSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.training import TableFolder
from earsweep.training.data import TrainingData, read_training_samples
from earsweep.training.recipes import apply_recipe
from earsweep.training.runner import follow, repeats, train_one, training_device
from earsweep.training.testing import HeldOutSet

log = logging.getLogger(__name__)


def _for_row(settings: TrainSettings, row: str) -> TrainSettings:
    """Return the settings of a table row: `resize`, `mask`, a fan, or the name of a map for the fan."""
    if row == "resize":
        unused = ("map", "masks", "landmarks", "distil", "segmenter")
        return replace(settings, align=row, **{name: getattr(AlignSettings, name) for name in unused})
    if row in ("mask", *FANS):
        return replace(settings, align=row, map=None)
    return replace(settings, align="fan", map=row)


def _test_samples(
    settings: TableSettings, seen: Collection[str], progress: Progress
) -> Iterator[tuple[Samples, TrainingOverlap]]:
    """Yield each test set without the people who have a picture in the training set or a `seen` one."""
    reader = Reader("pillow", torch.device("cpu"), False, progress)
    pictures = set(reader.survey(read_training_samples(settings), {}).values())
    for test in settings.tests:
        samples = read_samples(test)
        persons = samples.persons
        trained = {persons[row] for row, image in reader.survey(samples, {}).items() if image in pictures}
        rows, overlap = measured_rows(
            samples, trained | people_with(samples, seen), settings.include_training
        )
        yield samples.only(rows), overlap


def _test_names(settings: TableSettings) -> list[str]:
    per_test = {"--test-masks": settings.test_masks, "--test-landmarks": settings.test_landmarks}
    for flag, folders in per_test.items():
        if len(folders) not in (0, len(settings.tests)):
            raise EarsweepError(f"{flag}: give one for each of --tests, in the same order.")
    names = [test.resolve().name.removesuffix(".csv") for test in settings.tests]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def table(settings: TableSettings, progress: Progress) -> Path | None:
    """Train each architecture on each preprocessing with each seed, and test it on each test set.

    Returns the report's path. Under `torchrun`, the other processes only help to train, and return None.
    """
    with training_device(settings.device) as (device, group):
        if group.rank:
            follow(device, group)
            return None
        folder = TableFolder(settings.out)
        names = _test_names(settings)
        base = TrainSettings.taken_from(settings)
        masks = folder.path / ".masks"
        landmark_model = settings.landmarks if settings.landmarks and settings.landmarks.is_file() else None

        def test_sets(row: str) -> Iterator[HeldOutSet]:
            for number, test in enumerate(settings.tests):
                test_masks = settings.test_masks[number] if settings.test_masks else None
                landmarks = settings.test_landmarks[number] if settings.test_landmarks else landmark_model
                own = replace(base, data=test, overwrite=False, masks=test_masks, landmarks=landmarks)
                cache = masks / fingerprint([test.resolve().as_posix()])
                yield HeldOutSet(_for_row(own, row), tested[number], device, cache, progress)

        def training(row: str, arch: str) -> tuple[TrainSettings, TrainingData]:
            out = folder.path / "runs" / re.sub(r"[^\w.-]+", "-", f"{arch}-{row}").strip(".-")
            own, network = apply_recipe(replace(_for_row(base, row), arch=arch, out=out))
            return own, TrainingData(own, network, device, masks / "training", progress)

        # An unknown model, or a row that lacks its landmarks, must fail before anything is trained.
        seen = frozenset().union(*(training(settings.rows[0], arch)[1].trained_on for arch in settings.archs))
        tested, overlaps = zip(*_test_samples(settings, seen, progress), strict=True)
        for row in settings.rows:
            training(row, settings.archs[0])
            list(test_sets(row))

        with folder.claim({}, settings.overwrite):
            notices = [text for name, own in zip(names, overlaps, strict=True) for text in own.notices(name)]
            cells: list[dict[str, Any]] = []
            for row in settings.rows:
                tests = list(test_sets(row))
                sets: dict[object, TrainingData] = {}  # networks of one size and recipe share their pixels
                for arch in settings.archs:
                    own, data = training(row, arch)
                    data = sets.setdefault((own.size or arch, own.recipe), data)
                    for each in repeats(own):
                        log.info("Training %s on %s, seed %d.", arch, row, each.seed)
                        trained = train_one(each, data, device, group, progress)
                        cell = {"model": arch, "row": row, "seed": each.seed, "epochs": each.epochs}
                        for name, test in zip(names, tests, strict=True):
                            cells.append({**cell, "test": name, **test.metrics(trained)})
            outcome = {"cells": cells, "notices": notices, "images": trained.record()["images"]}
            folder.update(settings=settings.plain(), **outcome, complete=True)
            group.broadcast(None)
            return write_table_report(folder)
