"""Measure the memory that one piece of work takes, apart from all that ran before it."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from earsweep.core.device import free_memory, is_gpu, used_memory

POLL_SECONDS = 0.03  # each look interrupts a network that is using every core


@dataclass
class Footprint:
    bytes: int = 0


def host_room(device: torch.device) -> int | None:
    """Return a CPU's free bytes, since too large a job there is killed. A GPU raises, and gives None."""
    return None if is_gpu(device) else free_memory(device)


@contextmanager
def footprint(device: torch.device, resident: int = 0) -> Iterator[Footprint]:
    """Measure by how much a block raises the memory in use, at its peak. It waits for the whole device.

    On a GPU that is the driver's figure at the block's end: torch's, DALI's and a CUDA graph's pools all keep
    their peak, and torch's own count lacks the last two. On a CPU it is this process's resident size, plus
    `resident` bytes that the block needs and finds there, such as weights.
    """
    found = Footprint()
    gc.collect()
    if is_gpu(device):
        free, used = free_memory(device), used_memory(device)
        yield found
        # Another process may have freed some meanwhile.
        found.bytes = max(free - torch.cuda.mem_get_info(device)[0], used_memory(device) - used)
        return
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or the block would reuse freed pages unseen
    peak = start = used_memory(device)
    is_done = threading.Event()

    def poll() -> None:
        nonlocal peak
        while not is_done.wait(POLL_SECONDS):
            peak = max(peak, used_memory(device))

    (thread := threading.Thread(target=poll, daemon=True)).start()
    try:
        yield found
    finally:
        is_done.set()
        thread.join()
    found.bytes = max(peak, used_memory(device)) - start + resident
