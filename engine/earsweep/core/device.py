"""The compute device, chosen once at the top of a job."""

import gc
import logging
import mmap
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from earsweep.core.errors import EarsweepError
from earsweep.core.memory import free_host_memory, peak_host_memory

log = logging.getLogger(__name__)

T = TypeVar("T")


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N."""
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto" and not count:
        log.info("No GPU found: running on the CPU.")
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        raise EarsweepError(
            f"--device {name}: torch sees {count} CUDA device(s). "
            "Use --device cpu, or run `earsweep doctor` to see what is missing."
        )
    return torch.device("cuda", index)


@contextmanager
def using(name: str) -> Iterator[torch.device]:
    """Choose the device and make it current, with fp32 that is really fp32 (cuDNN defaults to TF32)."""
    device = choose_device(name)
    if device.type == "cpu":
        yield device
        return
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with torch.cuda.device(device):
            yield device
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise EarsweepError(
            f"{device} ran out of memory. Finished work is kept: free the GPU, "
            f"or run again with a smaller model, --size or --batch."
        ) from error
    finally:
        torch.backends.cudnn.allow_tf32 = before


def is_out_of_memory(error: BaseException) -> bool:
    """torch's and CuPy's errors have this name. cuBLAS and cuDNN only say so."""
    return type(error).__name__ == "OutOfMemoryError" or "_ALLOC_FAILED" in str(error)


def shrinking(work: Callable[[int], T], size: int, least: int, what: str) -> T:
    """`work(size)`, and again with half the size each time that the GPU runs out of memory."""
    while True:
        try:
            return work(size)
        except Exception as error:
            if not is_out_of_memory(error) or size // 2 < least:
                raise
        size //= 2  # out here, the traceback no longer holds the tensors
        log.warning("The GPU ran out of memory: going on with half the %s.", what)
        gc.collect()
        torch.cuda.empty_cache()


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work before it."""
    if device.type == "cuda" and not values.is_cuda:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def allocate(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A large flat buffer. On a host, fresh pages cost more than filling them does.

    NumPy asks for huge pages, which torch does not, and all threads touch them at once here.
    """
    if device.type != "cpu":
        return torch.empty(size, dtype=dtype, device=device)
    pages = torch.from_numpy(np.empty(-(-size * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE, np.uint8))
    pages[:: mmap.PAGESIZE].fill_(1)
    return pages.view(dtype)[:size]


def synchronize(device: torch.device) -> None:
    """Wait for this thread's stream. Another thread's work goes on."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return free_host_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def default_budget(device: torch.device, reserved: int = 0) -> int:
    """A share of what is free once `reserved` bytes are set aside. Other programs share a host."""
    return max(0, int((free_memory(device) - reserved) * (0.85 if device.type == "cuda" else 0.6)))


def peak_memory(device: torch.device) -> dict[str, int]:
    peaks = {"host": peak_host_memory()}
    if device.type == "cuda":
        peaks["gpu"] = torch.cuda.max_memory_allocated(device)
    return peaks


def hardware(device: torch.device) -> dict[str, str | int]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    found: dict[str, str | int] = {
        "cpu": model[1] if model else platform.machine(),
        "threads": torch.get_num_threads(),
    }
    if device.type == "cuda":
        found["gpu"] = torch.cuda.get_device_name(device)
    return found
