"""Seeded input for the checks that compare a form of an op with its twin."""

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy to a GPU from pinned memory, which does not make the host wait."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def normal_noise(device: torch.device, *shape: int) -> Tensor:
    return upload(torch.randn(*shape, generator=torch.Generator().manual_seed(0)), device)


def pixel_noise(count: int, side: int) -> Tensor:
    """Return seeded random pixels as [count, side, side, 3] uint8, on the CPU."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, side, side, 3), generator=generator).to(torch.uint8)
