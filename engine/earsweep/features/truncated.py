"""A network cut off after some chosen layers, as a module that can be exported to ONNX."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from earsweep.features.capture import Capture, TracedNetwork
from earsweep.features.layer import Layer
from earsweep.features.trace import arrange_weights


class TruncatedModel(nn.Module):
    """Runs a network up to the deepest of the chosen layers, and returns those layers."""

    def __init__(self, model: TracedNetwork, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.model = model
        self.layers = list(layers)
        self.module = model.network.module
        self.capture = Capture(model.network, model.trace.locations)
        self._layout = torch.channels_last if model.trace.channels_last else torch.contiguous_format
        arrange_weights(self.module, self._layout)

    def forward(self, pixels: Tensor, reduce: Callable[[int, Tensor], Tensor]) -> list[Tensor]:
        """Return `reduce(index, activations)` for each layer. `reduce` must copy what it keeps."""
        found: dict[int, Tensor] = {}

        def keep(layer: Layer, activations: Tensor) -> None:
            found.update({k: reduce(k, activations) for k, each in enumerate(self.layers) if each == layer})

        images = self.model.network.normalise(pixels).contiguous(memory_format=self._layout)
        self.capture.forward(self.layers, images, keep)
        return [found[index] for index in range(len(self.layers))]


@contextmanager
def hooked(root: nn.Module) -> Iterator[None]:
    """Keep the hooks of every `TruncatedModel` in `root` registered, for many batches."""
    with ExitStack() as hooks:
        for module in root.modules():
            if isinstance(module, TruncatedModel):
                hooks.enter_context(module.capture.hooked())
        yield
