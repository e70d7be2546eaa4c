"""The table of norms. It does not import torch, so that `--help` can list them.

A norm cuts an image's activations into slices. Each slice is scaled to unit length, and a pair's score is
the mean cosine of its slices.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from earsweep.core.errors import EarsweepError

if TYPE_CHECKING:
    from torch import Tensor

HANDCRAFTED = ("lbp", "hog", "sift")  # models that bring their own comparator, and take no norm


@dataclass(frozen=True)
class Norm:
    """How one norm cuts a layer's activations into slices."""

    shape: Callable[[int, int], tuple[int, int]]  # channels and positions -> the slices' count and length
    slices: Callable[[Tensor, int], Tensor]  # [B, *shape] and its channel axis -> [B, count, length]
    # How a template holds the activations, if it holds all. The next layer can then be derived from it.
    layout: Literal["channels first", "channels last", "unchanged"] | None = None


def as_matrix(activations: Tensor, channel_axis: int) -> Tensor:  # [B, *shape] -> [B, channels, positions]
    return activations.movedim(channel_axis + 1, 1)[..., None].flatten(2)


def _mean(matrix: Tensor, axis: int) -> Tensor:
    import torch

    return matrix.mean(axis, dtype=torch.float32)[:, None]


NORMS = {
    "channel": Norm(lambda c, p: (c, p), as_matrix, "channels first"),
    "patch": Norm(lambda c, p: (p, c), lambda values, axis: as_matrix(values, axis).mT, "channels last"),
    "whole": Norm(lambda c, p: (1, c * p), lambda values, axis: values.flatten(1)[:, None], "unchanged"),
    "spatial-mean": Norm(lambda c, p: (1, c), lambda values, axis: _mean(as_matrix(values, axis), 2)),
    "channel-mean": Norm(lambda c, p: (1, p), lambda values, axis: _mean(as_matrix(values, axis), 1)),
}


def find_norm(name: str) -> Norm:
    if name not in NORMS:
        raise EarsweepError(f"Unknown norm `{name}`. This release has {', '.join(NORMS)}.")
    return NORMS[name]
