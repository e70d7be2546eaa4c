"""Run a generator in a thread, while its caller does other work."""

import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from queue import SimpleQueue
from typing import TypeVar

import torch

from earsweep.core.device import current_device, is_gpu

T = TypeVar("T")


@contextmanager
def in_background(items: Generator[T, None, None], device: torch.device) -> Iterator[Iterator[T]]:
    """Start the generator now, and yield an iterator over its items, which raises what the generator does.

    Nothing holds the thread back, so the items must be small. It works in the caller's CUDA stream. Leaving
    the block stops it at its next item, and waits for that.
    """
    ready = SimpleQueue[tuple[T, ...]]()  # an item, or nothing at the end
    stop = threading.Event()
    stream = torch.cuda.current_stream(device) if is_gpu(device) else None

    def produce() -> None:
        with current_device(device), torch.cuda.stream(stream) if stream else nullcontext(), closing(items):
            for item in items:
                ready.put((item,))
                if stop.is_set():
                    return

    def consume() -> Iterator[T]:
        while entry := ready.get():
            yield entry[0]
        running.result()

    with ThreadPoolExecutor(1) as thread:
        try:
            running = thread.submit(produce)
            running.add_done_callback(lambda _: ready.put(()))
            yield consume()
        finally:
            stop.set()
