"""The ops that scoring needs (pack, product, sort and tally), in the form that suits the device."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import has_int8, multiprocessors
from earsweep.core.ops import choose_op, passes_check
from earsweep_kernels.chi_square import chi_square_terms
from earsweep_kernels.pack import pack_torch
from earsweep_kernels.product import MAX_PRODUCT_ERROR, Product, product_blas, product_torch, tile_error
from earsweep_kernels.sort import sort_torch
from earsweep_kernels.tally import Tally, tally_torch


@dataclass(frozen=True)
class Backend:
    """The scoring ops of one device. Packing normalises activations and writes them as templates."""

    device: torch.device
    dtype: torch.dtype  # of wide templates: see `template_dtype`. Scores are always fp32
    pack: Callable[..., None] = pack_torch
    product: Product = product_torch
    sort: Callable[[Tensor], None] = sort_torch
    tally: Tally = tally_torch
    pack_across: Callable[..., None] | None = None  # packs interleaved slices without transposing
    pairwise: Callable[[Tensor, Tensor, np.ndarray], Tensor] | None = None  # scores listed pairs
    centre: Callable[[Tensor, Tensor], None] | None = None  # subtracts and packs in one go
    terms: Callable[[Tensor, Tensor], Tensor] | None = torch.mul  # the terms that `product` sums
    multiprocessors: int = 132  # of a GPU; this is an H100's
    int8: bool = False  # whether its tensor cores multiply int8

    @property
    def interleaved_product(self) -> Product:
        """The product to take in turn with torch's ops, whose threads would spin against those of BLAS."""
        return product_torch if self.product is product_blas else self.product

    def names(self) -> dict[str, str]:
        """Name the implementation of each op, for the run record and for messages."""
        ops = "pack", "product", "sort", "tally"
        return {op: getattr(self, op).__name__.removeprefix(f"{op}_") for op in ops}


def choose_backend(device: torch.device) -> Backend:
    """Choose the ops for cosine scores on this device."""
    product = choose_op("product", device)
    return Backend(
        device,
        tuning.WIDE_DTYPE(device),
        pack=choose_op("pack", device),
        product=product,
        sort=choose_op("sort", device),
        tally=choose_op("tally", device),
        pack_across=choose_op("pack across", device),
        centre=choose_op("centre", device),
        multiprocessors=multiprocessors(device),
        int8=tuning.INT8_PRODUCTS and has_int8(device) and product.__name__ == "product_cupy",
    )


def chi_square_backend(device: torch.device) -> Backend:
    """Choose the ops for histograms, where chi-square replaces the product."""
    backend = replace(choose_backend(device), dtype=torch.float32, terms=chi_square_terms)
    return replace(backend, product=choose_op("chi-square", device))


def check_product(
    backend: Backend, shapes: Collection[tuple[int, int]], widths: dict[torch.dtype, int]
) -> Backend:
    """Check CuPy's product at a job's own tile shapes and widths, and swap in torch's if it fails."""
    if backend.names()["product"] != "cupy" or not shapes:
        return backend
    for dtype, values in widths.items():
        error = partial(tile_error, backend.product, backend.device, shapes, dtype, values)
        if not passes_check("product", error, MAX_PRODUCT_ERROR[dtype]):
            return replace(backend, product=product_torch, int8=False)
    return backend
