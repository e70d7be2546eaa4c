"""The largest score in each run of rows, and in each run of columns, of a tile."""

import numpy as np
import torch
from torch import Tensor


def segment_max_torch(
    scores: Tensor,  # [M, N]
    edges: np.ndarray,  # [K + 1] rising, from 0 to the length of that axis
    axis: int,
) -> Tensor:  # [K, length of the other axis]
    """Return the maximum over each segment of `axis` between two consecutive `edges`."""
    lengths = torch.from_numpy(np.diff(edges))
    if scores.is_cuda:  # from pinned memory, the copy does not wait for the tile
        lengths = lengths.pin_memory().to(scores.device, non_blocking=True)
    return torch.segment_reduce(scores.T if axis else scores, "max", lengths=lengths, unsafe=True)
