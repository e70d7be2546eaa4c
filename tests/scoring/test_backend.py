import pytest
import torch

from earsweep.scoring.backend import choose_backend

pytestmark = pytest.mark.quick


@pytest.mark.gpu
def test_a_gpu_gets_triton_and_cupy_and_no_fallback():
    names = choose_backend(torch.device("cuda:0")).names()
    assert names == {"pack": "triton", "product": "cupy", "sort": "cupy", "tally": "triton"}
