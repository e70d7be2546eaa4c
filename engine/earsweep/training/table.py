"""The cells of `table`: train each architecture on each preprocessing, and measure it on each test set."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from earsweep.allpairs.single_row import score_templates
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.pairs import AllPairs
from earsweep.data.protocols import require_both_classes
from earsweep.data.reading import read_samples
from earsweep.data.samples import Samples
from earsweep.features.models import load_network
from earsweep.imaging.pixels import Pixels, Reader, pixel_bytes
from earsweep.pipeline.exclusions import measured_rows, people_with, require_few_skipped
from earsweep.pipeline.preprocess import MAP_FLAGS, MASK_FOLDER, Preprocessor
from earsweep.reporting.sweep_page import report_seconds
from earsweep.settings.shared import FANS, AlignSettings
from earsweep.settings.training import TableSettings, TrainSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.training import BEST, TrainingFolder
from earsweep.training.data import TrainingData, read_training_samples
from earsweep.training.estimate import TrainingCost, training_cost
from earsweep.training.group import ProcessGroup
from earsweep.training.loop import embeddings
from earsweep.training.recipes import apply_recipe
from earsweep.training.runner import repeats, train_one

log = logging.getLogger(__name__)

TIMED_IMAGES = 64  # for `--dry-run`


class HeldOutSet:
    """One test set under one preprocessing. Its pixels are made when they are first needed."""

    def __init__(
        self, settings: TrainSettings, samples: Samples, device: torch.device, masks: Path, progress: Progress
    ) -> None:
        self._device = device
        self._progress = progress
        self._max_skipped = settings.max_skipped
        self._pixels: dict[object, Pixels] = {}  # by input size and preprocessing
        require_both_classes(AllPairs(samples.subjects), "all-pairs", samples)
        self._make_preprocessor = partial(Preprocessor, settings, samples, device, masks)
        self._key = fingerprint([samples.fingerprint, self._make_preprocessor().identity.to_json()])

    def metrics(self, folder: TrainingFolder) -> dict[str, float]:
        """Return a training's AUC and EER on this set. Its record caches them for a resumed table."""
        tested = folder.record().get("tests", {})
        if self._key not in tested:
            network = load_network(str(folder.path / BEST), None, False)
            preprocessor = self._make_preprocessor(network.preprocessing)
            if (kind := fingerprint([network.size, preprocessor.identity.to_json()])) not in self._pixels:
                self._pixels[kind] = preprocessor.pixels(network.size, self._progress)
            pixels = self._pixels[kind]
            require_few_skipped(pixels.samples, self._max_skipped)
            templates = embeddings(network, pixels.values, self._device)
            curve = score_templates(templates, AllPairs(pixels.samples.subjects), self._device).roc
            tested[self._key] = {"auc": curve.auc, "eer": curve.eer, "images": len(templates)}
            with folder.locked():
                folder.update(tests=tested)
        return tested[self._key]


def _for_row(settings: TrainSettings, row: str) -> TrainSettings:
    """Return the settings of a table row: `resize`, `mask`, a fan, or the name of a map for the fan."""
    if row == "resize":
        unused = (*MAP_FLAGS, "segmenter")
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


def _is_finished(settings: TrainSettings) -> bool:
    record = TrainingFolder(settings.out).resumed_record({}, settings.overwrite)
    return bool(record.get("complete")) and (settings.out / BEST).exists()


def _test_names(settings: TableSettings) -> list[str]:
    per_test = {"--test-masks": settings.test_masks, "--test-landmarks": settings.test_landmarks}
    for flag, folders in per_test.items():
        if len(folders) not in (0, len(settings.tests)):
            raise EarsweepError(f"{flag}: give one for each of --tests, in the same order.")
    names = [test.resolve().name.removesuffix(".csv") for test in settings.tests]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


