"""Run tasks ahead of their consumer, in threads or in processes. It imports no torch."""

import mmap
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, TypeVar

from earsweep.core.errors import EarsweepError

Task = TypeVar("Task")
Result = TypeVar("Result")

IDLE_SECONDS = 30  # after which a process ends
ALIGNMENT = 64  # bytes, of each array in shared memory


def available_cores() -> int:
    """Return the cores that this process may use, within its affinity and its cgroup's quota."""
    from joblib import cpu_count

    return cpu_count()


def can_start_processes() -> bool:
    """Tell whether results can return through shared memory, as on Linux. Dask's daemons have no children."""
    has_memory_files = hasattr(os, "memfd_create") and Path(f"/proc/{os.getpid()}/fd").is_dir()
    return has_memory_files and not multiprocessing.current_process().daemon


def _set_up_child(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does, even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    with suppress(OSError):  # waking up, it must not take the core of the parent, which then holds its GIL
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.nice(5)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@lru_cache(2)
def _processes(count: int, environment: frozenset[tuple[str, str]]) -> Executor:
    """Return a pool for the jobs that have this environment, which may hold an object store's keys.

    Its processes neither fork nor import the caller's script.
    """
    from joblib.externals.loky import ProcessPoolExecutor

    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
    options = {"initializer": _set_up_child, "initargs": (os.getpid(),), "env": one_thread}
    return ProcessPoolExecutor(count, timeout=IDLE_SECONDS, **options)


def _run_and_share(work: Callable[[Any], Any], task: Any, directory: str, shared: str) -> list[range]:
    """Pickle the task's result into the file `shared`. Return where the pickle and its arrays lie."""
    os.chdir(directory)
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(work(task), 5, buffer_callback=arrays.append))]
    parts += [array.raw() for array in arrays]
    starts = [0, *accumulate(-(-len(part) // ALIGNMENT) * ALIGNMENT for part in parts)]
    with Path(shared).open("r+b") as file:
        file.truncate(starts[-1])
        for start, part in zip(starts, parts, strict=False):
            file.seek(start)
            file.write(part)
    return [range(start, start + len(part)) for start, part in zip(starts, parts, strict=False)]


def _run_in_process(pool: Executor, work: Callable[[Task], Result], task: Task) -> Result:
    """Run one task in the pool. Its arrays are mapped and not copied, since a pipe would be the bottleneck.

    The file has no name, so it needs no room in /dev/shm, and a killed job leaves nothing behind.
    """
    with os.fdopen(os.memfd_create("earsweep"), "r+b", buffering=0) as file:
        shared = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        spans = pool.submit(_run_and_share, work, task, str(Path.cwd()), shared).result()
        # The pages are mapped now, since a later fault may come while the GIL is held.
        memory = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    head, *arrays = (memory[span.start : span.stop] for span in spans)
    return pickle.loads(head, buffers=arrays)


def map_ahead(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int, processes: bool = False
) -> Generator[Result, None, None]:
    """Like `map`, but `workers` threads or processes stay up to two tasks each ahead of the caller.

    Where no process can be started, threads take their place. For processes, `work` must be picklable.
    """
    pool = None
    if processes and can_start_processes():
        pool = _processes(workers, frozenset(os.environ.items()))
    threads = ThreadPoolExecutor(workers * (2 if pool else 1))  # a thread only waits for its process

    def submit(task: Task) -> Future[Result]:
        return threads.submit(_run_in_process, pool, work, task) if pool else threads.submit(work, task)

    try:
        futures = map(submit, tasks)
        running = deque(islice(futures, 2 * workers))
        while running:
            result = running.popleft().result()
            running.extend(islice(futures, 1))
            yield result
    except BrokenExecutor as error:
        _processes.cache_clear()
        raise EarsweepError(
            "A process that reads images died, most likely for lack of memory. "
            "Finished work is kept: free some, and run the same command again."
        ) from error
    finally:
        threads.shutdown(cancel_futures=True)
