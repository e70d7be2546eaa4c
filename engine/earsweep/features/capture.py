"""The two sources of activations: a network on decoded pixels, and a feature store."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from earsweep.core import tuning
from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError
from earsweep.core.precision import fp32_precision
from earsweep.features.activation_cache import ActivationCache, find_cache_points
from earsweep.features.forward_tracer import ForwardTracer, StopForward, TracePoint
from earsweep.features.layer import Layer, LayerSource, Sink, select_layers
from earsweep.features.network import Network
from earsweep.features.trace import LayerLocation, arrange_weights, trace
from earsweep.store.features import FeatureStore
from earsweep.store.identity import ModelIdentity

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class TracedNetwork:
    """A network with its traced layers."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.trace = trace(network)
        self.name = network.name
        self.size = network.size
        self.layers = self.trace.layers
        self.largest = self.trace.largest

    @property
    def identity(self) -> ModelIdentity:
        """Everything that the activations depend on, apart from the pixels."""
        flipped = {"bgr": True} if self.network.bgr else {}
        return ModelIdentity(
            model=self.name,
            random_weights=self.network.random_weights,
            size=self.size,
            weights_fingerprint=self.network.fingerprint(),
            details={"mean": self.network.mean, "std": self.network.std, **flipped},
        )

    @cached_property
    def cache_points(self) -> dict[Layer, ActivationCache]:
        """The blocks that a pass can start from. They are found lazily, since each costs a trial pass."""
        return {point.layer: point for point in find_cache_points(self.network, self.layers)}

    def block_bytes(self, precision: str) -> dict[Layer, int]:
        """Return the bytes per image of the output at each cache point."""
        return {layer: layer.values * DTYPES[precision].itemsize for layer in self.cache_points}

    @property
    def parents(self) -> dict[int, int]:
        """A map from each tensor that can be derived without a pass to the tensor that it comes from."""
        return {tensor: derivation.parent for tensor, derivation in self.trace.derivations.items()}

    def layer(self, name: str) -> Layer:
        return select_layers(self.layers, [name], self.name)[0]

    def source(self, pixels: Tensor, device: torch.device, precision: str) -> "NetworkSource":
        return NetworkSource(self, pixels, device, precision)


class NetworkSource:
    """Captures any number of layers in one forward pass, which stops at the deepest of them."""

    def __init__(self, model: TracedNetwork, pixels: Tensor, device: torch.device, precision: str) -> None:
        self.capture = Capture(model.network, model.trace.locations)
        self.derivations = model.trace.derivations
        self._model = model
        self._pixels = pixels  # [N, H, W, 3] uint8, on any device
        self._device = device
        self.dtype = DTYPES[precision]
        self._fp32_precision = "tf32" if precision == "tf32" and tuning.HAS_TF32(device) else "ieee"
        self._layout = model.trace.layout
        arrange_weights(model.network.module.to(device, self.dtype), self._layout)

    @torch.no_grad()
    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        """Run one batch of samples, and call `sink` with each layer's activations."""
        pixels = self._pixels[to_device(_at_least_two(samples), self._pixels.device)]
        images = self._model.network.normalise(to_device(pixels, self._device)).to(self.dtype)
        self._forward(images.contiguous(memory_format=self._layout), layers, len(samples), start, sink)

    @torch.no_grad()
    def resume(
        self, block: Layer, cached: Tensor, rows: np.ndarray, layers: Sequence[Layer], start: int, sink: Sink
    ) -> None:
        """Like `feed`, but start from these rows of `cached`, the block's output as [N, *shape]."""
        values = cached[to_device(_at_least_two(rows), cached.device)]  # a copy: `cached` may be overwritten
        is_map = values.ndim == 4 and not block.channel_axis
        values = values.contiguous(memory_format=self._layout if is_map else torch.contiguous_format)
        with self._model.cache_points[block].patched(values, self._model.size) as images:
            self._forward(images, layers, len(rows), start, sink)

    def _forward(self, images: Tensor, layers: Sequence[Layer], count: int, start: int, sink: Sink) -> None:
        def keep(layer: Layer, found: Tensor) -> None:  # NumPy and Numba have no bf16
            sink(layer, start, found[:count].float() if found.dtype == torch.bfloat16 else found[:count])

        with fp32_precision(self._fp32_precision, self._device):
            self.capture.forward(layers, images, keep)


def _at_least_two(rows: np.ndarray) -> np.ndarray:
    """Repeat a single row, because a model's `squeeze()` would drop a batch axis of 1."""
    return np.resize(rows, max(2, len(rows)))


def one_pass(source: LayerSource) -> AbstractContextManager[None]:
    """Return a context for all batches of a pass, in which a network's hooks stay registered."""
    return source.capture.hooked() if isinstance(source, NetworkSource) else nullcontext()


class Capture(ForwardTracer):
    """Hands chosen layers of a network to a callback, as the forward pass reaches them."""

    def __init__(self, network: Network, locations: Mapping[str, LayerLocation]) -> None:
        super().__init__(network.module)
        self._network = network
        self._locations = locations
        self._deliver: Callable[[TracePoint, Tensor], None] | None = None

    def forward(self, layers: Sequence[Layer], images: Tensor, keep: Callable[[Layer, Tensor], None]) -> None:
        """Run one batch, up to the deepest of the layers."""
        pending = {self._locations[layer.name].point: layer for layer in layers}

        def deliver(point: TracePoint, output: Tensor) -> None:
            if (layer := pending.get(point)) is None:
                return
            activations = self._locations[layer.name].per_image(output)
            if activations.shape == (images.shape[0], *layer.shape):
                keep(pending.pop(point), activations)
            # The exporter cannot follow an exception, and drops unused operations anyway.
            if not pending and not torch.compiler.is_exporting():
                raise StopForward

        self._deliver = deliver
        try:
            self.run(images, self._network.arguments)
        finally:
            self._deliver = None  # or the batch would stay in memory
        if pending:
            name = next(iter(pending.values())).name
            cause = f"layer `{name}` changes its shape or does not run, depending on the images"
            raise EarsweepError(f"{self._network.name}: {cause}. Leave it out with --layers.")

    def visit(self, point: TracePoint, module: nn.Module, inputs: list[Tensor], output: Tensor) -> None:
        if self._deliver:
            self._deliver(point, output)


@dataclass(eq=False)
class StoreSource:
    """A `LayerSource` that reads activations from a feature store."""

    store: FeatureStore
    arrays: Mapping[str, Layer]  # any name of a stored layer -> that layer
    rows: np.ndarray  # [N] each sample's row in the store
    device: torch.device

    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        for layer in layers:
            stored = self.arrays[layer.name]
            values = self.store.read(stored.name, self.rows[samples])
            sink(stored, start, to_device(values, self.device))
