"""The fan warp in the form that suits the device."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from earsweep.alignment.geometry import ellipse, fan
from earsweep.core.ops import kernel_op, passes
from earsweep_kernels.fan import CANVAS, fan_kornia

Warp = Callable[[Tensor, Tensor], Tensor]

MAX_ERROR = 1.0  # grey levels


def kernel_error(device: torch.device) -> float:
    """The largest difference of the Triton kernel from its twin, on noise."""
    fan_triton = kernel_op("fan_triton.fan_triton")
    noise = torch.randint(256, (2, CANVAS, CANVAS, 3), generator=torch.Generator().manual_seed(0))
    images, fans = noise.to(device, torch.uint8), torch.as_tensor(fan(ellipse()), device=device)
    fans = torch.stack([fans, fans * 0.7 + 5])
    return (fan_triton(images, fans).float() - fan_kornia(images, fans)).abs().max().item()


@cache
def choose_warp(device: torch.device) -> Warp:
    if device.type == "cuda" and passes("fan_triton", "kornia", partial(kernel_error, device), MAX_ERROR):
        return kernel_op("fan_triton.fan_triton")
    return fan_kornia
