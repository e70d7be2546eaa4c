"""The processes that `torchrun` started, or this one alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from earsweep.core.device import count_gpus, is_gpu


@dataclass(frozen=True)
class ProcessGroup:
    """The first process reads and writes all files. The others get what they need from it."""

    rank: int = 0
    size: int = 1

    def broadcast(self, value: Any) -> Any:
        """Return the first process's `value` in every process."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values


def local_device(name: str) -> str:
    """Under `torchrun`, each process takes the GPU of its number."""
    if "LOCAL_RANK" in os.environ and count_gpus(name):
        return f"cuda:{os.environ['LOCAL_RANK']}"
    return name


@contextmanager
def process_group(device: torch.device) -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup()
        return
    # The others wait while the first process makes masks, which can take hours.
    backend = "cpu:gloo,cuda:nccl" if is_gpu(device) else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(hours=24))
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
