"""Heads turn one layer into one part of a template."""

from collections.abc import Mapping
from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from earsweep.features.layer import Layer
from earsweep.scoring.cosine import Cosine
from earsweep.scoring.norms import as_matrix

BLUR = 0.65  # the deviation of a cell's Gaussian, in cells; overlapping cells forgive a loose crop


def pooling(layer: Layer, grid: int) -> Tensor:
    """[positions, cells]: a weighted mean around each cell. Class tokens, at the front, get no weight."""
    positions = layer.values // layer.channels
    side = isqrt(positions)
    cells = min(grid, side)
    gaps = (torch.arange(side)[:, None] + 0.5) * cells / side - (torch.arange(cells) + 0.5)
    rows = torch.softmax(-0.5 * (gaps / BLUR) ** 2, 0)
    return torch.cat([torch.zeros(positions - side**2, cells**2), torch.kron(rows, rows)])


class Head(nn.Module):
    """`described` is JSON. With the buffers, it is all that the head is.

    `gather` needs no fitting. `fit` sees a sample of what it gives, and then `finish` completes it.
    """

    def __init__(self, layer: Layer, config: Mapping[str, Any], buffers: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.layer, self.config = layer, {**config, "layer": layer.name}
        self.register_buffer("home", torch.empty(0), persistent=False)
        self._keep(**buffers)

    def _keep(self, **buffers: Tensor) -> None:
        for name, values in buffers.items():
            self.register_buffer(name, values.to(self.get_buffer("home").device))

    @property
    def width(self) -> int:
        raise NotImplementedError

    def gather(self, activations: Tensor) -> Tensor:  # [B, *shape] -> [B, width]
        raise NotImplementedError

    def fit(self, gathered: Tensor) -> None:
        raise NotImplementedError

    def finish(self, gathered: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, activations: Tensor) -> Tensor:
        return self.finish(self.gather(activations))


class PooledHead(Head):
    """A coarse map of each channel, standardised, and then of unit length."""

    pooling: Tensor  # [positions, cells]
    mean: Tensor  # [width]
    scale: Tensor  # [width]

    @property
    def width(self) -> int:
        return self.pooling.shape[1] * self.layer.channels

    def gather(self, activations: Tensor) -> Tensor:
        values = as_matrix(activations, self.layer.channel_axis).mT
        if len(self.pooling) > 1:  # the root tames the few large activations of a map
            values = values * values.abs().clamp(min=1e-12).rsqrt()
        return (self.pooling.T @ values).flatten(1)

    def fit(self, gathered: Tensor) -> None:
        variance, mean = torch.var_mean(gathered, 0, correction=0)
        deviation = variance.view(-1, self.layer.channels).mean(0).sqrt()
        # The floor keeps a channel that is nearly dead from being blown up.
        scale = 1 / (deviation + 0.1 * deviation.mean()).clamp(min=1e-6)
        self._keep(mean=mean, scale=scale.repeat(self.pooling.shape[1]))

    def finish(self, gathered: Tensor) -> Tensor:
        return normalize((gathered - self.mean) * self.scale)


class CosineHead(Head):
    """A sweep's own template, scaled so that inner products add up to the weighted mean of the scores."""

    mean: Tensor  # [width], if centred

    @property
    def _cosine(self) -> Cosine:
        return Cosine.of(self.layer, self.config["norm"])

    @property
    def width(self) -> int:
        return self._cosine.width

    def gather(self, activations: Tensor) -> Tensor:
        return self._cosine.templates(activations, self.layer.channel_axis)

    def fit(self, gathered: Tensor) -> None:
        if self.config["centred"]:
            self._keep(mean=gathered.mean(0))

    def finish(self, gathered: Tensor) -> Tensor:
        if self.config["centred"]:
            return normalize(gathered - self.mean) * self.config["share"] ** 0.5
        return gathered * (self.config["share"] / self._cosine.count) ** 0.5


HEADS = {"pooled": PooledHead, "normed": CosineHead}
