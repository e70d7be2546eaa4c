"""Choose whether torch computes fp32 exactly or in TF32."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

LAUNCH_LOCK = threading.RLock()  # held by the thread whose work relies on torch's process-wide switches


@contextmanager
def fp32_precision(wanted: str, device: torch.device) -> Iterator[None]:
    """Run convolutions and matrix products as `ieee` or `tf32`, and then leave torch's switches as they were.

    Only `fp32_precision` is touched: it is what the kernels read, and reading `allow_tf32` can raise.
    A switch that is not set reads as its parent. So parents go first, and a child that still differs
    holds a value of its own, which can be put back exactly.
    """
    backends: Any = torch.backends
    parents, kernels = [backends], [backends.mkldnn.conv, backends.mkldnn.matmul]
    if device.type == "cuda":
        parents, kernels = [backends, backends.cudnn], [backends.cudnn.conv, backends.cuda.matmul]
    already_set = all(switch.fp32_precision.replace("none", "ieee") == wanted for switch in kernels)
    with ExitStack() as restore:
        for switch in () if already_set else (*parents, *kernels):
            if (before := switch.fp32_precision) != wanted:
                switch.fp32_precision = wanted
                restore.callback(setattr, switch, "fp32_precision", before)
        yield


@contextmanager
def exclusive_precision(wanted: str, device: torch.device) -> Iterator[None]:
    """Like `fp32_precision`, but for one thread at a time, since the switches belong to the whole process."""
    with LAUNCH_LOCK, fp32_precision(wanted, device):
        yield
