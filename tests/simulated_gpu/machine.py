"""The state of the simulated GPU: its memory, the order of work on its streams, and its counts.

Work runs at once, but each stream has a vector clock that says which work a real GPU would have finished
before it. Two streams that touch one allocation in no such order are a race.
"""

import threading
import time
import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

MULTIPROCESSORS = 132  # an H100's


class Fault(BaseException):
    """What a real GPU would refuse or get wrong. It is no `Exception`, so that no fallback hides it."""


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", GPU.index_of(device))
        self.clock = Counter()  # stream -> how much of its work precedes this stream's next

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with GPU.lock:
            self.clock |= event.clock

    def is_capturing(self):
        return GPU.capture is not None and self is GPU.stream()

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        GPU.wait("synchronize", self.clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock, self.timed, self.time = Counter(), enable_timing, None

    def record(self, stream=None):
        with GPU.lock:
            self.clock, self.time = (stream or GPU.stream()).clock.copy(), time.perf_counter()

    def query(self):
        """As slow as a GPU may be: nothing is done until the host has waited for it."""
        with GPU.lock:
            return self.clock <= GPU.finished

    def synchronize(self):
        GPU.wait("synchronize", self.clock)

    def elapsed_time(self, end):
        if not (self.timed and end.timed and self.query() and end.query()):
            raise Fault("elapsed_time needs two finished events with enable_timing")
        return 1000 * (end.time - self.time)


@dataclass(eq=False)
class Allocation:
    """The tag on a storage that lies on the GPU."""

    index: int  # of the device
    address: int
    size: int
    home: Stream  # the allocator hands freed memory to this stream's next allocation
    written: dict = field(default_factory=dict)  # stream -> its clock at the last write
    used: dict = field(default_factory=dict)  # the same for reads and writes
    recorded: set = field(default_factory=set)  # by `record_stream`


def allocation_of(tensor):
    return getattr(tensor.untyped_storage(), "simulated", None)


class Machine:
    def __init__(self):
        self.lock, self.thread = threading.RLock(), threading.local()
        self.active, self.devices, self.capacity = False, 1, Counter()
        self.allocated, self.peak = Counter(), Counter()
        self.allocations = weakref.WeakValueDictionary()  # by address
        self.finished = Counter()  # the work that the host has waited for
        self.default_streams = {}
        self.cupy_pool = 0  # bytes, on the first device
        self.counts, self.waits = Counter(), Counter()
        self.pinned = set()  # the live pinned blocks since the simulation was switched on
        self.triton_launches = set()  # a `Launch` for each specialisation
        self.late_faults = []  # found where nothing can be raised

    @contextmanager
    def switched_on(self, memory, devices):
        before = self.active, self.devices, self.capacity
        self.active, self.devices, self.cupy_pool = True, devices, 0
        self.capacity = Counter({index: self.allocated[index] + memory for index in range(devices)})
        self.counts, self.waits, self.peak = Counter(), Counter(), self.allocated.copy()
        self.triton_launches, self.late_faults, self.pinned = set(), [], set()
        try:
            yield
        finally:
            self.active, self.devices, self.capacity = before
            faults, self.late_faults = self.late_faults, []
        if faults:
            raise Fault(faults[0])

    def index_of(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        index = getattr(self.thread, "index", 0) if index is None else index
        if index >= self.devices:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index

    def default_stream(self, device=None):
        with self.lock:
            if (index := self.index_of(device)) not in self.default_streams:
                self.default_streams[index] = Stream(index)
            return self.default_streams[index]

    @property
    def own_streams(self):
        """This thread's current stream on each device, where that is not the default one."""
        return vars(self.thread).setdefault("streams", defaultdict(lambda: None))

    def stream(self, device=None):
        return self.own_streams[self.index_of(device)] or self.default_stream(device)

    def free(self, index):
        return self.capacity[index] - self.allocated[index] - self.cupy_pool * (index == 0)

    def require(self, size, index):
        if size > self.free(index):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")

    def adopt(self, tensor, index):
        """Move a tensor that has just been made onto a device."""
        storage = tensor.untyped_storage()
        with self.lock:
            self.require(storage.nbytes(), index)
            tag = Allocation(index, storage.data_ptr(), storage.nbytes(), self.stream(index))
            storage.simulated = self.allocations[tag.address] = tag
            self.allocated[index] += tag.size
            self.peak[index] = max(self.peak[index], self.allocated[index])
        weakref.finalize(storage, self._release, tag).atexit = False
        return tag

    def _release(self, tag):
        with self.lock:
            self.allocated[tag.index] -= tag.size
            if self._unordered(tag.used, tag.home) - tag.recorded:
                self.late_faults.append("memory was freed while another stream may still use it")

    def _unordered(self, accesses, stream):
        return {
            other for other, tick in accesses.items() if tick > max(stream.clock[other], self.finished[other])
        }

    def launch(self, name, reads, writes, stream=None):
        """Queue one piece of work on these allocations."""
        stream = stream or self.stream([*writes, *reads][0].index)
        with self.lock:
            if not self.capture:
                self.count("launches")
            stream.clock[stream] += 1
            for tag in (*reads, *writes):
                if self._unordered(tag.used if tag in writes else tag.written, stream):
                    raise Fault(f"{name} races with another stream: an event is missing")
                tag.used[stream] = stream.clock[stream]
            for tag in writes:
                tag.written = {stream: stream.clock[stream]}
        return stream

    def wait(self, cause, clock):
        """The host stops until that work is done."""
        if self.capture:
            self.capture.failed = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        with self.lock:
            self.counts["host waits"] += 1
            self.waits[cause] += 1
            self.finished |= clock

    def count(self, name, amount=1):
        """Count now or, during a capture, at each replay."""
        if not getattr(self.thread, "uncounted", False):
            with self.lock:
                (self.capture or self).counts[name] += amount

    @contextmanager
    def uncounted(self):
        self.thread.uncounted = True
        try:
            yield
        finally:
            self.thread.uncounted = False

    @property
    def capture(self):
        """The CUDA graph that this thread is capturing, or None."""
        return getattr(self.thread, "capture", None)

    def pin(self, storage):
        """Mark host memory as pinned. torch rounds each block up to a power of two."""
        storage.pinned = True
        block = id(storage), 1 << max(0, storage.nbytes() - 1).bit_length()
        with self.lock:
            self.pinned.add(block)
            total = sum(size for _, size in list(self.pinned))
            self.counts["pinned bytes"] = max(self.counts["pinned bytes"], total)
        weakref.finalize(storage, self.pinned.discard, block).atexit = False


GPU = Machine()
