"""The DALI decoder: decode, crop and resize whole batches on the GPU, or on DALI's CPU operators."""

import ctypes
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, backend, fn, tensors, types
from PIL import Image
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import is_gpu, is_out_of_memory, release_cached_memory, to_device
from earsweep.data.files import Content
from earsweep.imaging.decoder import Batch, Prepared
from earsweep.imaging.image import UnusableImage, read_image
from earsweep.imaging.readers import Encoded, Task, View, load, stretched

PROBE_SIZE = 64  # pixels; the hardware decoder takes nothing below 48
_FAILURES = (RuntimeError, ValueError, MemoryError)


class _Request(NamedTuple):
    """One run of the pipeline: a batch in one view."""

    files: list[np.ndarray]
    geometry: np.ndarray  # as in `Encoded`

    @classmethod
    def of(cls, parts: Sequence[Encoded]) -> "_Request":
        files = [part.data[start:end] for part in parts for start, end in pairwise([0, *part.ends])]
        return cls(files, np.concatenate([part.geometry for part in parts]))

    def take(self, rows: slice) -> "_Request":
        return _Request(self.files[rows], self.geometry[rows])


def graph(source: Callable[[], Any], on_gpu: bool) -> Any:
    """Define the pipeline and return its output node. Operators after a `mixed` decoder run on the GPU."""

    def resize(images: Any, **options: Any) -> Any:
        exact: Any = fn.resize(
            images, interp_type=types.INTERP_LINEAR, antialias=True, dtype=types.FLOAT, **options
        )
        return fn.cast(exact + 1e-3, dtype=types.UINT8)  # a half rounds up, as in Pillow

    inputs: Any = fn.external_source(source, 7, dtype=[types.UINT8, *[types.FLOAT] * 6], ndim=1)
    files, start, end, halfway, size, origin, extent = inputs
    images = fn.decoders.image(
        files,
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        jpeg_fancy_upsampling=True,  # as libjpeg does; the GPU's default differs
    )
    # A resize's own region would blend in pixels from outside a sample's box.
    images = fn.slice(images, origin, extent, axes=(0, 1), normalized_anchor=False, normalized_shape=False)
    return resize(resize(images, size=halfway, roi_start=start, roi_end=end, roi_relative=True), size=size)


def free_pool() -> None:
    """Release DALI's unused memory."""
    backend.ReleaseUnusedMemory()  # type: ignore[attr-defined]


class DaliPipeline:
    """A pipeline that works ahead on the requests in its `queue`. After a failure it cannot run again.

    Building it is slow, so the output size is one of its inputs.
    """

    def __init__(self, device: torch.device, batch: int) -> None:
        self._device = device
        self.queue = queue = deque[_Request]()

        def inputs() -> list[Any]:
            if not queue:
                raise StopIteration
            files, geometry = queue.popleft()
            views = [*map(tensors.TensorCPU, files)]  # DALI copies them, so they need no joining
            batch = tensors.TensorListCPU(views, contiguous=False)  # type: ignore[call-overload]
            return [batch, *geometry.swapaxes(0, 1).copy()]

        self._pipeline = Pipeline(
            batch_size=batch,
            num_threads=torch.get_num_threads(),
            device_id=device.index if is_gpu(device) else None,  # with None, DALI needs no driver
            prefetch_queue_depth=tuning.DECODE_PREFETCH(device),
            exec_dynamic=True,  # it hands over its output in stream order
        )
        with self._pipeline:
            self._pipeline.set_outputs(graph(inputs, is_gpu(device)))
        self._pipeline.build()
        # A DALI that decodes nothing must fail here. The probe is a full batch, because nvImageCodec sizes
        # the hardware decoder's share from the first batch that it sees.
        Image.new("RGB", (PROBE_SIZE, PROBE_SIZE)).save(jpeg := io.BytesIO(), "JPEG")
        task = Task([Content("probe.jpg", jpeg.getvalue())], (), [View(16)], bit_depth=None, for_dali=True)
        (probe,) = load(task).images.values()
        assert isinstance(probe, Encoded)
        queue.append(request := _Request.of([probe] * batch))
        self.result(request)

    def result(self, request: _Request) -> Tensor:
        """Return the oldest request's [B, H, W, 3] pixels. The host does not wait for the GPU."""
        stream = torch.cuda.current_stream(self._device) if is_gpu(self._device) else None
        try:
            (images,) = self._pipeline.run(stream)
        except StopIteration:  # the queue ran dry earlier, which for DALI ended an epoch
            self._pipeline.reset()
            (images,) = self._pipeline.run(stream)
        shape = len(request.files), *request.geometry[0, 3].astype(int).tolist(), 3
        assert (len(images), *images[0].shape()) == shape
        pixels = torch.empty(shape, dtype=torch.uint8, device=self._device)
        options = {"cuda_stream": stream, "non_blocking": True} if stream else {}
        images.copy_to_external(ctypes.c_void_p(pixels.data_ptr()), **options)
        return pixels


