"""Stands in for Triton's launches."""

import threading
from functools import cache, wraps
from importlib import import_module
from inspect import unwrap
from math import prod
from unittest.mock import patch

import numpy as np
import torch

from earsweep.features.forward_tracer import tensors_in
from tests.kernels.compiling import Launch
from tests.simulated_gpu.machine import GPU, Fault, allocation_of

MAX_PROGRAMS, MAX_VALUES = 16, 2**14  # of a launch for the interpreter, which takes milliseconds per step
TWINS = {
    "pack_triton.pack_triton": "pack.pack_torch",
    "quantise_triton.quantise_triton": "quantise.quantise_torch",
    "quantise_triton.rescale_triton": "quantise.rescale_torch",
    "tally_triton.tally_triton": "tally.tally_torch",
    "fan_triton.fan_triton": "fan.fan_kornia",
    "cells_triton.lbp_triton": "cells.lbp_torch",
    "cells_triton.hog_triton": "cells.hog_torch",
    "chi_square_triton.chi_square_triton": "chi_square.chi_square_torch",
}

_thread, _interpreter = threading.local(), threading.Lock()


def _kernel_op(name):
    module, _, function = name.partition(".")
    return import_module(f"earsweep_kernels.{module}"), function


def _launch(kernel, *args, grid, warmup, **kwargs):
    """In place of `JITFunction.run`. The first launch of each specialisation is interpreted if it is small.

    The others are left to the op's twin.
    """
    from triton.runtime.interpreter import InterpretedFunction

    tensors = list(tensors_in(args))
    if any(tensor.device != GPU.stream().device for tensor in tensors):
        raise Fault(f"{kernel.__name__}: a pointer argument is not on the current device")
    if not all(0 < size <= limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False)):
        raise Fault(f"{kernel.__name__}: CUDA has no grid of {grid}")
    GPU.count("Triton launches")
    tags = [allocation_of(tensor) for tensor in tensors]
    GPU.launch(kernel.__name__, tags[:1], tags[1:])
    launch = Launch.of(kernel, *args, **kwargs)
    _thread.skipped |= (
        prod(grid) > MAX_PROGRAMS or tensors[0].numel() > MAX_VALUES or launch in GPU.triton_launches
    )
    GPU.triton_launches.add(launch)
    if not _thread.skipped:
        GPU.count("Triton launches interpreted")
        with _interpreter, torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            InterpretedFunction(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)


def _call_inside_kernel(function, *args, **kwargs):
    from triton.runtime.interpreter import InterpretedFunction, _patch_lang

    scope = _patch_lang(function.fn)
    try:
        return InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
    finally:
        scope.restore()


@cache  # earsweep remembers the ops that it has chosen
def _or_twin(op, twin):
    @wraps(op)
    def run(*args, **kwargs):
        _thread.skipped = False
        result = op(*args, **kwargs)
        if not _thread.skipped:
            return result
        with torch._C.DisableTorchFunction():  # a kernel has none of its twin's launches and temporaries
            values = twin(*args, **kwargs)
            return None if result is None else result.copy_(values)

    return run


def stand_ins():
    from triton.runtime.jit import JITFunction

    yield patch.multiple(JITFunction, run=_launch, __call__=_call_inside_kernel)
    for name, twin in TWINS.items():
        module, function = _kernel_op(name)
        op = unwrap(getattr(module, function))  # a test's own patch may have put an earlier wrapper back
        yield patch.object(module, function, _or_twin(op, getattr(*_kernel_op(twin))))
