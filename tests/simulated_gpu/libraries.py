"""Stand-ins for what Triton, CuPy and DALI do on a GPU. earsweep's own calls into them run unchanged."""

import ctypes
import threading
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from inspect import unwrap
from math import prod
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from earsweep.features.forward_tracer import tensors_in
from tests.simulated_gpu.machine import GPU, Fault, allocation_of

MAX_PROGRAMS, MAX_VALUES = 16, 2**14  # of a launch for the interpreter, which takes milliseconds per step
TWINS = {
    "pack_triton.pack_triton": "pack.pack_torch",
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
    config = tuple(_specialised(argument) for argument in args)
    key = kernel.__name__, config, *kwargs.items()
    _thread.skipped |= (
        prod(grid) > MAX_PROGRAMS or tensors[0].numel() > MAX_VALUES or key in GPU.triton_launches
    )
    GPU.triton_launches[key] = kernel, config, kwargs
    if not _thread.skipped:
        GPU.count("Triton launches interpreted")
        with _interpreter, torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            InterpretedFunction(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)


def _specialised(argument):
    """An argument as Triton compiles for it: its type, and whether it is a multiple of 16."""
    from triton.runtime.jit import mangle_type

    if isinstance(argument, torch.Tensor):
        return mangle_type(argument), argument.data_ptr() % 16 == 0
    return "constexpr" if argument == 1 else mangle_type(argument), argument % 16 == 0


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


def _triton():
    from triton.runtime.jit import JITFunction

    yield patch.multiple(JITFunction, run=_launch, __call__=_call_inside_kernel)
    for name, twin in TWINS.items():
        module, function = _kernel_op(name)
        op = unwrap(getattr(module, function))  # a test's own patch may have put an earlier wrapper back
        yield patch.object(module, function, _or_twin(op, getattr(*_kernel_op(twin))))


def gemm_ex(trans_a, trans_b, m, n, k, alpha, *rest):
    """What cuBLAS documents for `gemmEx`: column-major, and from raw pointers. Gives the bytes it spans."""
    spans = []

    def matrix(pointer, kind, lead, rows, columns):
        dtype = np.dtype({0: np.float32, 2: np.float16}[kind])  # cudaDataType
        if lead < rows:
            raise Fault("CUBLAS_STATUS_INVALID_VALUE: a leading dimension is too small")
        spans.append(range(pointer, pointer + ((columns - 1) * lead + rows) * dtype.itemsize))
        if GPU.active:
            _allocation_at(spans[-1])
        memory = (ctypes.c_char * len(spans[-1])).from_address(pointer)
        strides = dtype.itemsize, lead * dtype.itemsize
        return torch.from_numpy(np.ndarray((rows, columns), dtype, memory, strides=strides))

    if rest[1] != rest[4] or rest[8] or rest[10:] != (68, -1):  # CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT
        raise Fault("CUBLAS_STATUS_NOT_SUPPORTED")
    left = matrix(*rest[0:3], k, m).T if trans_a else matrix(*rest[0:3], m, k)
    right = matrix(*rest[3:6], n, k).T if trans_b else matrix(*rest[3:6], k, n)
    alpha, beta = (ctypes.c_float.from_address(pointer).value for pointer in (alpha, rest[6]))
    matrix(*rest[7:10], m, n).addmm_(left.float(), right.float(), beta=beta, alpha=alpha)
    return spans


def _allocation_at(span):
    with GPU.lock:
        for tag in list(GPU.allocations.values()):
            if tag.address <= span.start and span.stop <= tag.address + tag.size:
                return tag
    raise Fault("gemmEx: an illegal memory access was encountered")


def _cupy_stream():
    """CuPy has its own current device and stream, which torch's do not change."""
    return getattr(_thread, "stream", None) or GPU.default_stream(getattr(_thread, "device", 0))


def _gemm_on_stream(handle, *arguments):
    *factors, product = map(_allocation_at, gemm_ex(*arguments))
    if {tag.index for tag in (*factors, product)} != {handle}:
        raise Fault("gemmEx: the handle is another device's")
    GPU.count("gemmEx calls")
    GPU.launch("gemmEx", factors, [product], _cupy_stream())


def _radix_sort(scores):
    """As Thrust sorts: with a second buffer from CuPy's pool, and a NaN at the end that its sign says."""
    import cupy

    tag = allocation_of(scores)
    if not tag or not scores.is_contiguous():
        raise Fault("CuPy sorts dense arrays on the GPU")
    if scores.nbytes - GPU.cupy_pool > GPU.free(tag.index):
        raise cupy.cuda.memory.OutOfMemoryError(scores.nbytes, GPU.cupy_pool, 0)
    GPU.cupy_pool = max(GPU.cupy_pool, scores.nbytes)
    GPU.launch("CuPy's sort", [], [tag], _cupy_stream())
    with torch._C.DisableTorchFunction():
        values = scores.numpy()
    negative = int((np.isnan(values) & np.signbit(values)).sum())
    values[:] = np.roll(np.sort(values), negative)


def _cupy():
    import cupy

    from earsweep_kernels import cupy_ops

    @contextmanager
    def current(**changes):
        with patch.multiple(_thread, create=True, **changes):
            yield

    def free_all_blocks():
        GPU.cupy_pool = 0

    constants = {name: value for name, value in vars(cupy_ops.cublas).items() if name.startswith("CUBLAS_")}
    yield patch.object(cupy_ops, "cublas", SimpleNamespace(**constants, gemmEx=_gemm_on_stream))
    yield patch.object(cupy.cuda.device, "get_cublas_handle", lambda: getattr(_thread, "device", 0))
    yield patch.multiple(
        cupy.cuda,
        Device=lambda index: current(device=index),
        Stream=SimpleNamespace(from_external=lambda stream: current(stream=stream)),
    )
    yield patch.multiple(
        cupy,
        from_dlpack=lambda scores: SimpleNamespace(sort=lambda: _radix_sort(scores)),
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=free_all_blocks),
    )


