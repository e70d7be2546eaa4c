"""`train`: a PaW-ViT from scratch, or a pretrained model fine-tuned, with CosFace."""

import logging
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from earsweep.alignment.base import Pixels
from earsweep.core.device import hardware, use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress, ignore
from earsweep.core.timing import Stopwatch
from earsweep.core.version import versions
from earsweep.data.samples import Samples
from earsweep.evaluation.thresholds import held_out_metrics, pair_scores
from earsweep.features.checkpoint import checkpoint_network, read_checkpoint, save_checkpoint
from earsweep.features.network import Network
from earsweep.jobs.results import Training, TrainResult
from earsweep.pipeline.preprocess import MASK_FOLDER, Preprocessor
from earsweep.reporting.training_page import write_training_report
from earsweep.settings.training import TrainSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.training import BEST, LAST, TrainingFolder
from earsweep.training.architectures import from_scratch, initial_network
from earsweep.training.group import ProcessGroup, local_device, process_group
from earsweep.training.loop import Schedule, Trainer, embeddings

log = logging.getLogger(__name__)

MAX_VALIDATED = 4096  # images
LEARNING_RATES = {True: 1e-3, False: 3e-4}  # by whether the network starts from scratch


@dataclass(frozen=True)
class TrainingSet:
    pixels: Tensor
    labels: Tensor  # classes
    held_pixels: Tensor  # of people who are not trained on
    held_subjects: np.ndarray


def _held_out(samples: Samples, share: float) -> np.ndarray:
    """[N] bool. The same people for every seed, so that repeats can be compared."""
    people, numbers = np.unique(samples.persons, return_inverse=True)
    count = max(2, round(share * len(people))) if share else 0
    held = np.isin(numbers, np.random.RandomState(0).permutation(len(people))[:count])
    subjects = samples.subjects[held]
    if share and (len(people) - count < 2 or len(np.unique(subjects)) == len(subjects)):
        log.warning("The set is too small to hold people out, so the last epoch counts as the best.")
        return np.zeros(len(samples), bool)
    return held


class TrainingData:
    """Its canvases are made when they are first needed, and once."""

    def __init__(
        self, settings: TrainSettings, network: Network, device: torch.device, home: Path, progress: Progress
    ) -> None:
        self._settings, self._size, self._progress = settings, network.size, progress
        self.samples = settings.samples()
        self.preprocessor = Preprocessor(settings, self.samples, device, home, network.preprocessing)
        labels = [self.samples.persons, self.samples.columns.get("side")]
        self.identity = self.preprocessor.identity | {
            "images_fingerprint": fingerprint([self.samples.fingerprint, *labels]),
            "decoder": settings.decoder,
            "validation": settings.validation,
        }

    @cached_property
    def prepared(self) -> Pixels:
        return self.preprocessor.pixels(self._size, self._progress)

    @cached_property
    def lessons(self) -> TrainingSet:
        samples, pixels = self.prepared.samples, self.prepared.values
        held, classes = _held_out(samples, self._settings.validation), samples.subjects
        if (
            self.identity["orient"] == "none" and "side" in samples.columns
        ):  # a class is then a subject's side
            sides = [side[:1].lower() for side in samples.columns["side"]]
            classes = np.unique(
                list(zip(map(str, classes), sides, strict=True)), axis=0, return_inverse=True
            )[1]
        names, labels = np.unique(classes[~held], return_inverse=True)
        if len(names) < 2:
            raise EarsweepError(f"{samples.source}: training needs usable images of two subjects at least.")
        rows = np.sort(np.random.RandomState(0).permutation(np.flatnonzero(held))[:MAX_VALIDATED])
        return TrainingSet(
            pixels[np.flatnonzero(~held).tolist()],
            torch.tensor(labels),
            pixels[rows.tolist()],
            samples.subjects[rows],
        )


def _schedule(settings: TrainSettings) -> Schedule:
    given = {entry.name: getattr(settings, entry.name) for entry in fields(Schedule)}
    given["learning_rate"] = settings.learning_rate or LEARNING_RATES[from_scratch(settings.arch)]
    return Schedule(**given)


def _validated(network: Network, lessons: TrainingSet, device: torch.device) -> dict[str, float | None]:
    if not len(lessons.held_subjects):
        return {"eer": None, "auc": None}
    metrics = held_out_metrics(
        [pair_scores(embeddings(network, lessons.held_pixels, device), lessons.held_subjects)]
    )
    return {name: metrics[name] for name in ("eer", "auc")}


def _best(history: list[dict[str, Any]]) -> dict[str, Any]:
    return max(history, key=lambda entry: (entry["auc"] or 0, entry["epoch"]))


def _trainer(order: dict[str, Any], device: torch.device, group: ProcessGroup) -> Trainer:
    if len(order["labels"]) < 2 * group.size:
        raise EarsweepError(f"{group.size} process(es) need {2 * group.size} training images at least.")
    trainer = Trainer(order["network"], order["pixels"], order["labels"], order["schedule"], device, group)
    if order["state"]:
        trainer.restore(order["state"])
    return trainer


