"""What a comparator is, and the two for handcrafted features. `Cosine` is the third."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Protocol

import torch
from torch import Tensor

from earsweep.core.ops import kernel_op, passes
from earsweep.scoring.backend import Backend, choose_backend
from earsweep.scoring.cosine import Cosine
from earsweep_kernels.chi_square import chi_square_terms, chi_square_torch

MAX_ERROR = 1e-5  # of the chi-square kernel, relative to the score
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


def chi_square_error(device: torch.device) -> float:
    histograms = torch.randn(150, 300, generator=torch.Generator().manual_seed(0)).relu().to(device)
    ours, twin = torch.ones(2, 70, 80, device=device)
    kernel_op("chi_square_triton.chi_square_triton")(histograms[:70], histograms[70:], ours, True)
    chi_square_torch(histograms[:70], histograms[70:], twin, True)
    return (ours / twin - 1).abs().max().item()


@cache
def chi_square_backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        op = kernel_op("chi_square_numba.chi_square_numba")
    elif passes("chi_square_triton", "torch", partial(chi_square_error, device), MAX_ERROR):
        op = kernel_op("chi_square_triton.chi_square_triton")
    else:
        op = chi_square_torch
    return replace(choose_backend(device), dtype=torch.float32, product=op, terms=chi_square_terms)
