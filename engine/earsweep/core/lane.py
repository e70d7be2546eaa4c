"""Work beside the main thread, one task at a time. On a GPU it has its own stream."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from earsweep.core.device import synchronize

Task = TypeVar("Task")
Result = TypeVar("Result")

# On a CPU, every stage can use every core, so running two at once gains nothing.
OVERLAPS = {"cpu": False, "cuda": True}


def beside(
    work: Callable[[Task], Result], tasks: Iterable[Task], device: torch.device
) -> Generator[Result, None, None]:
    """`map`, but a task is worked on while the next is made, and while the caller uses the result before it.

    Each thread waits for its own stream before it hands anything over, so the two streams need no events.
    """
    if not OVERLAPS[device.type]:
        yield from map(work, tasks)
        return
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(task: Task) -> Result:
        if stream:
            torch.cuda.set_device(device)
        with torch.cuda.stream(stream):
            result = work(task)
            synchronize(device)
        return result

    with ThreadPoolExecutor(1) as pool:
        running = None
        for task in tasks:
            synchronize(device)
            done: list[Result] = [running.result()] if running else []
            running = pool.submit(run, task)
            del task  # it may hold much memory, and the next is about to be made
            yield from done
        if running:
            yield running.result()
