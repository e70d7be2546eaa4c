"""Distillation: a student learns a trained network's features of the same augmented images."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from earsweep.core.errors import EarsweepError
from earsweep.core.size import height_width
from earsweep.encoder.graph import Branch
from earsweep.encoder.heads import PooledHead
from earsweep.encoder.learned import GRID, default_layers, pooled_head
from earsweep.features.capture import TracedNetwork
from earsweep.features.checkpoint import checkpoint_network, read_checkpoint
from earsweep.features.layer import map_shape
from earsweep.features.network import Network, Preprocessing


def load_teacher(path: Path, align: str) -> Network:
    """Load a checkpoint, and check that it was trained on images like the student's."""
    if path.is_dir():
        raise EarsweepError(f"--teacher {path}: is a folder. Give a checkpoint, such as {path / 'model.pt'}.")
    teacher = checkpoint_network(read_checkpoint(path), path)
    if (own := (teacher.preprocessing or Preprocessing()).align) != align:
        raise EarsweepError(f"--teacher {path}: was trained with --align {own}. Give the student the same.")
    return teacher


def _resampling(positions: int, shape: tuple[int, int], wanted: tuple[int, int]) -> Tensor:
    """Return the [positions, cells] weights that resize a map. The positions before it are class tokens."""
    each = torch.eye(positions)[:, -shape[0] * shape[1] :].reshape(positions, 1, *shape)
    return interpolate(each, wanted, mode="bilinear", antialias=True).flatten(1)


class Teacher(nn.Module):
    """Gives the deepest layer that `fit` would take, which suits new people better than the last does."""

    def __init__(self, network: Network, shape: tuple[int, int] | None = None) -> None:
        """With `shape`, the layer is resized to a map of so many rows and columns. Otherwise it is pooled."""
        super().__init__()
        model = TracedNetwork(network)
        self._size = height_width(network.size)
        layer = model.layer(default_layers(model)[-1])
        head = pooled_head(model, layer, GRID)
        if shape:
            weights = _resampling(len(head.pooling), map_shape(layer, model.layers, model.size), shape)
            head = PooledHead(layer, head.config, {"pooling": weights})
        self.branch = Branch(model, [head])
        self.shape, self.width, self.channels = shape, head.width, layer.channels

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """Return the features of the student's [B, H, W, 3] pixels, without what the whole batch shares."""
        if pixels.shape[1:3] != self._size:
            images = interpolate(
                pixels.permute(0, 3, 1, 2).float(), self._size, mode="bilinear", antialias=True
            )
            pixels = images.permute(0, 2, 3, 1)
        (features,) = self.branch(pixels)
        return features - features.mean(0)
