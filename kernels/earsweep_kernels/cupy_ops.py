"""The CuPy forms of `product.product_torch` and `sort.sort_torch`, on torch's memory and stream."""

from collections.abc import Iterator
from contextlib import contextmanager

import cupy
import numpy as np
import torch
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.libs import cublas
from torch import Tensor

from earsweep_kernels.product import check_product, inner_blocks

if np.lib.NumpyVersion(cupy.__version__) < "14.1.0":  # its sort can run out of memory and say nothing
    raise ImportError(f"CuPy {cupy.__version__} is too old: install 14.1 or later")

_KINDS = {
    torch.float16: runtime.CUDA_R_16F,
    torch.float32: runtime.CUDA_R_32F,
    torch.int8: runtime.CUDA_R_8I,
    torch.int32: runtime.CUDA_R_32I,
}
# By the type of the sums: cuBLAS's name for it, and a 0 and a 1, since it reads alpha and beta by pointer.
_SUMS = {
    torch.float32: (cublas.CUBLAS_COMPUTE_32F, np.zeros(1, np.float32), np.ones(1, np.float32)),
    torch.int32: (cublas.CUBLAS_COMPUTE_32I, np.zeros(1, np.int32), np.ones(1, np.int32)),
}


@contextmanager
def _on_stream_of(tensor: Tensor) -> Iterator[None]:
    with cupy.cuda.Device(tensor.device.index):  # noqa: SIM117 (the stream belongs to the current device)
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream(tensor.device)):
            yield


def gemm_calls(a: Tensor, b: Tensor, out: Tensor, add: bool) -> Iterator[tuple[int, ...]]:
    """Yield the arguments of `gemmEx` after its handle, for each block of the inner dimension.

    cuBLAS is column-major and so sees each tensor transposed: it is asked for out.T = b @ a.T.
    """
    check_product(a, b, out)
    if a.dtype not in _KINDS or any(t.shape[1] > 1 and t.stride(1) != 1 for t in (a, b, out)):
        raise ValueError("expected int8, fp16 or fp32 values and dense rows")
    compute, zero, one = _SUMS[out.dtype]

    def matrix(tensor: Tensor) -> tuple[int, int, int]:
        return tensor.data_ptr(), _KINDS[tensor.dtype], max(tensor.stride(0), tensor.shape[1])

    for left, right in inner_blocks(a, b):
        yield (
            *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N),
            *(len(b), len(a), left.shape[1]),
            one.ctypes.data,
            *matrix(right),
            *matrix(left),
            (one if add else zero).ctypes.data,
            *matrix(out),
            *(compute, cublas.CUBLAS_GEMM_DEFAULT),
        )
        add = True


def product_cupy(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    """As `product_torch`, on a GPU, and never in TF32. `cupy.matmul` would round fp16's scores to fp16."""
    with _on_stream_of(out):
        handle = cupy.cuda.device.get_cublas_handle()
        for arguments in gemm_calls(a, b, out, add):
            cublas.gemmEx(handle, *arguments)


def sort_cupy(scores: Tensor) -> None:
    """As `sort_torch`, with no index array. A NaN whose sign bit is set goes first."""
    with _on_stream_of(scores):
        cupy.from_dlpack(scores).sort()


def free_pool() -> None:
    """Release CuPy's pool on the current device. It caches a sort's second buffer, which torch cannot use."""
    with cupy.cuda.Device(torch.cuda.current_device()):
        cupy.get_default_memory_pool().free_all_blocks()
