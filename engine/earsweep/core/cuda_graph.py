"""Replay a function as a CUDA graph, so that a batch costs one launch and almost no Python."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from earsweep.core.device import is_gpu, is_out_of_memory
from earsweep.core.errors import first_line
from earsweep.core.precision import LAUNCH_LOCK

log = logging.getLogger(__name__)

MAX_GRAPHS = 32  # each keeps its inputs and its output on the device; further shapes run eagerly


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    output: Tensor


class Replayed:
    """Calls a function of tensors on the device, through one CUDA graph for each tuple of input shapes.

    The function must launch the same work for the same shapes, and gets no gradients. If it cannot be
    captured, it is called as it is from then on. So it is on a CPU, and if `enabled` is False.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device, enabled: bool = True) -> None:
        self.enabled = enabled and is_gpu(device)
        self._function = function
        self._device = device
        self._graphs: dict[object, _Graph] = {}
        self._side: torch.cuda.Stream | None = None  # the default stream cannot be captured
        self._last: torch.cuda.Stream | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Return the function's result. Only the first call with these shapes makes the host wait."""
        if not self.enabled:
            return self._function(*inputs)
        shapes = tuple((each.shape, each.dtype) for each in inputs)
        # The function may take this lock too, so a lock of our own could deadlock with a caller's.
        with LAUNCH_LOCK, torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            stream = torch.cuda.current_stream()
            if self._last is not None and self._last != stream:  # all graphs work in the same memory
                stream.wait_stream(self._last)
            self._last = stream
            if captured := self._graphs.get(shapes):
                for static, given in zip(captured.inputs, inputs, strict=True):
                    static.copy_(given, non_blocking=True)
                    static.record_stream(stream)
                captured.graph.replay()
                captured.output.record_stream(stream)
                return captured.output.clone()
            if not self.enabled or len(self._graphs) >= MAX_GRAPHS:
                return self._function(*inputs)
            return self._first_call(shapes, [each.clone() for each in inputs], stream)

    def _first_call(self, shapes: object, inputs: Sequence[Tensor], stream: torch.cuda.Stream) -> Tensor:
        side = self._side = self._side or torch.cuda.Stream(self._device)
        side.wait_stream(stream)
        try:
            with torch.cuda.stream(side):
                eager = self._function(*inputs).clone()  # libraries choose kernels and make workspaces here
                eager.record_stream(stream)
                try:
                    self._graphs[shapes] = self._capture(inputs, eager)
                except Exception as error:  # torch, cuDNN and cuBLAS each raise their own kind
                    if is_out_of_memory(error):
                        raise
                    log.info("Running without a CUDA graph (%s).", first_line(error))
                    self.enabled = False
                    self._graphs.clear()
        finally:
            stream.wait_stream(side)
        return eager

    def _capture(self, inputs: Sequence[Tensor], eager: Tensor) -> _Graph:
        """Capture and check a graph. `torch.cuda.graph` would wait for the device and empty torch's pool."""
        graph = torch.cuda.CUDAGraph()
        # Graphs can share a pool, since each output is copied before the next replay.
        pool = next((each.graph.pool() for each in self._graphs.values()), None)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            output = self._function(*inputs)
        except BaseException:
            with suppress(RuntimeError):  # it repeats that the capture has failed
                graph.capture_end()
            raise
        graph.capture_end()
        graph.replay()
        if not torch.allclose(output, eager, rtol=1e-3, atol=1e-4, equal_nan=True):
            raise RuntimeError("its replay gives other values")
        return _Graph(graph, inputs, output)
