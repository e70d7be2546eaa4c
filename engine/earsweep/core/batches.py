"""Work beside the main thread, one task at a time, on a GPU stream of its own."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since torch and CuPy each cache memory by stream.

    Its kernels are short, and have priority so that they do not queue behind the score products.
    """
    return torch.cuda.Stream(device, priority=-1)


def prefetch_map(
    work: Callable[[Task], Result], tasks: Iterable[Task], device: torch.device
) -> Generator[Result, None, None]:
    """`map`, but a task is worked on while the next is made, and while the caller uses the result before it.

    The two streams hand over by events, so the host waits for neither. A result's memory belongs to the
    side stream: keep a result until your own work on it is done. On a CPU this is `map`, since every stage
    can use every core.
    """
    if device.type != "cuda":
        yield from map(work, tasks)
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device)

    def run(task: Task, ready: torch.cuda.Event) -> tuple[Result, torch.cuda.Event]:
        torch.cuda.set_device(device)
        with torch.cuda.stream(side):
            side.wait_event(ready)
            return work(task), side.record_event()

    # The task is kept here, or the main stream could reuse its memory while the side stream reads it.
    running: list[tuple[Task, Future[tuple[Result, torch.cuda.Event]]]] = []

    def finish() -> Result:
        result, done = running[0][1].result()
        main.wait_event(done)
        running.clear()
        return result

    try:
        with ThreadPoolExecutor(1) as pool:
            for task in tasks:
                finished = [finish()] if running else []
                running.append((task, pool.submit(run, task, main.record_event())))
                del task  # it may hold much memory, and the next is about to be made
                yield from finished
                del finished
            if running:
                yield finish()
    finally:
        main.wait_stream(side)
