import pytest
import torch

from earsweep.core.linear import linear


@pytest.mark.parametrize("shape", [(6,), (3, 6), (1, 1, 6), (3, 7, 6), (2, 5, 4, 6), (0, 7, 6)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_equals_torchs_linear_in_values_and_layout(shape, has_bias):
    torch.manual_seed(0)
    weight, bias = torch.randn(9, 6), torch.randn(9) if has_bias else None
    transposed = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    for values in (transposed, transposed.contiguous()):
        found = linear(values, weight, bias)
        torch.testing.assert_close(found, torch.nn.functional.linear(values, weight, bias))
        assert found.is_contiguous()
