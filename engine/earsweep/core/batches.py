"""The one batch loop, with progress and a retry when memory runs out, and prefetching on a GPU."""

import gc
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.cuda_graph import Replayed
from earsweep.core.device import is_out_of_memory, release_cached_memory, to_device
from earsweep.core.progress import Advance, ignore

Task = TypeVar("Task")
Result = TypeVar("Result")
Rows = TypeVar("Rows", range, np.ndarray, Tensor, Sequence[int])

log = logging.getLogger(__name__)


def retry_on_oom(work: Callable[[int], Result], size: int, what: str, min_size: int | None = None) -> Result:
    """Call `work(size)`, and halve the size each time memory runs out: six times, or down to `min_size`."""
    min_size = min_size or max(1, size // 64)
    while True:
        try:
            return work(size)
        except Exception as error:
            if not is_out_of_memory(error) or size // 2 < min_size:
                raise
        size //= 2  # outside the handler, the traceback no longer holds the tensors
        log.warning("Out of memory: going on with half the %s.", what)
        gc.collect()
        release_cached_memory()


def activation_bytes(largest: int) -> int:
    """Estimate the peak bytes per image of a forward pass whose largest tensor has `largest` values."""
    return 6 * 4 * largest  # a block's input, its branches and the pack's temporaries, in fp32


def batch_size(per_image: int, budget: float, device: torch.device) -> int:
    """Return the largest power-of-two batch size that fits into `budget` bytes, but at least 2."""
    return min(tuning.SWEEP_BATCH(device), 1 << max(2, int(budget // per_image)).bit_length() - 1)


def split_rows(rows: Rows, size: int) -> list[Rows]:
    """Cut rows into consecutive parts of `size`, for work that threads or workers share."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def map_batches(
    work: Callable[[Rows], Result], rows: Rows, size: int, advance: Advance = ignore, min_size: int = 1
) -> Iterator[Result]:
    """Yield `work(batch)` for each batch of `rows`, and report the finished rows to `advance`.

    A batch that runs out of memory is tried again at half the size, which later batches keep. So `work`
    must be safe to repeat.
    """
    start = 0

    def attempt(smaller: int) -> Result:
        nonlocal size
        size = smaller
        return work(rows[start : start + size])

    while start < len(rows):
        yield retry_on_oom(attempt, size, "batch", min_size)
        advance(min(size, len(rows) - start))
        start += size


class Batched:
    """Runs a function of image batches on any number of images, without gradients.

    With `replay` it runs as a CUDA graph on a GPU, and batches are padded to powers of two, so that few
    graphs are needed. With `fixed` every batch is padded to the full size, so that no result depends on
    how many images came with it. If memory runs out, the size is halved for good, if it `may_halve`.
    """

    def __init__(
        self,
        work: Callable[..., Tensor],
        size: int,
        device: torch.device,
        replay: bool = False,
        fixed: bool = False,
        may_halve: bool = True,
    ) -> None:
        self._device = device
        self._size = size
        self._fixed = fixed
        self._min_size = 2 if may_halve else size
        self._replays = replay and tuning.CUDA_GRAPHS(device)
        self._work = Replayed(work, device, self._replays)

    def _padded(self, count: int) -> int:
        if self._fixed or self._replays:
            count = self._size if self._fixed else min(self._size, 1 << (count - 1).bit_length())
        return max(2, count)  # a model's `squeeze()` would drop a batch axis of 1

    @torch.no_grad()
    def __call__(self, *pixels: Tensor) -> Tensor:
        results, start = [], 0

        def run(size: int) -> Tensor:
            self._size = size
            parts = [to_device(each[start : start + size], self._device) for each in pixels]
            count = len(parts[0])
            if extra := self._padded(count) - count:
                parts = [torch.cat([part, part[-1:].expand(extra, -1, -1, -1)]) for part in parts]
            return self._work(*parts)[:count]

        while start < len(pixels[0]):
            results.append(retry_on_oom(run, self._size, "batch", self._min_size))
            start += self._size
        return results[0] if len(results) == 1 else torch.cat(results)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one prefetch stream. It is reused because torch and CuPy cache memory by stream.

    Its kernels are short, and have priority so that they do not queue behind the score products.
    """
    return torch.cuda.Stream(device, priority=-1)


def prefetch_map(
    work: Callable[[Task], Result], tasks: Iterable[Task], device: torch.device, enabled: bool = True
) -> Generator[Result, None, None]:
    """Like `map`, but run `work` on a second thread and CUDA stream, one task ahead of the caller.

    The two streams synchronise through events, so the host waits for neither. A result's memory belongs to
    the side stream: keep a reference to a result until your own work on it is done. On a CPU this is plain
    `map`, since every stage can use every core.
    """
    if not (enabled and tuning.OVERLAP(device)):
        yield from map(work, tasks)
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device)

    def run(task: Task, ready: torch.cuda.Event) -> tuple[Result, torch.cuda.Event]:
        torch.cuda.set_device(device)
        with torch.cuda.stream(side):
            side.wait_event(ready)
            return work(task), side.record_event()

    # Keep a reference to the task, or the main stream could reuse its memory while the side stream reads it.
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
