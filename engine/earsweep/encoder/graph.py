"""An encoder as one module, from resized 8-bit pixels to the template. `embed` and ONNX run the same ops."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from earsweep.alignment import orient
from earsweep.alignment.orient import Orienter
from earsweep.core.device import retry_on_oom, to_device
from earsweep.encoder.heads import Head
from earsweep.features.capture import TracedNetwork
from earsweep.features.truncated import TruncatedModel, hooked

Reduce = Callable[[Head, Tensor], Tensor]


class Branch(nn.Module):
    """One network, and a head on each of some layers."""

    def __init__(self, model: TracedNetwork, heads: Sequence[Head]) -> None:
        super().__init__()
        self.model, self.heads = model, list(heads)
        self.truncated, self.head = (
            TruncatedModel(model, [head.layer for head in heads]),
            nn.ModuleList(heads),
        )

    def forward(self, pixels: Tensor, reduce: Reduce) -> list[Tensor]:
        return self.truncated(pixels, lambda index, activations: reduce(self.heads[index], activations))


class EncoderGraph(nn.Module):
    """It takes one [B, S, S, 3] uint8 tensor for each of `sizes`."""

    shrink: Tensor

    def __init__(
        self, branches: Sequence[Branch], orienter: Orienter | None, projection: nn.Linear | None = None
    ) -> None:
        super().__init__()
        self.branches, self.branch = list(branches), nn.ModuleList(branches)
        self.orienter, self.projection = orienter, projection
        self.sizes = sorted({branch.model.size for branch in branches}, reverse=True)
        # Antialiased resizing as a matrix, which every runtime computes alike.
        identity = torch.eye(self.sizes[0])[None, None]
        shrink = interpolate(identity, (orient.SIZE, self.sizes[0]), mode="bilinear", antialias=True)[0, 0]
        self.register_buffer("shrink", shrink, persistent=False)

    @property
    def heads(self) -> list[Head]:
        return [head for branch in self.branches for head in branch.heads]

    def oriented(self, *pixels: Tensor) -> list[Tensor]:
        values = [each.float() for each in pixels]
        if self.orienter is None:
            return values
        small = (self.shrink @ values[0].permute(0, 3, 1, 2) @ self.shrink.T).permute(0, 2, 3, 1)
        mirror = self.orienter(small)[:, None, None, None]
        return [torch.where(mirror, each.flip(2), each) for each in values]

    def parts(
        self, pixels: Sequence[Tensor], reduce: Reduce = lambda head, found: head(found)
    ) -> list[Tensor]:
        """Of oriented pixels, one tensor for each head."""
        return [
            part for each in self.branches for part in each(pixels[self.sizes.index(each.model.size)], reduce)
        ]

    def features(self, *pixels: Tensor) -> Tensor:
        return torch.cat(self.parts(self.oriented(*pixels)), 1)

    def project(self, features: Tensor) -> Tensor:
        return features if self.projection is None else normalize(self.projection(features))

    def forward(self, *pixels: Tensor) -> Tensor:
        return self.project(self.features(*pixels))


def in_batches(
    graph: EncoderGraph, work: Callable[..., Tensor], pixels: Sequence[Tensor], device: torch.device
) -> Tensor:
    """`work`, which runs `graph`, on each batch of the images, joined on the device."""

    @torch.no_grad()
    def run(batch: int) -> Tensor:
        done = []
        for parts in zip(*(each.split(batch) for each in pixels), strict=True):
            # A lone image runs twice, because a model's `squeeze()` would drop a batch axis of 1.
            filled = (to_device(part, device).expand(max(2, len(part)), -1, -1, -1) for part in parts)
            done.append(work(*filled)[: len(parts[0])])
        return torch.cat(done)

    with hooked(graph):  # a CPU is fastest while a batch fits its cache
        return retry_on_oom(run, 128 if device.type == "cuda" else 8, 2, "batch")
