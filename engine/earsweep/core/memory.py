"""Byte counts as people write them, and how much memory the host has left."""

import ctypes
import platform
import re
import sys
from pathlib import Path

import psutil

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(size: str | int) -> int:
    """Read 400MB, 1.5 GB or 2GiB. An `int` is a number of bytes; text needs a unit."""
    if isinstance(size, int):
        count = size
    elif match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)", str(size).strip().lower()):
        count = int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""])
    else:
        count = 0
    if count <= 0:
        raise ValueError("expected a size such as 400MB or 4GB")
    return count


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def free_host_memory() -> int:
    """What is available, within the limit of a container or a SLURM job (cgroup v2)."""
    free = psutil.virtual_memory().available
    membership = Path("/proc/self/cgroup")
    if membership.exists():
        group = Path(membership.read_text().rpartition("::")[2].strip())
        for level in (group, *group.parents):
            limit = Path(f"/sys/fs/cgroup/{level}/memory.max")
            if limit.exists() and (text := limit.read_text().strip()).isdigit():
                free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free


def keep_freed_memory() -> None:
    """For a process that is earsweep's own: let each batch reuse the pages of the batch before it.

    By default glibc hands them back, and faulting them in again is a sixth of a CPU's forward pass.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def peak_host_memory() -> int:
    """The largest resident size that this process has had."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
