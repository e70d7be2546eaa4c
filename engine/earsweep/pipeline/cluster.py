"""Spread a job over a Dask cluster. Activations never cross the network."""

import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from threadpoolctl import threadpool_limits

from earsweep.core.device import count_gpus, release_cached_memory, use_device
from earsweep.core.errors import EarsweepError, explained_os_errors, first_line, missing_extra
from earsweep.core.memory import keep_freed_memory
from earsweep.data.samples import Samples
from earsweep.settings.shared import ClusterSettings

log = logging.getLogger(__name__)

Part = TypeVar("Part")
Result = TypeVar("Result")
Setup = Callable[[Any, torch.device], Any]

LOOPBACK = "127.0.0.1"

_worker_states: dict[str, Any] = {}  # in a worker: the job that it has set up, by the job's name
_part_lock = threading.Lock()  # a worker with several threads still does one part at a time


@dataclass(frozen=True)
class _Job:
    name: str
    settings: Any
    setup: Setup
    directory: Path  # where relative paths start
    threads: int | None  # of a local worker


def _remote_threads() -> int | None:
    """Return this worker's share of its host's cores, if Dask's nanny has left torch one thread."""
    from dask.system import CPU_COUNT  # within the affinity and the cgroup's quota
    from distributed import get_worker
    from distributed.comm import get_address_host
    from distributed.utils import sync

    worker = get_worker()
    if not (worker.nanny and os.environ.get("OMP_NUM_THREADS") == "1" and torch.get_num_threads() == 1):
        return None
    hosts = [get_address_host(address) for address in sync(worker.loop, worker.scheduler.ncores)]
    neighbours = max(1, hosts.count(get_address_host(worker.address)))
    return max(1, min(CPU_COUNT, (os.cpu_count() or 1) // neighbours))


def _run_part(job: _Job, work: Callable[[Any, Any], Any], part: Any) -> Any:
    from distributed import get_worker

    name = job.settings.device
    if job.threads and (gpus := count_gpus(name)):  # local workers take the GPUs in turn
        name = f"cuda:{int(str(get_worker().name)) % gpus}"
    with _part_lock, explained_os_errors(), use_device(name) as device:
        if not job.threads and (threads := _remote_threads()):  # OpenMP keeps a count for each thread
            torch.set_num_threads(threads)
            threadpool_limits(threads)
        if job.name not in _worker_states:
            _worker_states.clear()
            os.chdir(job.directory)
            if job.threads:
                torch.set_num_threads(job.threads)
                threadpool_limits(job.threads)
                keep_freed_memory()
            _worker_states[job.name] = job.setup(job.settings, device)
        return work(_worker_states[job.name], part)


def require_same_samples(samples: Samples, expected: str) -> None:
    """Raise unless a worker's samples have the fingerprint that the client's have."""
    if samples.fingerprint != expected:
        raise EarsweepError(f"{samples.source}: a worker sees other images there. All need the same files.")


def _drop_state(name: str) -> None:
    _worker_states.pop(name, None)


class Workers:
    """The workers of a Dask cluster, which run a job's parts."""

    def __init__(self, client: Any, count: int, local: bool, device: str) -> None:
        self._client = client
        self.count = count
        self._threads = max(1, torch.get_num_threads() // count) if local else None
        self._per_device = -(-count // (count_gpus(device) or 1))
        self._job: _Job | None = None

    def memory_per_worker(self, budget: int, pixels: int) -> int | None:
        """Divide this machine's default budget among local workers. Remote workers get None.

        The budget leaves room for this process's `pixels`, and each worker decodes as many bytes again.
        """
        each = budget // self._per_device
        return max(each - pixels, each // 4) if self._threads else None

    def map(
        self,
        settings: ClusterSettings,
        setup: Setup,
        work: Callable[[Any, Part], Result],
        parts: Sequence[Part],
    ) -> Iterator[tuple[Part, Result]]:
        """Yield each part with its result as it finishes.

        A worker calls `setup(settings, device)` once, for all calls that bring the same `setup`.
        """
        from distributed import KilledWorker, as_completed

        if self._job is None or self._job.setup is not setup:
            alone = replace(settings, workers=None, scheduler=None)
            self._job = _Job(uuid.uuid4().hex, alone, setup, Path.cwd(), self._threads)
        submit = partial(self._client.submit, _run_part, self._job, work)
        call = uuid.uuid4().hex
        futures = {}
        for number, part in enumerate(parts):
            futures[submit(part, key=f"earsweep-{call}-{number}", priority=-number)] = part
        try:
            for future in as_completed(list(futures), loop=self._client.loop):
                yield futures.pop(future), future.result()
                future.release()  # or the scheduler would do it again when its worker dies
        except KilledWorker as error:
            raise EarsweepError(
                "Several workers died on the same part, most likely for lack of memory. "
                "Finished work is kept: run again with a smaller --memory."
            ) from error
        finally:
            self._client.cancel(list(futures))

    def release(self) -> None:
        """Free what the workers have set up."""
        if self._job:
            self._client.run(_drop_state, self._job.name, on_error="ignore")


@contextmanager
def cluster(settings: ClusterSettings, needed: bool = True) -> Iterator[Workers | None]:
    """Start or connect to the cluster that the settings name. Yields None for a job in this process."""
    if not needed or not (settings.scheduler or (settings.workers or 1) > 1):
        yield None
        return
    try:
        from distributed import Client, LocalCluster
    except ModuleNotFoundError as error:
        raise missing_extra("Dask", "dask") from error

    release_cached_memory()  # such as screening's, which a worker on this GPU could not use
    with ExitStack() as stack:
        # Dask sets OMP_NUM_THREADS=1 here for its workers. The caller's later children must not inherit it.
        stack.enter_context(patch.dict(os.environ))
        address = settings.scheduler or stack.enter_context(
            LocalCluster(
                n_workers=settings.workers,
                threads_per_worker=1,
                host=LOOPBACK,
                dashboard_address=None,
                # The scheduler serves HTTP even without a dashboard, and by default on all interfaces.
                scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},
                worker_dashboard_address=f"{LOOPBACK}:0",
                memory_limit=0,  # the plan keeps the budget; Dask's own watch would pause a full worker
                silence_logs=logging.ERROR,
            )
        )
        try:
            client = stack.enter_context(Client(address, timeout=20, set_as_default=False))
        except (OSError, ValueError) as error:
            raise EarsweepError(f"--scheduler {address}: cannot be reached ({first_line(error)}).") from error
        if not (count := settings.workers or len(client.nthreads())):
            log.info("Waiting for the cluster's first worker.")
        yield (workers := Workers(client, count or 1, not settings.scheduler, settings.device))
        workers.release()