@dataclass
class TableCost:
    """What the unfinished trainings of a table need. Batch, memory and pixels are the largest of any."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    images: int = 0
    trainings: int = 0
    epochs: int = 0
    batch: int = 0
    memory: int = 0
    pixels: int = 0
    disk: int = 0


class TableJob:
    """One `table` job. An unknown model, or a row that lacks its landmarks, fails when it is made."""

    def __init__(self, settings: TableSettings, out: Path, device: torch.device, progress: Progress) -> None:
        self._settings, self._out, self._device, self._progress = settings, out, device, progress
        self._names = _test_names(settings)
        self._base = TrainSettings.taken_from(settings, out=out)
        first = settings.rows[0]
        seen = frozenset().union(*(self._training(first, arch)[1].trained_on for arch in settings.archs))
        self._tested, self._overlaps = zip(*_test_samples(settings, seen, progress), strict=True)
        for row in settings.rows:
            self._training(row, settings.archs[0])
            list(self._test_sets(row))

    def _training(self, row: str, arch: str) -> tuple[TrainSettings, TrainingData]:
        masks = self._out / MASK_FOLDER / "training"
        out = self._out / "runs" / re.sub(r"[^\w.-]+", "-", f"{arch}-{row}").strip(".-")
        own, network = apply_recipe(replace(_for_row(self._base, row), arch=arch, out=out))
        return own, TrainingData(own, network, self._device, masks, self._progress)

    def _test_sets(self, row: str) -> Iterator[HeldOutSet]:
        settings = self._settings
        landmark_model = settings.landmarks if settings.landmarks and settings.landmarks.is_file() else None
        for number, test in enumerate(settings.tests):
            masks = settings.test_masks[number] if settings.test_masks else None
            landmarks = settings.test_landmarks[number] if settings.test_landmarks else landmark_model
            own = replace(self._base, data=test, overwrite=False, masks=masks, landmarks=landmarks)
            cache = self._out / MASK_FOLDER / fingerprint([test.resolve().as_posix()])
            yield HeldOutSet(_for_row(own, row), self._tested[number], self._device, cache, self._progress)

    def cost(self) -> TableCost:
        """Time a few images of each row, and a few steps of each network."""
        settings, total, tested = self._settings, TableCost(), sum(map(len, self._tested))
        costs: dict[object, TrainingCost] = {}
        for row in settings.rows:
            samples: dict[object, Pixels] = {}
            for arch in settings.archs:
                own, data = self._training(row, arch)
                total.images = images = len(data.samples)
                if not (count := sum(not _is_finished(each) for each in repeats(own))):
                    continue
                if (kind := (data.size, own.recipe)) not in samples:
                    samples[kind], loading = data.preprocessor.time_sample(data.size, TIMED_IMAGES)
                    for stage, seconds in loading.items():
                        total.seconds[stage] += seconds * (images + tested) / images
                if (work := (arch, *kind, own.augment)) not in costs:
                    costs[work] = training_cost(own, data, samples[kind].values, self._device)
                cost, epochs = costs[work], count * (own.epochs or 0)
                total.seconds[arch] += epochs * cost.epoch + count * tested * cost.embed
                total.trainings += count
                total.epochs += epochs
                total.disk += count * cost.disk
                total.batch, total.memory = max(total.batch, own.batch or 0), max(total.memory, cost.memory)
                # A training set is held twice: whole, and split.
                total.pixels = max(total.pixels, pixel_bytes(2 * images + tested, data.size))
        total.seconds["report"] = total.trainings * report_seconds() / 4  # each draws one plot
        return total

    def run(self, group: ProcessGroup) -> dict[str, Any]:
        """Train and test every cell with every seed. Return the entries for the table's record."""
        cells = []
        for row in self._settings.rows:
            tests = list(self._test_sets(row))
            sets: dict[object, TrainingData] = {}  # networks of one size and recipe share their pixels
            for arch in self._settings.archs:
                own, data = self._training(row, arch)
                data = sets.setdefault((own.size or arch, own.recipe), data)
                for each in repeats(own):
                    log.info("Training %s on %s, seed %d.", arch, row, each.seed)
                    trained = train_one(each, data, self._device, group, self._progress)
                    cell = {"model": arch, "row": row, "seed": each.seed, "epochs": each.epochs}
                    for name, test in zip(self._names, tests, strict=True):
                        cells.append({**cell, "test": name, **test.metrics(trained)})
        overlaps = zip(self._names, self._overlaps, strict=True)
        notices = [text for name, overlap in overlaps for text in overlap.notices(name)]
        return {"cells": cells, "notices": notices, "images": trained.record()["images"]}
