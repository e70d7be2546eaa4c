"""A linear layer by the faster of two kernels."""

import torch
from torch import Tensor, nn

from earsweep.core import tuning


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`. On a CPU, the tokens or positions of a map are convolved."""
    may_convolve = tuning.LINEAR_AS_CONVOLUTION(input.device) and not torch.compiler.is_exporting()
    is_map = may_convolve and input.ndim > 2 and input.numel() > 0
    if not (is_map and weight.ndim == 2 and weight.dtype == torch.float32):
        return nn.functional.linear(input, weight, bias)
    row = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
    # A stride across the single row changes nothing, but without one, torch skips oneDNN on one thread.
    values = nn.functional.conv2d(row, weight[:, :, None, None], bias, stride=(2, 1))
    return values.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1).contiguous()