def _dali():
    from earsweep.imaging import dali

    decode = dali.fn.decoders.image

    class OnGpu:
        """A batch of DALI's on the GPU, which is handed over in the order of one stream."""

        def __init__(self, images, stream):
            self.images, self.stream = images, stream

        def __len__(self):
            return len(self.images)

        def __getitem__(self, row):
            return self.images[row]

        def copy_to_external(self, pointer, cuda_stream=None, non_blocking=False):
            size = len(self.images) * prod(self.images[0].shape())
            target = _allocation_at(range(pointer.value, pointer.value + size))
            if cuda_stream is not self.stream:
                raise Fault("DALI's output is used on another stream than it was handed to")
            self.images.copy_to_external(pointer)
            stream = GPU.launch("DALI's copy", [], [target], cuda_stream)
            if not non_blocking:
                GPU.wait("DALI", stream.clock)

    class Pipeline(dali.Pipeline):
        """Runs on DALI's CPU operators, and puts its output on the device that it was made for."""

        def __init__(self, *, device_id, **options):
            super().__init__(device_id=None, **options)
            self.index = device_id
            GPU.count("DALI pipelines")

        def run(self, stream=None):
            (images,) = super().run()
            if self.index is None:
                return (images,)
            GPU.count("DALI batches")
            if stream is None:
                GPU.wait("DALI", GPU.stream(self.index).clock)
            return (OnGpu(images, stream),)

    def on_cpu(*inputs, device, **options):
        if (device == "mixed") != (dali.Pipeline.current().index is not None):
            raise Fault("DALI's mixed decoder needs a device, and its CPU decoder leaves the GPU idle")
        return decode(*inputs, device="cpu", **options)

    yield patch.object(dali, "Pipeline", Pipeline)
    yield patch.object(dali.fn.decoders, "image", on_cpu)


def _image_runs():
    from earsweep.features.forward_tracer import ForwardTracer
    from earsweep.features.truncated import TruncatedModel

    run, forward = ForwardTracer.run, TruncatedModel.forward

    def counted(tracer, images, arguments):
        if images.is_cuda:
            GPU.count("image runs", len(images))
        return run(tracer, images, arguments)

    def recorded(model, pixels, reduce):
        if model.is_recorded and pixels.is_cuda:
            GPU.count("image runs", len(pixels))
        return forward(model, pixels, reduce)

    yield patch.object(ForwardTracer, "run", counted)
    yield patch.object(TruncatedModel, "forward", recorded)


def stand_ins():
    """For the libraries that are installed. Without one, earsweep falls back as it would on a GPU."""
    yield from _image_runs()
    if find_spec("triton"):
        yield from _triton()
    if find_spec("cupy"):
        yield from _cupy()
    if find_spec("nvidia") and find_spec("nvidia.dali"):
        yield from _dali()
