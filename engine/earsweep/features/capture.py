"""The two sources of activations: a network on decoded pixels, and a feature store."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError
from earsweep.features.layer import Layer, Sink, select_layers
from earsweep.features.network import Network
from earsweep.features.shortcut import Shortcut, find_shortcuts
from earsweep.features.trace import Tap, Trace, arrange_weights, trace
from earsweep.features.walk import Site, StopWalk, Walk
from earsweep.store.features import FeatureStore

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


class TracedNetwork:
    """A network as a `Model`."""

    def __init__(self, network: Network) -> None:
        self.network, self.trace = network, trace(network)
        self.name, self.size = network.name, network.size
        self.layers, self.largest = self.trace.layers, self.trace.largest

    @property
    def identity(self) -> dict[str, Any]:
        network = self.network
        return {
            "model": network.name,
            "random_weights": network.random_weights,
            "weights_fingerprint": network.fingerprint(),
            "size": network.size,
            "mean": network.mean,
            "std": network.std,
        }

    @cached_property
    def shortcuts(self) -> dict[Layer, Shortcut]:
        """Ask only if they are needed: each is tried on two images."""
        weights = next(self.network.module.parameters(), torch.empty(0))
        images = torch.randn(2, 3, self.size, self.size, generator=torch.Generator().manual_seed(0)).to(
            weights
        )
        found = find_shortcuts(self.network.module, self.layers, images, self.network.arguments)
        return {shortcut.layer: shortcut for shortcut in found}

    def layer(self, name: str) -> Layer:
        return select_layers(self.layers, [name], self.name)[0]

    def source(self, pixels: Tensor, device: torch.device, precision: str) -> "NetworkSource":
        return NetworkSource(self.network, self.trace, pixels, device, precision, lambda: self.shortcuts)


class NetworkSource:
    """Takes any number of layers in one forward pass, which stops at the deepest of them."""

    def __init__(
        self,
        network: Network,
        trace: Trace,
        pixels: Tensor,  # [N, S, S, 3] uint8, on any device
        device: torch.device,
        precision: str,
        shortcuts: Callable[[], Mapping[Layer, Shortcut]] = dict,
    ) -> None:
        self._shortcuts = shortcuts
        self._network, self._taps, self._pixels = network, trace.taps, pixels
        self._device, self._dtype = device, DTYPES[precision]
        # A CPU convolves channels-last faster. On a GPU, contiguous channels let the pack kernel read once.
        channels_last = trace.channels_last and device.type == "cpu"
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        arrange_weights(network.module.to(device, self._dtype), self._layout)

    @torch.no_grad()
    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        # A lone image runs twice, because a model's `squeeze()` would drop a batch axis of 1.
        rows = np.resize(samples, max(2, len(samples)))
        pixels = to_device(self._pixels[to_device(torch.from_numpy(rows), self._pixels.device)], self._device)
        images = self._network.normalise(pixels).to(self._dtype).contiguous(memory_format=self._layout)
        capture(
            self._network,
            self._taps,
            layers,
            images,
            lambda layer, found: sink(layer, start, found[: len(samples)]),
        )

    @torch.no_grad()
    def resume(self, block: Layer, kept: Tensor, layers: Sequence[Layer], start: int, sink: Sink) -> None:
        """As `feed`, but from the block's output for those samples, which is [B, *shape]."""
        values = torch.cat([kept, kept][: 1 + (len(kept) == 1)]).to(
            self._dtype
        )  # a copy, since it may be overwritten
        values = values.contiguous(
            memory_format=self._layout
            if values.ndim == 4 and not block.channel_axis
            else torch.contiguous_format
        )
        with self._shortcuts()[block].taken(values, self._network.size) as images:
            capture(
                self._network,
                self._taps,
                layers,
                images,
                lambda layer, found: sink(layer, start, found[: len(kept)]),
            )


def capture(
    network: Network,
    taps: Mapping[str, Tap],
    layers: Sequence[Layer],
    images: Tensor,
    keep: Callable[[Layer, Tensor], None],
) -> None:
    """One forward pass, up to the deepest of the layers."""
    pending = {taps[layer.name].site: layer for layer in layers}

    def deliver(site: Site, output: Tensor) -> None:
        layer = pending[site]
        activations = taps[layer.name].per_image(output)
        if activations.shape == (images.shape[0], *layer.shape):
            keep(pending.pop(site), activations)

    _Capture(network.module, pending, deliver).run(images, network.arguments)
    if pending:
        raise EarsweepError(
            f"{network.name}: layer `{next(iter(pending.values())).name}` changes its shape or "
            "does not run, depending on the images. Leave it out with --layers."
        )


class _Capture(Walk):
    def __init__(
        self, root: nn.Module, pending: Mapping[Site, Layer], deliver: Callable[[Site, Tensor], None]
    ) -> None:
        super().__init__(root)
        self._pending, self._deliver = pending, deliver

    def visit(self, site: Site, module: nn.Module, inputs: list[Tensor], output: Tensor) -> None:
        if site in self._pending:
            self._deliver(site, output)
            # The exporter cannot follow an exception, and drops what is not used by itself.
            if not self._pending and not torch.compiler.is_exporting():
                raise StopWalk


class StoreSource:
    def __init__(
        self,
        store: FeatureStore,
        arrays: Mapping[str, Layer],  # any name of a stored layer -> that layer
        rows: np.ndarray,  # [N] each sample's row in the store
        device: torch.device,
    ) -> None:
        self._store, self._arrays, self._rows, self._device = store, arrays, rows, device

    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        for layer in layers:
            stored = self._arrays[layer.name]
            values = self._store.read(stored.name, self._rows[samples])
            sink(stored, start, torch.from_numpy(values).to(self._device))
