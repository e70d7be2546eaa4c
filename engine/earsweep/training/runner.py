"""Train one seed into its folder: resume, epochs, validation and checkpoints, in one process or several."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch

from earsweep.core.device import provenance, use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress, ignore
from earsweep.core.timing import Stopwatch
from earsweep.evaluation.thresholds import held_out_metrics, pair_scores
from earsweep.features.checkpoint import checkpoint_network, read_checkpoint, save_checkpoint
from earsweep.features.network import Network, TrainingFacts
from earsweep.reporting.training_page import write_training_report
from earsweep.settings.training import TrainSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.training import BEST, FINE_TUNE, LAST, TrainingFolder
from earsweep.training.architectures import from_scratch, initial_network
from earsweep.training.data import TrainingData, TrainingSet
from earsweep.training.group import ProcessGroup, local_device, process_group
from earsweep.training.loop import Schedule, Trainer, TrainingTask, embeddings
from earsweep.training.teacher import load_teacher

log = logging.getLogger(__name__)


def training_schedule(settings: TrainSettings, data: TrainingData) -> Schedule:
    given = {name: value for name, value in vars(settings).items() if name in Schedule.__annotations__}
    return Schedule(**given, mirror_classes=data.is_oriented and "mirror" in given["augment"])


def _validate(network: Network, split: TrainingSet, device: torch.device) -> dict[str, float | None]:
    if not len(split.validation_subjects):
        return {"eer": None, "auc": None}
    templates = embeddings(network, split.validation_pixels, device)
    metrics = held_out_metrics([pair_scores(templates, split.validation_subjects)])
    return {name: metrics[name] for name in ("eer", "auc")}


def _best(history: list[dict[str, Any]], schedule: Schedule) -> dict[str, Any]:
    """Choose the epoch of `model.pt`. Fine-tuning takes the last, which leaves the held-out people unused."""
    if schedule.recipe == FINE_TUNE:
        return history[-1]
    return max(history, key=lambda entry: (entry["auc"] or 0, entry["epoch"]))


@contextmanager
def training_device(name: str) -> Iterator[tuple[torch.device, ProcessGroup]]:
    """Yield this process's device and its `torchrun` group. The caller's random state is restored afterwards.

    All processes but the first take part in its trainings before they yield, and then have nothing to do.
    """
    with use_device(local_device(name)) as device, process_group(device) as group, torch.random.fork_rng([]):
        while group.rank and (task := group.broadcast(None)):
            trainer = Trainer(task, device, group)
            for number in range(task.first_epoch, task.schedule.epochs):
                trainer.epoch(number, ignore)
            _require_agreement(task.network, group)
        yield device, group
        if not group.rank:
            group.broadcast(None)  # no more trainings


def _require_agreement(network: Network, group: ProcessGroup) -> None:
    """Raise in every process unless all of them ended with the same weights."""
    own = fingerprint(weights.detach().cpu().numpy() for weights in network.module.parameters())
    if group.all_reduce(torch.tensor(own != group.broadcast(own), dtype=torch.int64)):
        raise RuntimeError("the processes ended with different weights")


def train_one(
    settings: TrainSettings, data: TrainingData, device: torch.device, group: ProcessGroup, progress: Progress
) -> TrainingFolder:
    """Train one seed into `settings.out`, unless it is finished there. The recipe must be applied."""
    folder = TrainingFolder(settings.out)
    schedule = training_schedule(settings, data)
    watch = Stopwatch(device)
    teacher = load_teacher(settings.teacher, data.preprocessor.identity.align) if settings.teacher else None
    network = initial_network(settings)
    identity = {"arch": settings.arch, "size": network.size, **asdict(schedule), **data.identity}
    identity["random_weights"] = settings.random_weights
    identity["teacher_fingerprint"] = teacher and teacher.fingerprint()
    if not from_scratch(settings.arch):
        identity["weights_fingerprint"] = network.fingerprint()
    if folder.resumed_record(identity, settings.overwrite).get("complete") and (folder.path / BEST).exists():
        return folder
    with watch.stage("prepare"):
        split = data.split
    with folder.claim(identity, settings.overwrite):
        folder.save_list("skipped", data.pixels.samples.skipped)
        folder.save_list("fallbacks", data.pixels.fallbacks)
        seen = split.digests.union(*(each.training.images for each in (network, teacher) if each))
        facts = TrainingFacts(seen, mirror_sum="mirror" in schedule.augment)
        network = replace(network, preprocessing=data.preprocessing, training=facts)
        last = read_checkpoint(folder.path / LAST) if (folder.path / LAST).exists() else {}
        if history := last.get("history", []):
            network.module.load_state_dict(checkpoint_network(last, folder.path / LAST).module.state_dict())
            log.info("Resuming after epoch %d.", len(history))
        pixels = split.pixels.cpu() if group.size > 1 else split.pixels
        task = TrainingTask(
            network, schedule, pixels, split.labels, len(history), last.get("trainer"), teacher
        )
        trainer = Trainer(group.broadcast(task), device, group)
        classes = int(split.labels.max()) + 1
        folder.update(settings=settings.plain(), images=len(split.labels), classes=classes)
        folder.update(held_out=len(split.validation_subjects), processes=group.size, **provenance(device))

        with progress.task("Training", (schedule.epochs - len(history)) * trainer.steps) as advance:
            for number in range(len(history), schedule.epochs):
                try:
                    with watch.stage("train"):
                        loss = trainer.epoch(number, advance)
                except FloatingPointError as error:
                    raise EarsweepError(
                        f"{folder.path}: the loss turned NaN in epoch {number + 1}. The checkpoints of "
                        "earlier epochs are intact. Train again with a lower --learning-rate."
                    ) from error
                with watch.stage("validate"):
                    history.append({"epoch": number + 1, "loss": loss, **_validate(network, split, device)})
                with watch.stage("write"):  # the best first, since `last.pt` says that an epoch is done
                    if _best(history, schedule) is history[-1]:
                        save_checkpoint(folder.path / BEST, network, validation=history[-1])
                    save_checkpoint(folder.path / LAST, network, trainer=trainer.state(), history=history)
                    folder.update(history=history)
        _require_agreement(network, group)
        if not (best := folder.path / BEST).exists():
            raise EarsweepError(f"{best}: is gone. Use {LAST}, or train again with --overwrite.")
        folder.update(history=history, best=_best(history, schedule), timings=watch.seconds())
        write_training_report(folder)
        folder.update(complete=True)
    return folder


def repeats(settings: TrainSettings) -> list[TrainSettings]:
    """Return each seed's settings. The first seed trains into `out`, each other into a folder below it."""
    seeds = range(settings.seed + 1, settings.seed + settings.repeats)
    return [settings, *(replace(settings, seed=seed, out=settings.out / f"seed-{seed}") for seed in seeds)]
