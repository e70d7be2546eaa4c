"""The table of kernel ops. A GPU implementation is used only after it has matched its plain torch twin."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from earsweep.core.device import is_gpu, is_out_of_memory
from earsweep.core.errors import first_line

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Op:
    """The implementations (forms) of one op, each named as `module.function` of `earsweep_kernels`."""

    twin: str | None  # plain torch, for any device; None if the op only speeds up a CPU
    cpu: str | None = None
    gpu: str | None = None
    check: str = ""  # takes a form and a device, and returns the form's error
    limit: float = 0.0  # the largest error that passes


OPS = {
    "pack": Op(
        "pack.pack_torch", "pack_numba.pack_numba", "pack_triton.pack_triton", "pack.pack_error", 1e-3
    ),
    "product": Op(
        "product.product_torch",
        "product.product_blas",
        "cupy_ops.product_cupy",
        "product.product_error",
        6e-4,
    ),
    "quantise": Op(
        "quantise.quantise_torch", None, "quantise_triton.quantise_triton", "quantise.quantise_error", 1e-5
    ),
    "rescale": Op(
        "quantise.rescale_torch", None, "quantise_triton.rescale_triton", "quantise.rescale_error", 1e-5
    ),
    "sort": Op("sort.sort_torch", "sort.sort_numpy", "cupy_ops.sort_cupy", "sort.sort_error"),
    "tally": Op(
        "tally.tally_torch", "tally_numba.tally_numba", "tally_triton.tally_triton", "tally.tally_error", 1e-4
    ),
    "fan": Op("fan.fan_kornia", None, "fan_triton.fan_triton", "fan.fan_error", 1.0),
    "lbp": Op("cells.lbp_torch", "cells_numba.lbp_numba", "cells_triton.lbp_triton", "cells.lbp_error", 1e-4),
    "hog": Op("cells.hog_torch", "cells_numba.hog_numba", "cells_triton.hog_triton", "cells.hog_error", 1e-4),
    "chi-square": Op(
        "chi_square.chi_square_torch",
        "chi_square_numba.chi_square_numba",
        "chi_square_triton.chi_square_triton",
        "chi_square.chi_square_error",
        1e-5,
    ),
    "sort rows": Op("sort.sort_torch", "sort.sort_numpy"),
    "segment max": Op("segment_max.segment_max_torch", "segment_max_numba.segment_max_numba"),
    "pack across": Op(None, "pack_numba.pack_across"),
    "centre": Op(None, "pack_numba.centre_numba"),
    "matches": Op("keypoints.consistent_matches"),
}


def load_kernel(path: str) -> Any:
    """Import `module.function` of `earsweep_kernels`. Triton, CuPy and Numba are imported only here."""
    module, _, function = path.partition(".")
    return getattr(import_module(f"earsweep_kernels.{module}"), function)


def library_of(form: str) -> str:
    """Return the library that a form's name ends in, such as `triton`."""
    return form.rpartition("_")[2]


def op_error(name: str, form: str, device: torch.device, **options: Any) -> float:
    """Run the op's check on one of its forms, and return the error."""
    return load_kernel(OPS[name].check)(load_kernel(form), device, **options)


def passes_check(name: str, error: Callable[[], float], limit: float) -> bool:
    """Return whether the op's GPU form runs within the error limit. If not, warn that the twin is used."""
    try:
        if not (found := error()) <= limit:
            raise ArithmeticError(f"it is off by {found:.2g}")
    except Exception as fault:  # not installed, no C compiler, a driver that is too old
        if is_out_of_memory(fault):
            raise
        twin = library_of(str(OPS[name].twin))
        form = str(OPS[name].gpu).partition(".")[2]
        log.warning("Using %s in place of %s: %s.", twin, form, first_line(fault))
        return False
    return True


@cache
def choose_op(name: str, device: torch.device) -> Any:
    """Return the fastest correct implementation of an op on this device, or None if there is none."""
    op = OPS[name]
    form = op.gpu if is_gpu(device) else op.cpu
    if form and is_gpu(device) and not passes_check(name, partial(op_error, name, form, device), op.limit):
        form = None
    return load_kernel(path) if (path := form or op.twin) else None
