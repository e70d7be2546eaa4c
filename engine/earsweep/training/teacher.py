"""Distillation: a student learns a trained network's features of the same augmented images."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from earsweep.core.errors import EarsweepError
from earsweep.core.size import height_width
from earsweep.encoder.graph import Branch
from earsweep.encoder.learned import GRID, default_layers, pooled_head
from earsweep.features.capture import TracedNetwork
from earsweep.features.checkpoint import checkpoint_network, read_checkpoint
from earsweep.features.network import Network, Preprocessing


def load_teacher(path: Path, align: str) -> Network:
    """Load a checkpoint, and check that it was trained on images like the student's."""
    if path.is_dir():
        raise EarsweepError(f"--teacher {path}: is a folder. Give a checkpoint, such as {path / 'model.pt'}.")
    teacher = checkpoint_network(read_checkpoint(path), path)
    if (own := (teacher.preprocessing or Preprocessing()).align) != align:
        raise EarsweepError(f"--teacher {path}: was trained with --align {own}. Give the student the same.")
    return teacher


class Teacher(nn.Module):
    """Gives the deepest layer that `fit` would take, which suits new people better than the last does."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        model = TracedNetwork(network)
        self._size = height_width(network.size)
        self.branch = Branch(model, [pooled_head(model, model.layer(default_layers(model)[-1]), GRID)])
        self.width = self.branch.heads[0].width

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
