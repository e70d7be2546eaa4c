"""A compact segmenter, distilled from a slower one's masks of the user's own images."""

from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from earsweep.core.errors import EarsweepError, first_line, require_regular
from earsweep.core.progress import Progress
from earsweep.features.models import load_network
from earsweep.features.network import IMAGENET_MEAN, IMAGENET_STD, Network
from earsweep.store.atomic import atomic_write

FORMAT, VERSION = "earsweep segmenter", 1
BACKBONE, SIZE, WIDTH = "resnet18.a1_in1k", 96, 32
STEPS, BATCH, LEARNING_RATE = 600, 16, 2e-3


class CompactNet(nn.Module):
    """ResNet-18's first three stages, merged from the deepest up. Gives logits at a quarter of the size."""

    def __init__(self, pretrained: bool, outputs: int = 1, width: int = WIDTH) -> None:
        super().__init__()
        backbone = load_network(BACKBONE, SIZE, not pretrained).module.requires_grad_(True)
        resnet = dict(backbone.named_children())
        stem = nn.Sequential(*(resnet[name] for name in ("conv1", "bn1", "act1", "maxpool", "layer1")))
        self.stages = nn.ModuleList([stem, resnet["layer2"], resnet["layer3"]])
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, width, 1), nn.BatchNorm2d(width)) for channels in (64, 128, 256)
        )
        self.merge = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            for _ in range(3)
        )
        self.head = nn.Conv2d(width, outputs, 1)

    def forward(self, images: Tensor) -> Tensor:
        levels = []
        for stage, lateral in zip(self.stages, self.lateral, strict=True):
            images = stage(images)
            levels.append(lateral(images))
        merged = self.merge[0](levels.pop())
        for merge in list(self.merge)[1:]:
            merged = merge(levels.pop() + functional.interpolate(merged, scale_factor=2, mode="bilinear"))
        return self.head(merged)


class Compact:
    """The `Segmenter` that runs a `CompactNet`, and stores it as one safetensors file."""

    size, batch = SIZE, 32

    def __init__(self, net: CompactNet, device: torch.device) -> None:
        self._network = Network(FORMAT, net.eval(), SIZE, IMAGENET_MEAN, IMAGENET_STD)
        self._device = device
        self.fingerprint = self._network.fingerprint()
        net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> np.ndarray:
        return self._network.module(self._network.normalise(pixels.to(self._device)))[:, 0].cpu().numpy()

    def save(self, path: Path) -> None:
        tensors = {key: value.cpu().contiguous() for key, value in self._network.module.state_dict().items()}
        with atomic_write(path) as file:
            file.write(save(tensors, {"format": FORMAT, "format_version": str(VERSION)}))

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "Compact":
        require_regular(path)
        net = CompactNet(pretrained=False)
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise ValueError("it was not written by `segment --distil`")
                if int(metadata["format_version"]) > VERSION:
                    raise ValueError("it was written by a newer release")
                net.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except Exception as error:
            reason = first_line(error)
            raise EarsweepError(f"{path}: is no usable segmenter ({reason}). Distil it again.") from error
        return cls(net, device)


def distil(
    pixels: Tensor,  # [N, SIZE, SIZE, 3] uint8
    masks: Tensor,  # [N, SIZE, SIZE], 0 to 1
    device: torch.device,
    pretrained: bool,
    progress: Progress,
) -> Compact:
    """Train a compact segmenter on a teacher's masks. It is seeded, so one machine always gives the same."""
    with torch.random.fork_rng([]), torch.enable_grad(), progress.task("Distilling", STEPS) as advance:
        torch.default_generator.manual_seed(0)
        net = CompactNet(pretrained).to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        network = Network(FORMAT, net, SIZE, IMAGENET_MEAN, IMAGENET_STD)
        pairs = torch.cat([network.normalise(pixels.to(device)), masks.to(device)[:, None]], 1)
        optimiser = torch.optim.AdamW(net.parameters(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, STEPS, pct_start=0.1)
        for _ in range(STEPS):
            images, targets = _augmented(pairs[torch.randint(len(pairs), (BATCH,))])
            logits = functional.interpolate(net(images), SIZE, mode="bilinear")
            optimiser.zero_grad()
            functional.binary_cross_entropy_with_logits(logits, targets).backward()
            optimiser.step()
            schedule.step()
            advance(1)
    return Compact(net, device)


def _augmented(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Flip, rotate, zoom and shift [B, 4, S, S] images with the mask as last channel; recolour the images."""

    def uniform(*shape: int) -> Tensor:
        return (torch.rand(len(pairs), *shape) * 2 - 1).to(pairs.device)

    affine = torch.eye(2, 3, device=pairs.device) + 0.12 * uniform(2, 3)
    affine[:, 0] *= uniform(1).sign()
    grid = functional.affine_grid(affine, list(pairs.shape), align_corners=False)
    moved = functional.grid_sample(pairs, grid, padding_mode="border", align_corners=False)
    images, masks = moved.split([3, 1], 1)
    images = images * (1 + 0.3 * uniform(1, 1, 1)) + 0.4 * uniform(1, 1, 1) + 0.15 * uniform(3, 1, 1)
    return images.contiguous(memory_format=torch.channels_last), masks
