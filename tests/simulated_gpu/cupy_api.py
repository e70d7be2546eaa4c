"""Stands in for CuPy's products, sorts and pool."""

import ctypes
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from tests.simulated_gpu.arithmetic import truncated_product
from tests.simulated_gpu.machine import GPU, Fault, allocation_of

DTYPES = {0: np.float32, 2: np.float16, 3: np.int8, 10: np.int32}  # cudaDataType
SUPPORTED = {(0, 0, 0, 68), (2, 2, 0, 68), (3, 3, 10, 72)}  # of A, B and C, and cublasComputeType_t

_thread = threading.local()


def gemm_ex(trans_a, trans_b, m, n, k, alpha, *rest):
    """What cuBLAS documents for `gemmEx`: column-major, and from raw pointers. Gives the bytes it spans."""
    spans = []

    def matrix(pointer, kind, lead, rows, columns):
        dtype = np.dtype(DTYPES[kind])
        if lead < rows:
            raise Fault("CUBLAS_STATUS_INVALID_VALUE: a leading dimension is too small")
        spans.append(range(pointer, pointer + ((columns - 1) * lead + rows) * dtype.itemsize))
        if GPU.active:
            allocation_at(spans[-1])
        memory = (ctypes.c_char * len(spans[-1])).from_address(pointer)
        strides = dtype.itemsize, lead * dtype.itemsize
        return torch.from_numpy(np.ndarray((rows, columns), dtype, memory, strides=strides))

    in_integers = rest[8] == 10
    sizes = m, k, *rest[0:4:3], *rest[2:6:3], rest[9]  # with the factors' pointers and all leading dimensions
    if (
        (rest[1], rest[4], rest[8], rest[10]) not in SUPPORTED
        or rest[11] != -1  # CUBLAS_GEMM_DEFAULT
        or (in_integers and ((trans_a, trans_b) != (1, 0) or any(size % 4 for size in sizes)))
    ):
        raise Fault("CUBLAS_STATUS_NOT_SUPPORTED")
    left = matrix(*rest[0:3], k, m).T if trans_a else matrix(*rest[0:3], m, k)
    right = matrix(*rest[3:6], n, k).T if trans_b else matrix(*rest[3:6], k, n)
    scalar = ctypes.c_int32 if in_integers else ctypes.c_float
    alpha, beta = (scalar.from_address(pointer).value for pointer in (alpha, rest[6]))
    out = matrix(*rest[7:10], m, n)
    if in_integers:  # 1,024 terms stay below 2^24, where fp32 is exact
        parts = zip(left.split(1024, 1), right.split(1024), strict=True)
        out.mul_(beta).add_(sum((a.float() @ b.float()).int() for a, b in parts), alpha=alpha)
    elif left.dtype == torch.float16:
        out.copy_(alpha * truncated_product(left, right) + (beta * out if beta else 0))
    else:
        out.addmm_(left, right, beta=beta, alpha=alpha)
    return spans


def allocation_at(span):
    with GPU.lock:
        for tag in list(GPU.allocations.values()):
            if tag.address <= span.start and span.stop <= tag.address + tag.size:
                return tag
    raise Fault("gemmEx: an illegal memory access was encountered")


def _cupy_stream():
    """CuPy has its own current device and stream, which torch's do not change."""
    return getattr(_thread, "stream", None) or GPU.default_stream(getattr(_thread, "device", 0))


def _gemm_on_stream(handle, *arguments):
    *factors, product = map(allocation_at, gemm_ex(*arguments))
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


def stand_ins():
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
