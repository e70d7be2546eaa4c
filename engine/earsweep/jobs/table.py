"""`table`: PaW-ViT's Table I. Every variant on every preprocessing, over several seeds and test sets."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.reading import read_data, read_samples
from earsweep.features.network import Network
from earsweep.imaging.pixels import Reader
from earsweep.reporting.training_page import write_table_report
from earsweep.settings.shared import AlignSettings
from earsweep.settings.training import TableSettings, TrainSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.training import TableFolder
from earsweep.training.architectures import initial_network
from earsweep.training.data import TrainingData
from earsweep.training.runner import follow, repeats, train_one, training_device
from earsweep.training.testing import HeldOutSet

log = logging.getLogger(__name__)


def _for_row(settings: TrainSettings, row: str) -> TrainSettings:
    """Any row but the first two is a fan on that map. `fan` alone takes the map that is given."""
    if row == "resize":
        unused = ("map", "masks", "landmarks", "distil", "segmenter")
        return replace(settings, align=row, **{name: getattr(AlignSettings, name) for name in unused})
    return replace(
        settings, align="mask" if row == "mask" else "fan", map=None if row in ("mask", "fan") else row
    )


def _shared_images(settings: TableSettings, names: list[str], progress: Progress) -> Iterator[str]:
    reader = Reader("pillow", torch.device("cpu"), False, progress)
    trained = set(reader.survey(read_data(settings), {}).values())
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
    with training_device(settings.device) as (device, group):
        if group.rank:
            follow(device, group)
            return None
        folder, names, base = (
            TableFolder(settings.out),
            _test_names(settings),
            TrainSettings.taken_from(settings),
        )
        masks = folder.path / ".masks"

        def test_sets(row: str) -> Iterator[HeldOutSet]:
            for number, test in enumerate(settings.tests):
                maps = (
                    each[number] if each else None for each in (settings.test_masks, settings.test_landmarks)
                )
                own = replace(
                    base, data=test, overwrite=False, masks=next(maps), landmarks=next(maps) or model
                )
                yield HeldOutSet(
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
                        cell = {"model": arch, "row": row, "seed": each.seed}
                        for name, test in zip(names, tests, strict=True):
                            cells.append({**cell, "test": name, **test.metrics(training)})
            trained = training.record()["images"]
            folder.update(
                settings=settings.plain(), cells=cells, notices=notices, images=trained, complete=True
            )
            group.broadcast(None)
            return write_table_report(folder)
