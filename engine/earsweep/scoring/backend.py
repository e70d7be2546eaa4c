"""The three ops that scoring needs, in the form that suits the device."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device
from earsweep.core.ops import kernel_op, passes
from earsweep.scoring.grid import aligned
from earsweep_kernels.pack import pack_torch
from earsweep_kernels.product import INNER_BLOCK, product_blas, product_torch
from earsweep_kernels.sort import sort_numpy, sort_torch

# Bytes that a sort takes per score, beside the score itself.
_SORT_SPACE = {"sort_numpy": 0, "sort_cupy": 8, "sort_torch": 36}
# The most by which a product of unit vectors may differ from float64's.
MAX_PRODUCT_ERROR = {torch.float16: 2e-4, torch.float32: 1e-5}
_SAMPLED_LINES = 24  # rows and columns of a tile that are compared with float64


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype  # of wide templates: see `template_dtype`. Scores are always fp32
    pack: Callable[..., None] = pack_torch
    product: Callable[[Tensor, Tensor, Tensor, bool], None] = product_torch
    sort: Callable[[Tensor], None] = sort_torch
    pack_across: Callable[..., None] | None = None  # where turning slices round is slow
    pairwise: Callable[[Tensor, Tensor, np.ndarray], Tensor] | None = None  # where each pair is costly
    centre: Callable[[Tensor, Tensor], None] | None = None  # subtracts and packs in one go
    terms: Callable[[Tensor, Tensor], Tensor] | None = torch.mul  # of one score, whose sum `product` gives
    multiprocessors: int = 132  # of a GPU; this is an H100's

    @property
    def bytes_per_sorted_score(self) -> int:
        return 4 + _SORT_SPACE[self.sort.__name__]

    def names(self) -> dict[str, str]:
        return {op: getattr(self, op).__name__.removeprefix(f"{op}_") for op in CHECKS}


def pack_error(backend: Backend) -> float:
    """The largest difference from the twin: short, long and interleaved slices, with tiny and dead ones."""
    gaps = []
    for count, length in ((2700, 49), (7, 20_000)):
        slices = _random(backend, 2, count, length)
        slices[:, 0] = 0
        slices[:, 1] *= 1e-30
        slices[:, 2] *= 1e-40  # subnormal, as a trained ResNet's smallest filters give
        for arranged in (slices, slices.mT.contiguous().mT):
            ours, twin = torch.empty(2, 2, count * length, dtype=backend.dtype, device=backend.device)
            lengths = torch.empty(2, 2, count, device=backend.device)
            backend.pack(arranged, ours, lengths[0])
            pack_torch(arranged, twin, lengths[1])
            gaps += [
                (ours - twin).abs().max(),
                ((lengths[0] - lengths[1]) / (lengths[1] + 1e-37)).abs().max(),
            ]
    return torch.stack(gaps).max().nan_to_num(1).item()


def product_error(backend: Backend, values: int = 40_000) -> float:
    """The largest difference from float64, on positive unit vectors, where a rounding bias adds up most."""
    exact = torch.nn.functional.normalize(_random(backend, 24, values).abs().double())
    templates = exact.to(backend.dtype)
    scores = torch.full((16, 24), torch.nan, device=backend.device)
    backend.product(templates[:16], templates, scores, False)
    return (scores - exact[:16] @ exact.T).abs().nan_to_num(1).max().item()


def tile_error(
    backend: Backend, shapes: Collection[tuple[int, int]], dtype: torch.dtype, values: int
) -> float:
    """The largest difference from float64 in tiles of these rows and columns, for which cuBLAS may choose
    other kernels than for a small product. Each tile is written and then added to."""
    device, count = backend.device, max(map(max, shapes))
    values = min(aligned(values), INNER_BLOCK)
    # Windows of one signed vector, each with its own scale, cost no memory beside the templates.
    windows = (
        (_random(backend, count + values) + 0.5).div_((1.25 * values) ** 0.5).unfold(0, values, 1)[:count]
    )
    templates = torch.empty(count, values, dtype=dtype, device=device).copy_(windows)
    templates.mul_(torch.linspace(0.5, 1, count, dtype=dtype, device=device)[:, None])
    gaps = []
    for rows, columns in shapes:
        a, b = templates[:rows], templates[count - columns :]
        scores = torch.full((rows, aligned(columns)), torch.nan, device=device)[:, :columns]
        backend.product(a, b, scores, False)
        backend.product(a, b, scores, True)
        down, across = (
            to_device(np.linspace(0, n - 1, _SAMPLED_LINES).astype(int), device) for n in scores.shape
        )
        exact = a[down].double() @ b[across].double().T
        gaps += [(scores[down][:, across] / 2 - exact).abs().max(), scores.sum().double() * 0]  # NaN shows
    return torch.stack(gaps).max().nan_to_num(1).item()


def checked_at(
    backend: Backend, shapes: Collection[tuple[int, int]], widths: dict[torch.dtype, int]
) -> Backend:
    """The backend, with torch's product in place of CuPy's unless that passes at a job's own tile shapes."""
    if backend.names()["product"] != "cupy" or not shapes:
        return backend
    for dtype, values in widths.items():
        error = partial(tile_error, backend, shapes, dtype, values)
        if not passes(GPU_OPS["product"], "torch", error, MAX_PRODUCT_ERROR[dtype]):
            return replace(backend, product=product_torch)
    return backend


def sort_error(backend: Backend) -> float:
    """The share of scores that land elsewhere than the twin puts them."""
    scores = _random(backend, 100_000).round(decimals=3)
    scores[::97] = -torch.inf
    twin = scores.clone()
    backend.sort(scores)
    sort_torch(twin)
    return (scores != twin).float().mean().item()


def _random(backend: Backend, *shape: int) -> Tensor:
    return to_device(torch.randn(*shape, generator=torch.Generator().manual_seed(0)), backend.device)


# op -> its check, and the most error that passes
CHECKS: dict[str, tuple[Callable[[Backend], float], float]] = {
    "pack": (pack_error, 1e-3),
    "product": (product_error, MAX_PRODUCT_ERROR[torch.float16]),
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
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    backend = Backend(device, torch.float16, multiprocessors=multiprocessors)
    for op, (_, limit) in CHECKS.items():
        if passes(GPU_OPS[op], "torch", partial(_gpu_op_error, backend, op), limit):
            backend = with_gpu_op(backend, op)
    return backend


def _gpu_op_error(backend: Backend, op: str) -> float:
    return CHECKS[op][0](with_gpu_op(backend, op))
