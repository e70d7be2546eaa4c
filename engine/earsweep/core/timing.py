"""Measure the time that each stage of a job takes."""

import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import psutil
import torch

from earsweep.core.device import is_gpu, synchronize

T = TypeVar("T")


class Stopwatch:
    """Adds up the seconds of each named stage. On a GPU, events time the stream, so nothing has to wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._start = time.perf_counter()
        self._stages: dict[str, float] = defaultdict(float)
        self._queued: deque[tuple[str, torch.cuda.Event, torch.cuda.Event]] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Add the time of the enclosed block to the named stage."""
        if not is_gpu(self.device):
            start = time.perf_counter()
            yield
            self._stages[name] += time.perf_counter() - start
            return
        stream = torch.cuda.current_stream(self.device)
        first = stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        self._queued.append((name, first, stream.record_event(torch.cuda.Event(enable_timing=True))))
        self._add_finished()

    def _add_finished(self) -> None:
        with self._lock:
            while self._queued and self._queued[0][2].query():
                name, first, last = self._queued.popleft()
                self._stages[name] += first.elapsed_time(last) / 1000

    def seconds(self) -> dict[str, float]:
        """Return the seconds of each stage and the `total`, after waiting for queued GPU work."""
        if self._queued:
            torch.cuda.synchronize(self.device)
            self._add_finished()
        return {**self._stages, "total": time.perf_counter() - self._start}


def timed(items: Iterable[T]) -> Iterator[tuple[T, float]]:
    """Yield each item with the seconds that the host took to get it."""
    start = time.perf_counter()
    for item in items:
        yield item, time.perf_counter() - start
        start = time.perf_counter()


def best_seconds(work: Callable[[], object], device: torch.device, repeats: int = 2) -> float:
    """Return the shortest time of a few calls, which usually leaves out the first call's warm-up."""
    times = []
    synchronize(device)
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def seconds_to_start(watch: Stopwatch) -> float:
    """Measure the job's start-up time. Imports count for a command, but not for a Python program."""
    if "earsweep.cli.app" in sys.modules:
        return time.time() - psutil.Process().create_time()
    return watch.seconds()["total"]
