"""The three ops that scoring needs, in the form that suits the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from earsweep.core.checked import kernel_op, passes
from earsweep_kernels.pack import pack_torch
from earsweep_kernels.product import product_blas, product_torch
from earsweep_kernels.sort import sort_numpy, sort_torch

# Bytes that a sort takes per score, beside the score itself.
_SORT_SPACE = {"sort_numpy": 0, "sort_cupy": 8, "sort_torch": 36}


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype  # of templates; scores are always fp32
    pack: Callable[[Tensor, Tensor], None] = pack_torch
    product: Callable[[Tensor, Tensor, Tensor, bool], None] = product_torch
    sort: Callable[[Tensor], None] = sort_torch
    pack_across: Callable[[Tensor, Tensor], None] | None = None  # where turning slices round is slow
    pairwise: Callable[[Tensor, Tensor, np.ndarray], Tensor] | None = None  # where each pair is costly
    centre: Callable[[Tensor, Tensor], None] | None = None  # subtracts and packs in one go

    @property
    def bytes_per_sorted_score(self) -> int:
        return 4 + _SORT_SPACE[self.sort.__name__]

    def names(self) -> dict[str, str]:
        return {op: getattr(self, op).__name__.removeprefix(f"{op}_") for op in CHECKS}


def pack_error(backend: Backend) -> float:
    """The largest difference from the twin: short, long and interleaved slices, with tiny and dead ones."""
    worst = 0.0
    for count, length in ((2700, 49), (7, 20_000)):
        slices = _random(backend, 2, count, length)
        slices[:, 0] = 0
        slices[:, 1] *= 1e-30
        for arranged in (slices, slices.mT.contiguous().mT):
            ours, twin = torch.empty(2, 2, count * length, dtype=backend.dtype, device=backend.device)
            backend.pack(arranged, ours)
            pack_torch(arranged, twin)
            worst = max(worst, (ours - twin).abs().nan_to_num(1).max().item())
    return worst


def product_error(backend: Backend, values: int = 40_000) -> float:
    """The largest difference from float64, on positive unit vectors, where a rounding bias adds up most."""
    exact = torch.nn.functional.normalize(_random(backend, 24, values).abs().double())
    templates = exact.to(backend.dtype)
    scores = torch.full((16, 24), torch.nan, device=backend.device)
    backend.product(templates[:16], templates, scores, False)
    return (scores - exact[:16] @ exact.T).abs().nan_to_num(1).max().item()


def sort_error(backend: Backend) -> float:
    """The share of scores that land elsewhere than the twin puts them."""
    scores = _random(backend, 100_000).round(decimals=3)
    scores[::97] = -torch.inf
    twin = scores.clone()
    backend.sort(scores)
    sort_torch(twin)
    return (scores != twin).float().mean().item()


def _random(backend: Backend, *shape: int) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(backend.device)


# op -> its check, and the most error that passes
CHECKS: dict[str, tuple[Callable[[Backend], float], float]] = {
    "pack": (pack_error, 1e-3),
    "product": (product_error, 2e-4),
    "sort": (sort_error, 0.0),
}
GPU_OPS = {
    "pack": "pack_triton.pack_triton",
    "product": "cupy_ops.product_cupy",
    "sort": "cupy_ops.sort_cupy",
}


def with_gpu_op(backend: Backend, op: str) -> Backend:
    change: dict[str, Any] = {op: kernel_op(GPU_OPS[op])}
    return replace(backend, **change)


@cache
def choose_backend(device: torch.device) -> Backend:
    """On a GPU, a Triton or CuPy op is used only after it has passed its check on that GPU."""
    if device.type == "cpu":
        return Backend(
            device,
            torch.float32,
            pack=kernel_op("pack_numba.pack_numba"),
            pack_across=kernel_op("pack_numba.pack_across"),
            centre=kernel_op("pack_numba.centre_numba"),
            product=product_blas,
            sort=sort_numpy,
        )
    backend = Backend(device, torch.float16)
    for op, (_, limit) in CHECKS.items():
        if passes(GPU_OPS[op], "torch", partial(_gpu_op_error, backend, op), limit):
            backend = with_gpu_op(backend, op)
    return backend


def _gpu_op_error(backend: Backend, op: str) -> float:
    return CHECKS[op][0](with_gpu_op(backend, op))