class DaliDecoder:
    """Decodes with DALI. A file that it cannot read goes to Pillow, so both decoders skip the same files."""

    name = "dali"

    def __init__(self, device: torch.device, batch: int) -> None:
        self.pillow_fallbacks = 0  # files that DALI failed on
        self._device = device
        self._batch = batch
        self._idle = [DaliPipeline(device, batch)]

    def _pipeline(self) -> DaliPipeline:
        """Take a pipeline. Put it back into `_idle` only if it is sound and has nothing queued."""
        return self._idle.pop() if self._idle else DaliPipeline(self._device, self._batch)

    def decode(self, batches: Iterable[Prepared]) -> Iterator[Batch]:
        requested = ((batch, {v: _Request.of(own) for v, own in views.items()}) for batch, views in batches)
        waiting: deque[tuple[Batch, dict[View, _Request]]] = deque()
        pipeline = self._pipeline()
        while True:
            for entry in islice(requested, tuning.DECODE_PREFETCH(self._device) - len(waiting)):
                waiting.append(entry)
                pipeline.queue.extend(entry[1].values())
            if not waiting:
                break
            batch, requests = waiting.popleft()
            failed: dict[int, str] = {}
            try:
                pixels = {view: pipeline.result(request) for view, request in requests.items()}
            except _FAILURES:  # one bad file fails the whole batch, often without being named
                pixels = None
            if pixels is None:
                del pipeline
                pixels = {v: self._bisect(own, batch.usable, v, failed) for v, own in requests.items()}
                pipeline = self._pipeline()
                pipeline.queue.extend(request for _, later in waiting for request in later.values())
            yield replace(batch, pixels=pixels).without(failed)
        self._idle.append(pipeline)

    def _bisect(self, request: _Request, rows: Sequence[int], view: View, failed: dict[int, str]) -> Tensor:
        """Halve a request until it fits into memory, and its bad files stand alone. Fill in `failed`."""
        pipeline = self._pipeline()
        pipeline.queue.append(request)
        try:
            pixels = pipeline.result(request)
            self._idle.append(pipeline)
            return pixels
        except _FAILURES as error:
            if (lacks_memory := is_out_of_memory(error)) and len(rows) == 1:
                raise
        del pipeline
        if lacks_memory:
            release_cached_memory()
        if len(rows) > 1:
            halves = slice(len(rows) // 2), slice(len(rows) // 2, None)
            return torch.cat([self._bisect(request.take(half), rows[half], view, failed) for half in halves])
        self.pillow_fallbacks += 1
        (top, left), (bottom, right), _, _, (y, x), (height, width) = request.geometry[0].tolist()
        try:
            image = read_image(Content("", request.files[0].tobytes())).crop((x, y, x + width, y + height))
        except UnusableImage as error:
            failed[rows[0]] = str(error)
            image = Image.new("RGB", (1, 1))
        resized = stretched(image, (left, top, right, bottom), view.size)
        return to_device(np.array(resized)[None], self._device)
