"""One training's time, memory and disk space for `--dry-run`, from a few steps that are timed now."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import used_memory
from earsweep.core.footprint import footprint
from earsweep.core.progress import ignore
from earsweep.core.timing import best_seconds
from earsweep.features.checkpoint import save_checkpoint
from earsweep.settings.training import TrainSettings
from earsweep.training.architectures import initial_network
from earsweep.training.data import MAX_VALIDATED, TrainingData
from earsweep.training.group import ProcessGroup
from earsweep.training.loop import Trainer, TrainingTask, embeddings
from earsweep.training.runner import training_schedule

SMALL_BATCH = 4


class TrainingCost(NamedTuple):
    epoch: float  # seconds, with its validation and its checkpoints
    embed: float  # seconds per image of a test set
    memory: int  # the peak bytes in use on the device
    disk: int


def training_cost(
    settings: TrainSettings, data: TrainingData, pixels: Tensor, device: torch.device
) -> TrainingCost:
    """Time a step on some `pixels` at two batch sizes that are quick, and extend the line to the real one."""
    schedule, images = training_schedule(settings, data), len(data.samples)
    trained = max(2, round(images * (1 - settings.validation)))
    batch = min(schedule.batch, trained)
    sizes = sorted({max(2, min(batch, size)) for size in (SMALL_BATCH, tuning.SWEEP_BATCH(device))})
    steps, peaks = [], []
    for size in sizes:
        network, before = initial_network(settings), used_memory(device)
        some = pixels[[row % len(pixels) for row in range(size)]]
        labels = torch.linspace(0, max(1, int(data.samples.subjects.max())), size).long()
        task = TrainingTask(network, replace(schedule, batch=size), some, labels, 0, None, None)
        with footprint(device) as memory:
            trainer = Trainer(task, device, ProcessGroup())
            steps.append(_step_seconds(trainer, device))
        peaks.append(before + memory.bytes)
        if size < sizes[-1]:
            del trainer, task, network
    embed = best_seconds(lambda: embeddings(network, some, device), device) / len(some)
    with TemporaryDirectory() as scratch:
        start = time.perf_counter()
        save_checkpoint(Path(scratch, "best"), network)
        save_checkpoint(Path(scratch, "last"), network, trainer=trainer.state())
        writing, disk = (
            time.perf_counter() - start,
            sum(file.stat().st_size for file in Path(scratch).iterdir()),
        )
    validating = min(images - trained, MAX_VALIDATED) * embed
    epoch = trained / batch * _extended(sizes, steps, batch) + validating + writing
    return TrainingCost(epoch, embed, round(_extended(sizes, peaks, batch)), disk)


def _step_seconds(trainer: Trainer, device: torch.device) -> float:
    def step() -> None:
        with suppress(FloatingPointError):  # these labels mean nothing
            trainer.epoch(0, ignore)

    return best_seconds(step, device)


def _extended(sizes: list[int], values: list[float] | list[int], size: int) -> float:
    """Continue a cost from two batch sizes to a larger one. It never falls, nor outgrows the batch."""
    slope = (values[-1] - values[0]) / max(1, sizes[-1] - sizes[0])
    return values[-1] + float(np.clip(slope, 0, values[-1] / sizes[-1])) * (size - sizes[-1])
