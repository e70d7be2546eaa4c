"""What a comparator is, and the two for handcrafted features. `Cosine` is the third."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from earsweep.scoring.backend import Backend
from earsweep.scoring.cosine import Cosine

MAX_NARROW = 16384  # values of a template that stays in fp32 on a GPU


class Comparator(Protocol):
    """Makes templates. Its backend's `product` compares them, and `finish` makes that a score."""

    @property
    def norm(self) -> str: ...
    @property
    def centred(self) -> bool: ...
    @property
    def width(self) -> int: ...
    @property
    def length(self) -> int:
        """Columns that are best kept together when a template is split; 0 if it cannot be split."""

    def write_templates(
        self, activations: Tensor, channel_axis: int, columns: range, out: Tensor, backend: Backend
    ) -> None: ...
    def finish(self, sums: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class RawFeatures:
    """The features are the template."""

    norm: str
    width: int
    length: int = 1
    centred: bool = False

    def write_templates(
        self, activations: Tensor, channel_axis: int, columns: range, out: Tensor, backend: Backend
    ) -> None:
        out.copy_(activations.flatten(1)[:, columns.start : columns.stop])

    def finish(self, sums: Tensor) -> Tensor:
        return sums


def template_dtype(comparator: Comparator, backend: Backend) -> torch.dtype:
    """fp16 is for wide templates of unit slices, whose rounding errors average out.

    A narrow template's scores may all lie within 0.001 of 1, where that rounding reorders them.
    """
    return (
        backend.dtype if isinstance(comparator, Cosine) and comparator.width > MAX_NARROW else torch.float32
    )
