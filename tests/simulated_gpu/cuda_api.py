"""Stand-ins for `torch.cuda`: devices, streams, events, graphs and memory queries."""

from collections import Counter
from contextlib import contextmanager
from functools import reduce
from operator import or_
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.simulated_gpu.graphs import CUDAGraph
from tests.simulated_gpu.machine import GPU, MULTIPROCESSORS, Event, Stream, allocation_of

NAME = "Simulated GPU"


def _set_device(device):
    GPU.thread.index = GPU.index_of(device)


@contextmanager
def _device(device):
    before = GPU.index_of(None)
    _set_device(device)
    try:
        yield
    finally:
        GPU.thread.index = before


@contextmanager
def _stream(stream):
    if stream is None:
        yield
        return
    with _device(stream.device), patch.dict(GPU.own_streams, {stream.device.index: stream}):
        yield


def _record_stream(tensor, stream):
    """torch refuses a stand-in stream before a function mode sees the call."""
    allocation_of(tensor).recorded.add(stream)


def _synchronize(device=None):
    streams = {stream for tag in list(GPU.allocations.values()) for stream in tag.used} | {GPU.stream(device)}
    GPU.wait("synchronize", reduce(or_, (stream.clock for stream in streams), Counter()))


def _properties(device=None):
    memory = GPU.capacity[GPU.index_of(device)]
    return SimpleNamespace(
        name=NAME, major=9, minor=0, multi_processor_count=MULTIPROCESSORS, total_memory=memory
    )


def _load_script(load):
    """TorchScript runs out of a function mode's sight, so a loaded module gets a wrapper."""

    class OnGpu(torch.nn.Module):
        def __init__(self, module, device):
            super().__init__()
            self.script, self.anchor = [module.eval()], torch.empty(1, device=device)

        def forward(self, images):
            self.anchor.add(images.flatten()[:1])  # refuses images on another device
            with torch._C.DisableTorchFunction():
                result = self.script[0](images)
                if not allocation_of(result):
                    GPU.adopt(result, allocation_of(images).index)
            return result

    def loaded(file, map_location=None):
        on_gpu = torch.device(map_location or "cpu").type == "cuda"
        return OnGpu(load(file), map_location) if on_gpu else load(file, map_location)

    return loaded


def stand_ins():
    yield patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: GPU.devices,
        current_device=lambda: GPU.index_of(None),
        set_device=_set_device,
        device=_device,
        Stream=Stream,
        Event=Event,
        stream=_stream,
        current_stream=GPU.stream,
        default_stream=GPU.default_stream,
        is_current_stream_capturing=lambda: GPU.capture is not None,
        CUDAGraph=CUDAGraph,
        synchronize=_synchronize,
        empty_cache=lambda: GPU.count("pools emptied"),
        mem_get_info=lambda device=None: (GPU.free(GPU.index_of(device)), _properties(device).total_memory),
        memory_allocated=lambda device=None: GPU.allocated[GPU.index_of(device)],
        max_memory_allocated=lambda device=None: GPU.peak[GPU.index_of(device)],
        get_device_name=lambda device=None: NAME,
        get_device_capability=lambda device=None: (9, 0),
        get_arch_list=lambda: ["sm_90"],
        is_bf16_supported=lambda including_emulation=True: True,
        get_device_properties=_properties,
    )
    yield patch.object(torch.Tensor, "record_stream", _record_stream)
    yield patch.object(torch.accelerator, "current_stream", GPU.stream)
    yield patch.object(torch.jit, "load", _load_script(torch.jit.load))
