"""CUDA graphs. A capture lists the torch calls on the GPU, and a replay repeats them without their Python.

Triton, CuPy and DALI are not captured, so a graph that relies on them replays NaN.
"""

import weakref
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils.weak import WeakTensorKeyDictionary

from earsweep.core.precision import fp32_precision
from earsweep.features.forward_tracer import tensors_in
from tests.simulated_gpu.machine import GPU, allocation_of


class Slot:
    """A tensor that was made during the capture. The graph does not keep it alive."""

    def __init__(self, call, storage):
        self.last_use = call
        self.storage = storage  # a weak reference, if the call allocated it


class Arithmetic(NamedTuple):
    """What chose the kernels at the capture. A replay runs the same ones."""

    autocast: bool
    dtype: torch.dtype
    fp32: str

    @classmethod
    def current(cls):
        fp32 = torch.backends.cuda.matmul.fp32_precision.replace("none", "ieee")
        return cls(torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"), fp32)

    @contextmanager
    def restored(self):
        with (
            torch.autocast("cuda", self.dtype, self.autocast),
            fp32_precision(self.fp32, torch.device("cuda")),
        ):
            yield


class CUDAGraph:
    def __init__(self):
        self.calls, self.counts = [], Counter()
        self.failed = self.ready = False
        self._slots = WeakTensorKeyDictionary()
        self._made = weakref.WeakSet()  # allocations
        self._overwritten = {}  # allocation -> its storage, and the bytes that it held before the capture

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if GPU.stream() is GPU.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or object()
        GPU.thread.capture = self

    def pool(self):
        return self._pool

    def will_write(self, tensors):
        """A capture runs no kernel, so what it writes here is undone at its end."""
        for tensor in tensors:
            if (tag := allocation_of(tensor)) and tag not in self._made and tag not in self._overwritten:
                self._overwritten[tag] = tensor.untyped_storage(), tensor.untyped_storage().clone()

    def record(self, func, args, kwargs, result):
        known = {allocation_of(tensor) for tensor in tensors_in([args, kwargs])} - {None}
        if not (known or any(map(allocation_of, tensors_in(result)))):
            return  # the host's work is not repeated

        def read(value):
            if not (isinstance(value, Tensor) and (slot := self._slots.get(value))):
                return value
            slot.last_use = len(self.calls)
            return slot

        operands, outputs = map_aggregate((args, kwargs), read), []
        for tensor in tensors_in(result):
            is_new = (tag := allocation_of(tensor)) is not None and tag not in known
            self._made.update([tag] if is_new else [])
            outputs.append(Slot(len(self.calls), weakref.ref(tensor.untyped_storage()) if is_new else None))
            self._slots[tensor] = outputs[-1]
        self.calls.append((func, operands, outputs, Arithmetic.current()))

    def _survivors(self):
        slots = (slot for _, _, outputs, _ in self.calls for slot in outputs if slot.storage)
        return {slot: storage for slot in slots if (storage := slot.storage()) is not None}

    def capture_end(self):
        GPU.thread.capture = None
        with torch._C.DisableTorchFunction():
            for storage, before in self._overwritten.values():
                storage.copy_(before)
            for storage in self._survivors().values():
                storage.fill_(255)  # NaN, in every floating-point type
        self._overwritten.clear()
        if self.failed:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.ready = True
        GPU.count("graph captures")

    def replay(self):
        if not self.ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        survivors, values = self._survivors(), {}
        with GPU.uncounted():
            for number, (func, operands, outputs, arithmetic) in enumerate(self.calls):
                args, kwargs = map_aggregate(operands, lambda v: values[v] if isinstance(v, Slot) else v)
                with arithmetic.restored():
                    values.update(zip(outputs, tensors_in(func(*args, **kwargs)), strict=True))
                for slot in [slot for slot in values if slot.last_use <= number and slot not in survivors]:
                    del values[slot]
            for slot, storage in survivors.items():
                GPU.launch("a graph", [], [storage.simulated])
                with torch._C.DisableTorchFunction():
                    storage.copy_(values[slot].untyped_storage())
        for name, amount in (self.counts | Counter({"launches": 1, "graph replays": 1})).items():
            GPU.count(name, amount)
