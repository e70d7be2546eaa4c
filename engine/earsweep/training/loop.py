"""One training, epoch by epoch. An epoch's random numbers depend only on the seed and the epoch's number."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from earsweep.core import tuning
from earsweep.core.batches import map_images
from earsweep.core.device import to_device
from earsweep.core.progress import Advance
from earsweep.features.network import Network
from earsweep.training.augment import Augment
from earsweep.training.cosface import CosFace, sample_classes
from earsweep.training.group import ProcessGroup

WARM_UP = 0.1  # of all steps
MAX_GRADIENT_NORM = 5.0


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

    def rate(self, step: int, steps: int) -> float:
        """Linear warm-up, then linear decay towards zero."""
        warm = max(1, round(WARM_UP * steps))
        return self.learning_rate * min((step + 1) / warm, (steps - step) / max(1, steps - warm))


class _WithLoss(nn.Module):
    def __init__(self, module: nn.Module, head: CosFace) -> None:
        super().__init__()
        self.module = module
        self.head = head

    def forward(self, images: Tensor, labels: Tensor, sampled: Tensor) -> Tensor:
        return self.head(self.module(images), labels, sampled)


class Trainer:
    """Trains a network with CosFace and AdamW. Each process of the group takes its share of every batch."""

    def __init__(
        self,
        network: Network,
        pixels: Tensor,  # [N, S, S, 3] uint8, on any device
        labels: Tensor,  # [N] classes, on the CPU
        schedule: Schedule,
        device: torch.device,
        group: ProcessGroup,
    ) -> None:
        self._network = network
        self._pixels = pixels
        self._labels = labels
        self._schedule = schedule
        self._device = device
        self._group = group
        self._classes = int(labels.max()) + 1
        self._augment = Augment(schedule.augment)
        # Batches are made even, and no process gets a single image, which BatchNorm cannot take.
        self.steps = max(1, min(-(-len(labels) // schedule.batch), len(labels) // (2 * group.size)))

        torch.manual_seed(schedule.seed)
        width = network.module.get_parameter("embedding.weight").numel()
        self._head = CosFace(self._classes, width, schedule.scale, schedule.margin)
        self._unwrapped = _WithLoss(network.module, self._head).requires_grad_().to(device)
        self._model: nn.Module = self._unwrapped
        if group.size > 1:
            self._model = DistributedDataParallel(self._unwrapped, find_unused_parameters=True)
        parameters = self._unwrapped.parameters()
        self._optimiser = torch.optim.AdamW(parameters, weight_decay=schedule.weight_decay, fused=True)
        self._half = tuning.MIXED_PRECISION(device)
        self._scaler = torch.GradScaler(device.type, growth_interval=100, enabled=self._half)

    def _parts(self) -> dict[str, Any]:
        return {"head": self._head, "optimiser": self._optimiser, "scaler": self._scaler}

    def state(self) -> dict[str, Any]:
        """Return everything that resuming needs, except the network's weights."""
        return {name: part.state_dict() for name, part in self._parts().items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            if state[name]:  # a CPU has no scaler
                part.load_state_dict(state[name])

    def _step(self, batch: Tensor, sampled: Tensor) -> Tensor:
        group, device = self._group, self._device
        own = batch.tensor_split(group.size)[group.rank]
        pixels = to_device(self._pixels[to_device(own, self._pixels.device)], device)
        images = self._network.normalise(self._augment(pixels))
        with torch.autocast(device.type, torch.float16, enabled=self._half):
            loss = self._model(images, to_device(self._labels[own], device), to_device(sampled, device))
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
        schedule = self._schedule
        seeds = np.random.SeedSequence([schedule.seed, number])
        shared, *own = seeds.generate_state(1 + self._group.size).tolist()
        generator = torch.Generator().manual_seed(shared)
        losses = []
        torch.manual_seed(own[self._group.rank])
        self._unwrapped.train()
        order = torch.randperm(len(self._labels), generator=generator)
        for step, batch in enumerate(order.tensor_split(self.steps)):
            for settings in self._optimiser.param_groups:
                settings["lr"] = schedule.rate(number * self.steps + step, schedule.epochs * self.steps)
            sampled = sample_classes(self._labels[batch], self._classes, schedule.class_share, generator)
            losses.append(self._step(batch, sampled))
            if step % 16 == 0 and not losses[-1].isfinite():  # asking every time would stall a GPU
                break
            advance(1)
        self._unwrapped.eval()
        loss = torch.stack(losses).mean()
        if not all(values.isfinite().all() for values in (loss, *self._unwrapped.state_dict().values())):
            raise FloatingPointError
        return loss.item()


def embeddings(network: Network, pixels: Tensor, device: torch.device) -> np.ndarray:
    """Return the [N, width] embeddings of the images, at unit length."""
    module = network.module.eval().to(device)
    batch = tuning.VALIDATION_BATCH(device)
    values = map_images(lambda images: module(network.normalise(images)), [pixels], batch, device)
    return nn.functional.normalize(values.cpu()).numpy()
