"""Run compiled CPU code on torch's number of threads. Numba's own thread pool would compete with torch's."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Part = TypeVar("Part")
Result = TypeVar("Result")


def in_threads(work: Callable[[Part], Result], parts: Iterable[Part]) -> list[Result]:
    """Return `work(part)` for each part, in order, computed on a thread pool."""
    parts = list(parts)
    if len(parts) == 1:
        return [work(parts[0])]
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return list(pool.map(work, parts))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole queue
