"""A comparator writes templates of `width` values, and turns the backend's products of them into scores."""

from dataclasses import dataclass

import torch
from torch import Tensor

from earsweep.scoring.backend import Backend
from earsweep.scoring.cosine import Cosine

INNER_PRODUCT = "inner-product"  # the norm of a row whose templates are scored as they are
MAX_NARROW = 16384  # a template of up to this many values stays in fp32 on a GPU


@dataclass(frozen=True)
class RawFeatures:
    """A comparator that uses the features as the template, and their product as the score."""

    norm: str
    width: int
    length: int = 1  # columns that stay together when a template is split; 0 if it cannot be split
    centred: bool = False

    def write_templates(
        self, activations: Tensor, channel_axis: int, columns: range, out: Tensor, backend: Backend
    ) -> None:
        out.copy_(activations.flatten(1)[:, columns.start : columns.stop])

    def finish(self, sums: Tensor) -> Tensor:
        return sums


Comparator = Cosine | RawFeatures


def template_dtype(comparator: Comparator, backend: Backend) -> torch.dtype:
    """Choose the templates' dtype. Only wide cosine templates use fp16, since their errors average out.

    A narrow template's scores may all lie within 0.001 of 1, where fp16 rounding reorders them.
    """
    is_wide = isinstance(comparator, Cosine) and comparator.width > MAX_NARROW
    return backend.dtype if is_wide else torch.float32
