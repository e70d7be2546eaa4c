import ctypes

import numpy as np
import pytest
import torch

from earsweep_kernels.product import INNER_BLOCK, product_blas, product_torch

SHAPES = [(1, 1, 1), (1, 9, 8), (7, 3, 1), (13, 21, 100), (5, 4, 2 * INNER_BLOCK + 24)]


def check(product, shape, add, dtype, device="cpu"):
    """On windows of larger tensors, as tiles are."""
    m, n, k = shape
    values = torch.randn(m + n, k + 8, generator=torch.Generator().manual_seed(0)) / k**0.5
    a, b = values.to(device, dtype)[:, :k].split([m, n])
    frame = torch.full((m + 1, n + 3), 0.25, device=device)
    expected = frame.double()
    expected[:m, :n] = a.double() @ b.double().T + 0.25 * add
    product(a, b, frame[:m, :n], add)
    torch.testing.assert_close(frame.double(), expected, rtol=0, atol=1e-5)


def through_a_stand_in(a, b, out, add):
    """Does what cuBLAS documents for gemmEx, column-major and from raw pointers."""
    from earsweep_kernels.cupy_ops import gemm_calls

    def matrix(pointer, kind, lead, rows, columns):
        dtype = np.dtype({0: np.float32, 2: np.float16}[kind])  # cudaDataType
        assert lead >= rows
        memory = (ctypes.c_char * (((columns - 1) * lead + rows) * dtype.itemsize)).from_address(pointer)
        return np.ndarray((rows, columns), dtype, memory, strides=(dtype.itemsize, lead * dtype.itemsize))

    for call in gemm_calls(a, b, out, add):
        trans_a, trans_b, m, n, k, alpha = call[:6]
        left = matrix(*call[6:9], k, m).T if trans_a else matrix(*call[6:9], m, k)
        right = matrix(*call[9:12], n, k).T if trans_b else matrix(*call[9:12], k, n)
        alpha, beta = (ctypes.c_float.from_address(pointer).value for pointer in (alpha, call[12]))
        assert k <= INNER_BLOCK and call[16:] == (68, -1)  # CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT
        result = matrix(*call[13:16], m, n)
        result[:] = alpha * (left.astype(np.float32) @ right.astype(np.float32)) + beta * result


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
class TestAgainstFloat64:
    def test_blas(self, shape, add):
        check(product_blas, shape, add, torch.float32)

    def test_blas_in_two_halves(self, shape, add, monkeypatch):
        monkeypatch.setattr("earsweep_kernels.product.LEAST_HALVED", 2 * shape[0] * shape[1])
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
        check(product_blas, shape, add, torch.float32)

    def test_torch(self, shape, add, device):
        check(product_torch, shape, add, torch.float16, device)

    def test_the_arguments_of_gemm_ex(self, shape, add):
        pytest.importorskip("cupy")
        check(through_a_stand_in, shape, add, torch.float16)

    @pytest.mark.gpu
    def test_cupy_on_a_side_stream(self, shape, add):
        from earsweep_kernels.cupy_ops import product_cupy

        with torch.cuda.stream(torch.cuda.Stream()):
            check(product_cupy, shape, add, torch.float16, "cuda")


def test_cupy_still_has_the_internal_calls_that_the_scorer_uses():
    cupy = pytest.importorskip("cupy")
    from cupy_backends.cuda.libs import cublas

    arguments = cublas.gemmEx.__doc__.partition("(")[2].partition(")")[0]
    assert " ".join(argument.split()[-1] for argument in arguments.split(",")) == (
        "handle transa transb m n k alpha A Atype lda B Btype ldb beta C Ctype ldc computeType algo"
    )
    assert callable(cupy.cuda.Stream.from_external) and callable(cupy.cuda.device.get_cublas_handle)
    assert hasattr(torch.cuda.Stream, "__cuda_stream__")


@pytest.mark.gpu
def test_cupy_sorts_a_window_in_place_with_nan_last():
    from earsweep_kernels.cupy_ops import sort_cupy

    scores = torch.tensor([3, torch.nan, -torch.inf, 1, -5], device="cuda")
    sort_cupy(scores[:4])
    np.testing.assert_array_equal(scores.cpu(), [-np.inf, 1, 3, np.nan, -5])
