"""The comparator interface, and the comparator for features that need no norm. See also `Cosine`."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from earsweep.scoring.backend import Backend
from earsweep.scoring.cosine import Cosine

INNER_PRODUCT = "inner-product"  # the norm of a row whose templates are scored as they are
MAX_NARROW = 16384  # a template of up to this many values stays in fp32 on a GPU


class Comparator(Protocol):
    """Writes templates of `width` values, and turns the backend's products of them into scores."""

    @property
    def norm(self) -> str: ...
    @property
    def centred(self) -> bool: ...
    @property
    def width(self) -> int: ...
    @property
    def length(self) -> int:
        """The number of columns to keep together when a template is split, or 0 if it cannot be split."""

    def write_templates(
        self, activations: Tensor, channel_axis: int, columns: range, out: Tensor, backend: Backend
    ) -> None: ...
    def finish(self, sums: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class RawFeatures:
    """A comparator that uses the features as the template, and their product as the score."""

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
    """Choose the templates' dtype. Only wide cosine templates use fp16, since their errors average out.

    A narrow template's scores may all lie within 0.001 of 1, where fp16 rounding reorders them.
    """
    is_wide = isinstance(comparator, Cosine) and comparator.width > MAX_NARROW
    return backend.dtype if is_wide else torch.float32
