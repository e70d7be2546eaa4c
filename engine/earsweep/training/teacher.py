"""Distillation: a student learns a trained network's embeddings of the same augmented images."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, interpolate

from earsweep.core.errors import EarsweepError
from earsweep.core.size import height_width
from earsweep.features.checkpoint import checkpoint_network, read_checkpoint
from earsweep.features.network import Network, Preprocessing

WEIGHT = 30.0  # of the mean cosine distance, beside CosFace's loss


def embedding_width(network: Network) -> int:
    return network.module.get_parameter("embedding.weight").numel()


def load_teacher(path: Path, align: str) -> Network:
    """Load a checkpoint, and check that it was trained on images like the student's."""
    if path.is_dir():
        raise EarsweepError(f"--teacher {path}: is a folder. Give a checkpoint, such as {path / 'model.pt'}.")
    teacher = checkpoint_network(read_checkpoint(path), path)
    if (own := (teacher.preprocessing or Preprocessing()).align) != align:
        raise EarsweepError(f"--teacher {path}: was trained with --align {own}. Give the student the same.")
    return teacher


@torch.no_grad()
def teacher_embeddings(teacher: Network, pixels: Tensor) -> Tensor:
    """Run the teacher on the student's [B, H, W, 3] pixels, resized to its own input."""
    if pixels.shape[1:3] != height_width(teacher.size):
        images = interpolate(
            pixels.permute(0, 3, 1, 2).float(), teacher.size, mode="bilinear", antialias=True
        )
        pixels = images.permute(0, 2, 3, 1)
    return teacher.module(teacher.normalise(pixels))


class Imitation(nn.Module):
    """The loss of a student's embeddings against its teacher's. A linear map bridges unequal widths."""

    def __init__(self, width: int, teacher_width: int) -> None:
        super().__init__()
        self.bridge = nn.Identity() if width == teacher_width else nn.Linear(width, teacher_width, bias=False)

    def forward(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        return WEIGHT * (1 - cosine_similarity(self.bridge(embeddings).float(), targets.float())).mean()
