"""Stand-ins for what Triton, CuPy and DALI do on a GPU. earsweep's own calls into them run unchanged."""

from importlib.util import find_spec
from math import prod
from unittest.mock import patch

from tests.simulated_gpu import cupy_api, triton_api
from tests.simulated_gpu.cupy_api import allocation_at
from tests.simulated_gpu.machine import GPU, Fault


def _dali():
    from earsweep.imaging import dali

    decode = dali.fn.decoders.image

    class OnGpu:
        """A batch of DALI's on the GPU, which is handed over in the order of one stream."""

        def __init__(self, images, stream):
            self.images, self.stream = images, stream

        def __len__(self):
            return len(self.images)

        def __getitem__(self, row):
            return self.images[row]

        def copy_to_external(self, pointer, cuda_stream=None, non_blocking=False):
            size = len(self.images) * prod(self.images[0].shape())
            target = allocation_at(range(pointer.value, pointer.value + size))
            if cuda_stream is not self.stream:
                raise Fault("DALI's output is used on another stream than it was handed to")
            self.images.copy_to_external(pointer)
            stream = GPU.launch("DALI's copy", [], [target], cuda_stream)
            if not non_blocking:
                GPU.wait("DALI", stream.clock)

    class Pipeline(dali.Pipeline):
        """Runs on DALI's CPU operators, and puts its output on the device that it was made for."""

        def __init__(self, *, device_id, **options):
            super().__init__(device_id=None, **options)
            self.index = device_id
            GPU.count("DALI pipelines")

        def run(self, stream=None):
            (images,) = super().run()
            if self.index is None:
                return (images,)
            GPU.count("DALI batches")
            if stream is None:
                GPU.wait("DALI", GPU.stream(self.index).clock)
            return (OnGpu(images, stream),)

    def on_cpu(*inputs, device, **options):
        if (device == "mixed") != (dali.Pipeline.current().index is not None):
            raise Fault("DALI's mixed decoder needs a device, and its CPU decoder leaves the GPU idle")
        return decode(*inputs, device="cpu", **options)

    yield patch.object(dali, "Pipeline", Pipeline)
    yield patch.object(dali.fn.decoders, "image", on_cpu)


def _image_runs():
    from earsweep.features.forward_tracer import ForwardTracer
    from earsweep.features.truncated import TruncatedModel

    run, forward = ForwardTracer.run, TruncatedModel.forward

    def counted(tracer, images, arguments):
        if images.is_cuda:
            GPU.count("image runs", len(images))
        return run(tracer, images, arguments)

    def recorded(model, pixels, reduce):
        if model.is_recorded and pixels.is_cuda:
            GPU.count("image runs", len(pixels))
        return forward(model, pixels, reduce)

    yield patch.object(ForwardTracer, "run", counted)
    yield patch.object(TruncatedModel, "forward", recorded)


def stand_ins():
    """For the libraries that are installed. Without one, earsweep falls back as it would on a GPU."""
    yield from _image_runs()
    if find_spec("triton"):
        yield from triton_api.stand_ins()
    if find_spec("cupy"):
        yield from cupy_api.stand_ins()
    if find_spec("nvidia") and find_spec("nvidia.dali"):
        yield from _dali()