def follow(device: torch.device, group: ProcessGroup) -> None:
    """What every process but the first does: join each training that the first announces."""
    while order := group.broadcast(None):
        trainer = _trainer(order, device, group)
        for number in range(order["first"], order["schedule"].epochs):
            trainer.epoch(number, ignore)
        _require_agreement(order["network"], group)


def _require_agreement(network: Network, group: ProcessGroup) -> None:
    own = fingerprint(weights.detach().cpu().numpy() for weights in network.module.parameters())
    if group.all_reduce(torch.tensor(own != group.broadcast(own), dtype=torch.int64)):
        raise RuntimeError("the processes ended with different weights")


def train_one(
    settings: TrainSettings, data: TrainingData, device: torch.device, group: ProcessGroup, progress: Progress
) -> Training:
    """One seed, into `settings.out`."""
    folder, schedule, watch = TrainingFolder(settings.out), _schedule(settings), Stopwatch(device)
    network = initial_network(settings.arch, settings.size, settings.random_weights, settings.seed)
    identity = {"arch": settings.arch, "size": network.size, "random_weights": settings.random_weights}
    identity |= asdict(schedule) | data.identity
    if not from_scratch(settings.arch):
        identity["weights_fingerprint"] = network.fingerprint()
    if not folder.earlier(identity, settings.overwrite).get("complete") or not (folder.path / BEST).exists():
        with watch.stage("prepare"):
            lessons = data.lessons
        with folder.claim(identity, settings.overwrite):
            folder.save_list("skipped", data.prepared.samples.skipped)
            folder.save_list("fallbacks", data.prepared.fallbacks)
            network, last = replace(network, preprocessing=data.preprocessor.preprocessing), {}
            if (folder.path / LAST).exists():
                last = read_checkpoint(folder.path / LAST)
                network.module.load_state_dict(
                    checkpoint_network(last, folder.path / LAST).module.state_dict()
                )
                log.info("Resuming after epoch %d.", len(last["history"]))
            history = last.get("history", [])
            order = {
                "network": network,
                "schedule": schedule,
                "state": last.get("trainer"),
                "first": len(history),
            }
            order |= {
                "pixels": lessons.pixels.cpu() if group.size > 1 else lessons.pixels,
                "labels": lessons.labels,
            }
            trainer = _trainer(group.broadcast(order), device, group)
            folder.update(
                settings=settings.plain(), images=len(lessons.labels), classes=int(lessons.labels.max()) + 1
            )
            folder.update(
                held_out=len(lessons.held_subjects),
                processes=group.size,
                versions=versions(),
                hardware=hardware(device),
            )

            with progress.task("Training", (schedule.epochs - len(history)) * trainer.steps) as advance:
                for number in range(len(history), schedule.epochs):
                    try:
                        with watch.stage("train"):
                            loss = trainer.epoch(number, advance)
                    except FloatingPointError as error:
                        raise EarsweepError(
                            f"{folder.path}: the loss turned NaN in epoch {number + 1}. "
                            f"The checkpoints of earlier epochs "
                            "are intact. Train again with a lower --learning-rate."
                        ) from error
                    with watch.stage("validate"):
                        history.append(
                            {"epoch": number + 1, "loss": loss, **_validated(network, lessons, device)}
                        )
                    with watch.stage("write"):  # the best first: `last.pt` says that an epoch is done
                        if _best(history) is history[-1]:
                            save_checkpoint(folder.path / BEST, network, validation=history[-1])
                        save_checkpoint(folder.path / LAST, network, trainer=trainer.state(), history=history)
                        folder.update(history=history)
            _require_agreement(network, group)
            if not (folder.path / BEST).exists():
                raise EarsweepError(
                    f"{folder.path / BEST}: is gone. Use {LAST}, or train again with --overwrite."
                )
            folder.update(history=history, best=_best(history), timings=watch.seconds())
            write_training_report(folder)
            folder.update(complete=True)
    best = folder.record()["best"]
    return Training(folder.path / BEST, settings.seed, best["epoch"], best["eer"], best["auc"])


def repeats(settings: TrainSettings) -> list[TrainSettings]:
    """The first seed goes into `out` itself, and each other into a folder below it."""
    seeds = range(settings.seed + 1, settings.seed + settings.repeats)
    return [settings, *(replace(settings, seed=seed, out=settings.out / f"seed-{seed}") for seed in seeds)]


def train(settings: TrainSettings, progress: Progress) -> TrainResult | None:
    """None in all processes but the first."""
    with (
        use_device(local_device(settings.device)) as device,
        process_group(device) as group,
        torch.random.fork_rng([]),
    ):
        if group.rank:
            follow(device, group)
            return None
        watch, network = (
            Stopwatch(device),
            initial_network(settings.arch, settings.size, settings.random_weights, 0),
        )
        data = TrainingData(settings, network, device, settings.out / MASK_FOLDER, progress)
        trainings = [train_one(each, data, device, group, progress) for each in repeats(settings)]
        group.broadcast(None)
    return TrainResult(settings.out, trainings, watch.seconds())
