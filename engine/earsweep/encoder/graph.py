"""An encoder as one module, from resized 8-bit pixels to the template. `embed` and ONNX run the same ops."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, normalize

from earsweep.core import tuning
from earsweep.core.batches import Batched
from earsweep.core.precision import exclusive_precision
from earsweep.core.size import Size, height_width
from earsweep.encoder.heads import Head
from earsweep.features.capture import TracedNetwork
from earsweep.features.truncated import TruncatedModel


class Rotation(nn.Module):
    """Rotates [B, H, W, 3] pixels about their centre, and repeats the border into the corners."""

    grid: Tensor

    def __init__(self, size: Size, degrees: float) -> None:
        super().__init__()
        height, width = height_width(size)
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        matrix = torch.tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
        grid = affine_grid(matrix, [1, 3, height, width], align_corners=False)
        self.register_buffer("grid", grid, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        images, grid = pixels.float().permute(0, 3, 1, 2), self.grid.expand(pixels.shape[0], -1, -1, -1)
        return grid_sample(images, grid, padding_mode="border", align_corners=False).permute(0, 2, 3, 1)


class Branch(nn.Module):
    """One network, and a head on each of some layers, which are averaged over the views of an image.

    With `turn`, the views are the image turned by that many degrees each way. `mirror_sum` adds their mirror
    images.
    """

    def __init__(
        self, model: TracedNetwork, heads: Sequence[Head], mirror_sum: bool = False, turn: float = 0
    ) -> None:
        super().__init__()
        self.mirror_sum = mirror_sum
        self.turn = turn
        self.model = model
        self.heads = list(heads)
        self.truncated = TruncatedModel(model, [head.layer for head in heads])
        self.head = nn.ModuleList(heads)
        self.turns = nn.ModuleList([Rotation(model.size, turn), Rotation(model.size, -turn)] if turn else [])

    @property
    def views(self) -> int:
        """How often the network runs for one image."""
        return max(1, len(self.turns)) * (2 if self.mirror_sum else 1)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return what each head gathers."""

        def gather(images: Tensor) -> list[Tensor]:
            return self.truncated(images, lambda index, activations: self.heads[index].gather(activations))

        views = [rotate(pixels) for rotate in self.turns] or [pixels]
        if self.mirror_sum:
            views += [view.float().flip(2) for view in views]
        if len(views) == 1:
            return gather(pixels)
        return [torch.stack(parts).mean(0) for parts in zip(*map(gather, views), strict=True)]


class EncoderGraph(nn.Module):
    """Takes one oriented and aligned [B, H, W, 3] uint8 tensor for each of `sizes`, and gives templates."""

    def __init__(self, branches: Sequence[Branch], projection: nn.Linear | None = None) -> None:
        super().__init__()
        self.branches = list(branches)
        self.branch = nn.ModuleList(branches)
        self.projection = projection
        self.has_random_weights = any(branch.model.network.random_weights for branch in branches)
        self.sizes = sorted({branch.model.size for branch in branches}, key=height_width, reverse=True)

    @property
    def heads(self) -> list[Head]:
        return [head for branch in self.branches for head in branch.heads]

    def _gather(self, pixels: Sequence[Tensor]) -> list[Tensor]:
        inputs = dict(zip(self.sizes, pixels, strict=True))
        return [part for branch in self.branches for part in branch(inputs[branch.model.size])]

    def _finish(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [head.finish(part) for head, part in zip(self.heads, parts, strict=True)]

    def project(self, features: Tensor) -> Tensor:
        return features if self.projection is None else normalize(self.projection(features))

    def forward(self, *pixels: Tensor) -> Tensor:
        return self.project(torch.cat(self._finish(self._gather(pixels)), 1))

    @property
    def values(self) -> int:
        """The length of a template."""
        return self.projection.out_features if self.projection else sum(head.width for head in self.heads)

    def in_precision(self, precision: str) -> "EncoderGraph":
        """Return this graph with its networks in that precision. Heads and projection stay in fp32."""
        if precision == "fp32":
            return self
        shared = [self.projection, *self.heads, *(branch.model for branch in self.branches)]
        graph = copy.deepcopy(self, {id(each): each for each in shared})
        for branch in graph.branches:
            branch.truncated.set_precision(precision)
        return graph

    def _batched(
        self, work: Callable[..., Tensor], size: int, device: torch.device, replay: bool, **options: bool
    ) -> Batched:
        def exactly(*pixels: Tensor) -> Tensor:
            with exclusive_precision("ieee", device):
                return work(*pixels)

        replay &= all(branch.truncated.is_recorded for branch in self.branches)
        return Batched(exactly, size, device, replay, **options)

    def gatherer(self, device: torch.device) -> Batched:
        """Return a function from any number of images to what the heads gather, side by side."""

        def gather(*pixels: Tensor) -> Tensor:
            return torch.cat(self._gather(pixels), 1)

        return self._batched(gather, tuning.ENCODER_BATCH(device), device, replay=True)

    @property
    def has_quality(self) -> bool:
        return self.projection is not None or all(hasattr(head, "mean") for head in self.heads)

    def _features_and_distance(self, *pixels: Tensor) -> Tensor:
        parts = self._gather(pixels)
        found = (head.distance(part) for head, part in zip(self.heads, parts, strict=True))
        distances = [each for each in found if each is not None] or [parts[0].new_ones(len(parts[0]))]
        return torch.cat([*self._finish(parts), torch.stack(distances, 1).mean(1, keepdim=True)], 1)

    def encoder(
        self,
        batch: int,
        device: torch.device,
        fixed: bool = False,
        replay: bool = True,
        may_halve: bool = True,
    ) -> Callable[[Sequence[Tensor]], Tensor]:
        """Return a function from any number of images to [N, D + 1] fp32 templates and their quality.

        Quality is a template's length before it is scaled, over its features' distance from the training
        ears. The length is low where little tells people apart, and the distance is high for what is no ear.
        """
        networks = self._batched(
            self._features_and_distance, batch, device, replay, fixed=fixed, may_halve=may_halve
        )

        @torch.no_grad()
        def encode(pixels: Sequence[Tensor]) -> Tensor:
            values = networks(*pixels)
            features, quality = values[:, :-1], 1 / values[:, -1:].clamp(min=1e-6)
            if self.projection is not None:  # it is large, so it is read once for all batches
                with exclusive_precision("ieee", device):
                    features = self.projection(features)
                quality = quality * features.norm(dim=1, keepdim=True)
                features = normalize(features)
            return torch.cat([features, quality], 1)

        return encode
