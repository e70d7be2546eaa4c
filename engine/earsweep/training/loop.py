"""One training, epoch by epoch. An epoch's random numbers depend only on the seed and the epoch's number."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from earsweep.core import tuning
from earsweep.core.batches import Batched
from earsweep.core.device import has_bfloat16, to_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Advance
from earsweep.features.convnext import short_convnext
from earsweep.features.network import Network
from earsweep.store.training import FINE_TUNE, PAW_VIT
from earsweep.training.augment import Augment
from earsweep.training.group import ProcessGroup
from earsweep.training.losses import (
    CosFace,
    DistillationLoss,
    MapDistillationLoss,
    MiddleMap,
    PartLoss,
    sample_classes,
)
from earsweep.training.teacher import Teacher

WARM_UP = 0.1  # of all steps
MAX_GRADIENT_NORM = 5.0


def warm_up_and_decay(step: int, steps: int) -> float:
    """Return a step's share of the peak learning rate: it rises linearly, and then falls towards zero."""
    warm = max(1, round(WARM_UP * steps))
    return min((step + 1) / warm, (steps - step) / max(1, steps - warm))


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch: int  # over all processes
    learning_rate: float
    weight_decay: float
    scale: float
    margin: float
    class_share: float
    augment: tuple[str, ...]
    seed: int
    recipe: str = PAW_VIT
    mirror_classes: bool = False  # whether the mirror images of a class are another class
    part_share: float = 0  # of CosFace's loss

    def rate(self, step: int, steps: int) -> float:
        return self.learning_rate * warm_up_and_decay(step, steps)


@dataclass(frozen=True)
class TrainingTask:
    """One training, as the first process sends it to the others."""

    network: Network
    schedule: Schedule
    pixels: Tensor  # [N, H, W, 3] uint8, on any device
    labels: Tensor  # [N] classes, on the CPU
    first_epoch: int
    state: Mapping[str, Any] | None  # of the trainer, when resuming
    teacher: Network | None


class _WithLoss(nn.Module):
    """A network with its losses, whose attribute names are keys in `last.pt`."""

    def __init__(
        self,
        network: Network,
        classes: int,
        schedule: Schedule,
        teacher: Teacher | None,
        middle: MiddleMap | None,
    ) -> None:
        super().__init__()
        self.module = network.module
        self._middle, self._share = middle, schedule.part_share
        width = self.module.get_parameter("embedding.weight").numel()
        self.head = CosFace(classes, width, schedule.scale, schedule.margin)
        self.imitation: nn.Module | None = None
        if teacher and teacher.shape and middle:
            self.imitation = MapDistillationLoss(middle.layer.channels, teacher.channels)
        elif teacher:
            self.imitation = DistillationLoss(width, teacher.width)
        self.parts = (
            PartLoss(middle, classes, schedule.scale, schedule.margin) if middle and self._share else None
        )

    def forward(self, images: Tensor, labels: Tensor, sampled: Tensor, targets: Tensor | None) -> Tensor:
        values, maps = self._middle.run(self.module, images) if self._middle else (self.module(images), None)
        loss = (1 - self._share) * self.head(values, labels, sampled)
        if self.parts:
            loss = loss + self._share * self.parts(maps, labels, sampled)
        if self.imitation:
            taught = maps if isinstance(self.imitation, MapDistillationLoss) else values
            loss = loss + self.imitation(taught, targets)
        return loss


