"""`table`: PaW-ViT's Table I. Every variant on every preprocessing, over several seeds and test sets."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from earsweep.alignment.base import Pixels
from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.protocols import AllPairs, require_both_classes
from earsweep.data.reading import read_samples
from earsweep.features.models import load_network
from earsweep.features.network import Network
from earsweep.imaging.pixels import Reader
from earsweep.jobs.results import Training
from earsweep.jobs.train import TrainingData, follow, repeats, train_one
from earsweep.pipeline.preprocess import Preprocessor
from earsweep.pipeline.templates import score_templates
from earsweep.reporting.training_page import write_table_report
from earsweep.settings.shared import AlignSettings
from earsweep.settings.training import TableSettings, TrainSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.training import TableFolder, TrainingFolder
from earsweep.training.architectures import initial_network
from earsweep.training.group import local_device, process_group
from earsweep.training.loop import embeddings

log = logging.getLogger(__name__)


def _for_row(settings: TrainSettings, row: str) -> TrainSettings:
    """Any row but the first two is a fan on that map. `fan` alone takes the map that is given."""
    if row == "resize":
        unused = ("map", "masks", "landmarks", "distil", "segmenter")
        return replace(settings, align=row, **{name: getattr(AlignSettings, name) for name in unused})
    return replace(
        settings, align="mask" if row == "mask" else "fan", map=None if row in ("mask", "fan") else row
    )


class _TestSet:
    """One test set under one preprocessing. Its pixels are made when they are first needed."""

    def __init__(self, settings: TrainSettings, device: torch.device, home: Path, progress: Progress) -> None:
        self._settings, self._device, self._home, self._progress = settings, device, home, progress
        self._samples, self._pixels = read_samples(settings.data), dict[int, Pixels]()
        require_both_classes(AllPairs(self._samples.subjects), "all-pairs", self._samples)
        self._key = fingerprint(
            [self._samples.fingerprint, Preprocessor(settings, self._samples, device, home).identity]
        )

    def metrics(self, training: Training) -> dict[str, float]:
        """Kept in the training's record, so that a resumed table does not score again."""
        folder = TrainingFolder(training.model.parent)
        tested = folder.record().get("tests", {})
        if self._key not in tested:
            network = load_network(str(training.model), None, False)
            if network.size not in self._pixels:
                preprocessor = Preprocessor(
                    self._settings, self._samples, self._device, self._home, network.preprocessing
                )
                self._pixels[network.size] = preprocessor.pixels(network.size, self._progress)
            pixels = self._pixels[network.size]
            templates = embeddings(network, pixels.values, self._device)
            curve = score_templates(templates, AllPairs(pixels.samples.subjects), self._device).roc
            tested[self._key] = {"auc": curve.auc, "eer": curve.eer, "images": len(templates)}
            with folder.locked():
                folder.update(tests=tested)
        return tested[self._key]


def _shared_images(settings: TableSettings, names: list[str], progress: Progress) -> Iterator[str]:
    reader = Reader("pillow", torch.device("cpu"), False, progress)
    trained = set(reader.survey(settings.samples(), {}).values())
    for name, test in zip(names, settings.tests, strict=True):
        samples = read_samples(test)
        if shared := [row for row, image in reader.survey(samples, {}).items() if image in trained]:
            yield (
                f"{name} shares {len(shared):,} image(s) with the training set, "
                f"such as {samples.paths[shared[0]]}."
            )


def _test_names(settings: TableSettings) -> list[str]:
    for flag, folders in (
        ("--test-masks", settings.test_masks),
        ("--test-landmarks", settings.test_landmarks),
    ):
        if len(folders) not in (0, len(settings.tests)):
            raise EarsweepError(f"{flag}: give one for each of --tests, in the same order.")
    names = [test.resolve().name.removesuffix(".csv") for test in settings.tests]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def table(settings: TableSettings, progress: Progress) -> Path | None:
    with (
        use_device(local_device(settings.device)) as device,
        process_group(device) as group,
        torch.random.fork_rng([]),
    ):
        if group.rank:
            follow(device, group)
            return None
        folder, names, base = (
            TableFolder(settings.out),
            _test_names(settings),
            TrainSettings.taken_from(settings),
        )
        masks = folder.path / ".masks"

        def test_sets(row: str) -> Iterator[_TestSet]:
            for number, test in enumerate(settings.tests):
                maps = (
                    each[number] if each else None for each in (settings.test_masks, settings.test_landmarks)
                )
                own = replace(
                    base, data=test, overwrite=False, masks=next(maps), landmarks=next(maps) or model
                )
                yield _TestSet(
                    _for_row(own, row), device, masks / fingerprint([test.resolve().as_posix()]), progress
                )

        def training_set(row: str, network: Network) -> TrainingData:
            return TrainingData(_for_row(base, row), network, device, masks / "training", progress)

        # A row that lacks its landmarks must show now, and not after the rows before it are trained.
        model = settings.landmarks if settings.landmarks and settings.landmarks.is_file() else None
        networks = {
            arch: initial_network(arch, settings.size, settings.random_weights, 0) for arch in settings.archs
        }
        for row in settings.rows:
            training_set(row, networks[settings.archs[0]])
            list(test_sets(row))

        with folder.claim({}, settings.overwrite):
            notices, cells = list(_shared_images(settings, names, progress)), list[dict[str, Any]]()
            for notice in notices:
                log.warning("%s Its figures are too good.", notice)
            for row in settings.rows:
                tests, sets = list(test_sets(row)), dict[int, TrainingData]()
                for arch, network in networks.items():
                    data = sets[network.size] = sets.get(network.size) or training_set(row, network)
                    out = folder.path / "runs" / re.sub(r"[^\w.-]+", "-", f"{arch}-{row}").strip(".-")
                    for each in repeats(replace(_for_row(base, row), arch=arch, out=out)):
                        log.info("Training %s on %s, seed %d.", arch, row, each.seed)
                        training = train_one(each, data, device, group, progress)
                        cells += [
                            {
                                "model": arch,
                                "row": row,
                                "seed": each.seed,
                                "test": name,
                                **test.metrics(training),
                            }
                            for name, test in zip(names, tests, strict=True)
                        ]
            trained = TrainingFolder(out).record()["images"]
            folder.update(
                settings=settings.plain(), cells=cells, notices=notices, images=trained, complete=True
            )
            group.broadcast(None)
            return write_table_report(folder)
