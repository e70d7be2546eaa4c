import numpy as np
import pytest
import torch

from earsweep_kernels.product import INNER_BLOCK, product_blas, product_torch
from tests.support import python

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


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
class TestAgainstFloat64:
    def test_blas(self, shape, add):
        check(product_blas, shape, add, torch.float32)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
    def test_torch(self, shape, add, dtype, device):
        check(product_torch, shape, add, dtype, device)

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
    def test_cupy_on_a_side_stream(self, shape, add, dtype):
        pytest.importorskip("cupy")
        from earsweep_kernels.cupy_ops import product_cupy

        with torch.cuda.stream(torch.cuda.Stream()):
            check(product_cupy, shape, add, dtype, "cuda")


def test_a_cupy_whose_sort_can_fail_in_silence_is_refused():
    pytest.importorskip("cupy")
    done = python("-c", "import cupy; cupy.__version__ = '14.0.1'; import earsweep_kernels.cupy_ops")
    assert "CuPy 14.0.1 is too old: install 14.1" in done.stderr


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
    pytest.importorskip("cupy")
    from earsweep_kernels.cupy_ops import sort_cupy

    scores = torch.tensor([3, torch.nan, -torch.inf, 1, -5], device="cuda")
    sort_cupy(scores[:4])
    np.testing.assert_array_equal(scores.cpu(), [-np.inf, 1, 3, np.nan, -5])