class Trainer:
    """Trains a network with CosFace and AdamW. Each process of the group takes its share of every batch."""

    def __init__(self, task: TrainingTask, device: torch.device, group: ProcessGroup) -> None:
        network, schedule, labels = task.network, task.schedule, task.labels
        if len(labels) < 2 * group.size:
            raise EarsweepError(f"{group.size} process(es) need {2 * group.size} training images at least.")
        short = short_convnext(network)
        # A shortened network ends in a map that is fine enough to learn a teacher's, position by position.
        learns_map = bool(short and task.teacher)
        middle = MiddleMap(network) if schedule.part_share or learns_map else None
        shape = middle.shape if middle and learns_map else None
        self._teacher = Teacher(task.teacher, shape).to(device) if task.teacher else None
        self._task = task
        self._device = device
        self._group = group
        self._classes = (int(labels.max()) + 1) * (2 if schedule.mirror_classes else 1)
        self._augment = Augment(schedule.augment)
        # Batches are made even, and no process gets a single image, which BatchNorm cannot take.
        self.steps = max(1, min(-(-len(labels) // schedule.batch), len(labels) // (2 * group.size)))

        torch.manual_seed(schedule.seed)
        self._unwrapped = _WithLoss(network, self._classes, schedule, self._teacher, middle)
        self._unwrapped.requires_grad_().to(device)
        for name in short.frozen if short else ():
            network.module.get_submodule(name).requires_grad_(False)
        self._model: nn.Module = self._unwrapped
        if group.size > 1:
            self._model = DistributedDataParallel(self._unwrapped, find_unused_parameters=True)
        parameters = self._unwrapped.parameters()
        self._optimiser = torch.optim.AdamW(parameters, weight_decay=schedule.weight_decay, fused=True)
        in_bfloat16 = schedule.recipe == FINE_TUNE and has_bfloat16(device)
        self._dtype = torch.bfloat16 if in_bfloat16 else torch.float16
        if self._teacher and in_bfloat16:
            self._teacher.branch.truncated.set_precision("bf16")
        self._is_mixed = in_bfloat16 or tuning.MIXED_PRECISION(device)
        needs_scaling = self._is_mixed and not in_bfloat16
        self._scaler = torch.GradScaler(device.type, growth_interval=100, enabled=needs_scaling)
        for name, part in self._stateful().items():
            if task.state and task.state[name]:  # a CPU has no scaler
                part.load_state_dict(task.state[name])

    def _stateful(self) -> dict[str, Any]:
        losses = {name: child for name, child in self._unwrapped.named_children() if name != "module"}
        return losses | {"optimiser": self._optimiser, "scaler": self._scaler}

    def state(self) -> dict[str, Any]:
        """Return everything that resuming needs, except the network's weights."""
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def _step(self, batch: Tensor, labels: Tensor, mirror: Tensor | None, sampled: Tensor) -> Tensor:
        """Train on the images of `batch`. `labels` and `mirror` are those of all images in this epoch."""
        task, group, device = self._task, self._group, self._device
        own = batch.tensor_split(group.size)[group.rank]
        pixels = to_device(task.pixels[to_device(own, task.pixels.device)], device)
        pixels = self._augment(pixels, None if mirror is None else to_device(mirror[own], device))
        images = task.network.normalise(pixels)
        # Only the outermost autocast block empties the cache of cast weights, so a cache would go stale here.
        with torch.autocast(device.type, self._dtype, enabled=self._is_mixed, cache_enabled=False):
            targets = self._teacher(pixels) if self._teacher else None
            loss = self._model(images, to_device(labels[own], device), to_device(sampled, device), targets)
            loss = loss * (len(own) / len(batch))
        self._optimiser.zero_grad()
        self._scaler.scale(loss * group.size).backward()  # the processes' gradients are averaged
        self._scaler.unscale_(self._optimiser)
        nn.utils.clip_grad_norm_(self._unwrapped.parameters(), MAX_GRADIENT_NORM)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return group.all_reduce(loss.detach())

    def epoch(self, number: int, advance: Advance) -> float:
        """Train one epoch and return its mean loss. A NaN or infinity raises `FloatingPointError`."""
        schedule, labels, mirror = self._task.schedule, self._task.labels, None
        seeds = np.random.SeedSequence([schedule.seed, number])
        shared, *own = seeds.generate_state(1 + self._group.size).tolist()
        generator = torch.Generator().manual_seed(shared)
        losses = []
        torch.manual_seed(own[self._group.rank])
        self._unwrapped.train()
        order = torch.randperm(len(labels), generator=generator)
        if "mirror" in schedule.augment:
            mirror = torch.rand(len(labels), generator=generator) < 0.5
            labels = labels + mirror * (self._classes // 2) if schedule.mirror_classes else labels
        for step, batch in enumerate(order.tensor_split(self.steps)):
            for settings in self._optimiser.param_groups:
                settings["lr"] = schedule.rate(number * self.steps + step, schedule.epochs * self.steps)
            sampled = sample_classes(labels[batch], self._classes, schedule.class_share, generator)
            losses.append(self._step(batch, labels, mirror, sampled))
            if step % 16 == 0 and not losses[-1].isfinite():  # asking every time would stall a GPU
                break
            advance(1)
        self._unwrapped.eval()
        loss = torch.stack(losses).mean()
        if not all(values.isfinite().all() for values in (loss, *self._unwrapped.state_dict().values())):
            raise FloatingPointError
        return loss.item()


def embeddings(network: Network, pixels: Tensor, device: torch.device) -> np.ndarray:
    """Return the [N, width] embeddings of the images, at unit length, with the mirror sum if it has one."""
    module = network.module.eval().to(device)

    def embed(images: Tensor) -> Tensor:
        values = module(network.normalise(images))
        return values + module(network.normalise(images.flip(2))) if network.training.mirror_sum else values

    values = Batched(embed, tuning.VALIDATION_BATCH(device), device)(pixels)
    return nn.functional.normalize(values.cpu()).numpy()
