"""Heads turn one layer into one part of a template."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from earsweep.core.norms import as_matrix
from earsweep.features.layer import Layer
from earsweep.scoring.cosine import Cosine

BLUR = 0.65  # the deviation of a cell's Gaussian, in cells; overlapping cells forgive a loose crop
CENTRE = 0.28  # the deviation of the Gaussian that favours a crop's centre, as a share of its side


def _axis_weights(length: int, grid: int) -> Tensor:  # [length, cells]
    cells = min(grid, length)
    gaps = (torch.arange(length)[:, None] + 0.5) * cells / length - (torch.arange(cells) + 0.5)
    return torch.softmax(-0.5 * (gaps / BLUR) ** 2, 0)


def pooling(layer: Layer, grid: int, shape: tuple[int, int]) -> Tensor:
    """Return [positions, cells] weights for a Gaussian mean around each cell of a map.

    `shape` is the map's rows and columns. The positions before it are class tokens, and get no weight.
    """
    positions = layer.values // layer.channels
    rows, columns = shape
    weights = torch.kron(_axis_weights(rows, grid), _axis_weights(columns, grid))
    return torch.cat([torch.zeros(positions - len(weights), weights.shape[1]), weights])


def centre_weights(shape: tuple[int, int]) -> Tensor:
    """Return [positions] weights for a map of this shape. A crop's border shows hair, skin and background."""
    rows, columns = (torch.exp(-0.5 * (((torch.arange(n) + 0.5) / n - 0.5) / CENTRE) ** 2) for n in shape)
    return torch.kron(rows, columns)


class Head(nn.Module):
    """Turns one layer's activations into a part of a template. Its JSON `config` and its buffers define it.

    `gather` needs no fitting. `fit` learns from a sample of its output, and `finish` applies what was
    learned.
    """

    def __init__(self, layer: Layer, config: Mapping[str, Any], buffers: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.layer = layer
        self.config = {**config, "layer": layer.name}
        self.register_buffer("device_marker", torch.empty(0), persistent=False)  # follows `.to()`
        self._set_buffers(**buffers)

    def _set_buffers(self, **buffers: Tensor) -> None:
        for name, values in buffers.items():
            self.register_buffer(name, values.to(self.get_buffer("device_marker").device))

    @property
    def width(self) -> int:
        raise NotImplementedError

    def gather(self, activations: Tensor) -> Tensor:  # [B, *shape] -> [B, width]
        raise NotImplementedError

    def fit(self, gathered: Tensor) -> None:
        raise NotImplementedError

    def finish(self, gathered: Tensor) -> Tensor:
        raise NotImplementedError

    def distance(self, gathered: Tensor) -> Tensor | None:
        """Return each image's [B] distance from the mean of the training ears, or None if it is unknown."""
        return None


class PooledHead(Head):
    """Pools each channel to a coarse grid, standardises the result and scales it to unit length."""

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
        self._set_buffers(mean=mean, scale=scale.repeat(self.pooling.shape[1]))

    def favour_centre(self, shape: tuple[int, int]) -> None:
        """Weight the fitted cells of a map of this shape by their nearness to its centre."""
        weights = centre_weights(shape)
        cells = weights @ self.pooling[-len(weights) :].cpu()
        cells = (cells / cells.square().mean().sqrt()).repeat_interleave(self.layer.channels)
        self._set_buffers(scale=self.scale.cpu() * cells)

    def finish(self, gathered: Tensor) -> Tensor:
        return normalize((gathered - self.mean) * self.scale)

    def distance(self, gathered: Tensor) -> Tensor | None:
        if len(self.pooling) == 1:  # a trained embedding lies far from the mean for a clear ear
            return None
        return ((gathered - self.mean) * self.scale).square().mean(1).sqrt()


class CosineHead(Head):
    """A sweep's own template, scaled so that inner products add up to the weighted mean of the scores."""

    mean: Tensor  # [width]; an uncentred head works without it, but then gives no quality

    @classmethod
    def of(cls, layer: Layer, norm: str, share: float, centred: bool) -> "CosineHead":
        """Make the head of a row that has this share of the total weight."""
        return cls(layer, {"kind": "normed", "norm": norm, "share": share, "centred": centred}, {})

    @property
    def _cosine(self) -> Cosine:
        return Cosine.of(self.layer, self.config["norm"])

    @property
    def width(self) -> int:
        return self._cosine.width

    def gather(self, activations: Tensor) -> Tensor:
        return self._cosine.templates(activations, self.layer.channel_axis)

    def fit(self, gathered: Tensor) -> None:
        self._set_buffers(mean=gathered.mean(0))

    def finish(self, gathered: Tensor) -> Tensor:
        if self.config["centred"]:
            return normalize(gathered - self.mean) * self.config["share"] ** 0.5
        return gathered * (self.config["share"] / self._cosine.count) ** 0.5

    def distance(self, gathered: Tensor) -> Tensor | None:
        if not hasattr(self, "mean"):
            return None
        return (gathered - self.mean).norm(dim=1) / self._cosine.count**0.5


class EmbeddingHead(CosineHead):
    """A checkpoint's embedding, which is made of unit length only once its views are averaged."""

    def gather(self, activations: Tensor) -> Tensor:
        return activations.float()

    def finish(self, gathered: Tensor) -> Tensor:
        return normalize(gathered)


HEADS = {"pooled": PooledHead, "normed": CosineHead}
