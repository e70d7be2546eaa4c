"""Parse and format byte counts, and measure host memory."""

import ctypes
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(size: str | int) -> int:
    """Read 400MB, 1.5 GB or 2GiB. An `int` is a number of bytes; text needs a unit."""
    count = size if isinstance(size, int) else 0
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)", str(size).strip().lower()):
        count = int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""])
    if count <= 0:
        raise ValueError("expected a size such as 400MB or 4GB")
    return count


def format_bytes(count: float) -> str:
    """Format a byte count in decimal units, such as `1.5 GB`."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def free_host_memory() -> int:
    """Return the available bytes of RAM, within the limit of a container or SLURM job."""
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _cgroup_limits())])


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of those above it, in version 2 or 1."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            limit = CGROUPS / controllers / level / ("memory.limit_in_bytes" if controllers else "memory.max")
            if limit.exists() and (text := limit.read_text().strip()).isdigit():
                yield int(text)


def keep_freed_memory() -> None:
    """Make glibc keep freed pages, so that each batch reuses those of the previous batch.

    Faulting them in again takes a sixth of a CPU forward pass. The setting affects the whole process, so
    call this only in a process that earsweep owns.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def peak_host_memory() -> int:
    """Return this process's peak resident size in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
