"""Train a heat-map network on a set's landmarks, and measure it on held-out images."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from earsweep.alignment.geometry import filled_hull, hull_iou
from earsweep.alignment.landmark_net import LandmarkNet
from earsweep.core import tuning
from earsweep.core.batches import Batched
from earsweep.core.device import has_bfloat16, to_device, to_host
from earsweep.core.progress import Advance
from earsweep.encoder.views import MAX_ANGLE
from earsweep.training.augment import Augment
from earsweep.training.loop import warm_up_and_decay
from earsweep_kernels.fan import CANVAS

EPOCH_IMAGES = 8192  # at least; a small set is drawn several times in an epoch
SPREAD = 0.035  # of the Gaussian that a heat map should be, in sides of the frame


@dataclass(frozen=True)
class LandmarkSchedule:
    epochs: int = 16
    batch: int = 64
    learning_rate: float = 2e-3
    weight_decay: float = 0.05
    seed: int = 0


def moved(pixels: Tensor, points: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Mirror, turn, zoom, stretch and shift [B, S, S, 3] pixels at random, with their [B, K, 2] fractions.

    An ear's landmarks keep their numbers in a mirror. The random numbers are drawn on the host.
    """
    turn, zoom, stretch, mirror, right, down = torch.rand(6, len(pixels)) * 2 - 1
    cos, sin = (turn * MAX_ANGLE).cos(), (turn * MAX_ANGLE).sin()
    scale = torch.stack([mirror.sign() * (1 + 0.2 * stretch), torch.ones(len(pixels))], 1)
    linear = (
        torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2) * (scale * (1.05 + 0.2 * zoom[:, None]))[:, None]
    )
    shift = 0.12 * torch.stack([right, down], 1)[..., None]
    theta, inverse = (to_device(m, pixels.device) for m in (torch.cat([linear, shift], 2), linear.inverse()))
    grid = functional.affine_grid(theta, [len(pixels), 3, size, size], align_corners=False)
    images = pixels.permute(0, 3, 1, 2).float()
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return images.permute(0, 2, 3, 1), ((points * 2 - 1 - theta[:, None, :, 2]) @ inverse.mT + 1) / 2


class LandmarkTrainer:
    """Trains with AdamW. An epoch's random numbers depend only on the seed and the epoch's number."""

    def __init__(
        self,
        net: LandmarkNet,
        pixels: Tensor,
        points: Tensor,
        schedule: LandmarkSchedule,
        device: torch.device,
    ) -> None:
        self._net = net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._pixels, self._points, self._schedule, self._device = pixels, points, schedule, device
        self._augment = Augment(("recolour", "degrade"))
        self.steps = -(-max(len(points), EPOCH_IMAGES) // schedule.batch)
        self.optimiser = torch.optim.AdamW(net.parameters(), weight_decay=schedule.weight_decay, fused=True)

    def _loss(self, rows: Tensor) -> Tensor:
        """L1 of the points, and the cross-entropy of the heat maps with Gaussians. It ignores NaN."""
        device = self._device
        pixels = to_device(self._pixels[to_device(rows, self._pixels.device)], device)
        pixels, points = moved(pixels, to_device(self._points[rows], device), self._net.size)
        is_known, points = points.isfinite().all(2), points.nan_to_num()
        pixels = self._augment(pixels)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device), cache_enabled=False):
            logits = self._net.logits(pixels)
        cells = self._net.cells(logits)
        along = (-((points[..., None] - cells[: logits.shape[3], 0]) / SPREAD).square() / 2).softmax(3)
        wanted = (along[:, :, 1, :, None] * along[:, :, 0, None]).flatten(2)
        found = logits.flatten(2).log_softmax(2)
        losses = 10 * (found.exp() @ cells - points).abs().sum(2) - (wanted * found).sum(2)
        return (losses * is_known).sum() / is_known.sum().clamp(min=1)

    def epoch(self, number: int, advance: Advance) -> float:
        """Train one epoch and return its mean loss."""
        schedule, losses = self._schedule, []
        torch.manual_seed(np.random.SeedSequence([schedule.seed, number]).generate_state(1).item())
        order = torch.randperm(self.steps * schedule.batch) % len(self._points)
        self._net.train()
        for step, rows in enumerate(order.split(schedule.batch), number * self.steps):
            self.optimiser.param_groups[0]["lr"] = schedule.learning_rate * warm_up_and_decay(
                step, schedule.epochs * self.steps
            )
            self.optimiser.zero_grad()
            (loss := self._loss(rows)).backward()
            self.optimiser.step()
            losses.append(loss.detach())
            advance(1)
        self._net.eval()
        return torch.stack(losses).mean().item()


def landmark_errors(
    net: LandmarkNet, pixels: Tensor, points: np.ndarray, sizes: np.ndarray, device: torch.device
) -> dict[str, float | None]:
    """Return the mean distance to the given points, over their box's diagonal, and the maps' IoU."""
    if not len(points):
        return {"error": None, "iou": None}
    (found,) = to_host(Batched(net, tuning.VALIDATION_BATCH(device), device)(pixels))
    diagonals = np.linalg.norm((np.nanmax(points, 1) - np.nanmin(points, 1)) * sizes, axis=1)
    distances = np.nanmean(np.linalg.norm((found - points) * sizes[:, None], axis=2), 1)

    def iou(ours: np.ndarray, theirs: np.ndarray) -> float:
        known = np.isfinite(theirs).all(1)
        return hull_iou(
            *(filled_hull(each[known] * CANVAS - 0.5, (CANVAS, CANVAS)) for each in (ours, theirs))
        )

    return {"error": float(np.mean(distances / diagonals)), "iou": float(np.mean([*map(iou, found, points)]))}
