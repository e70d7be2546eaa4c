"""Sort a batch of scores in place. NaN goes last."""

from collections.abc import Callable

import torch
from torch import Tensor

from earsweep_kernels.noise import normal_noise


def sort_torch(scores: Tensor) -> None:  # [N]
    scores.copy_(scores.sort().values)


def sort_numpy(scores: Tensor) -> None:
    """As `sort_torch`, on a CPU: vectorised, and with no index array."""
    scores.numpy().sort()


def sort_error(sort: Callable[[Tensor], None], device: torch.device) -> float:
    """Return the fraction of positions at which `sort` differs from the twin."""
    scores = normal_noise(device, 100_000).round(decimals=3)
    scores[::97] = -torch.inf
    twin = scores.clone()
    sort(scores)
    sort_torch(twin)
    return (scores != twin).float().mean().item()
