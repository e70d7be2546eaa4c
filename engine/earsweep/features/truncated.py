"""A network cut off after some chosen layers, as a module with no hooks."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from earsweep.core import tuning
from earsweep.core.caller import caller_independent
from earsweep.core.device import is_out_of_memory
from earsweep.core.errors import first_line
from earsweep.core.precision import exclusive_precision
from earsweep.core.size import height_width
from earsweep.features.capture import DTYPES, Capture, TracedNetwork
from earsweep.features.layer import Layer
from earsweep.features.recorded_graph import BATCHES, build_graph, cast_weights
from earsweep.features.recorder import Call, NotRecordable, Recorder

log = logging.getLogger(__name__)

HandOver = Callable[[int, Tensor], None]

MAX_REPLAY_ERROR = 1e-3  # relative to a layer's length; folding a batch norm changes the rounding


class TruncatedModel(nn.Module):
    """Runs a network up to the deepest of the chosen layers, and returns those layers.

    The pass is recorded once and replayed, with its own copy of the weights that it needs. `model` is left as
    it is. A network that cannot be recorded runs with hooks, and `is_recorded` is then False.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, model: TracedNetwork, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.model = model
        self.layers = list(layers)
        self.precision = "fp32"
        with caller_independent(), torch.no_grad(), exclusive_precision("ieee", torch.device("cpu")):
            mean, std = torch.tensor([model.network.mean, model.network.std], dtype=torch.float64)
            width = height_width(model.size)[1]  # a CPU vectorises over a whole row, but not over 3 values
            self.register_buffer("scale", (1 / (255 * std)).float().repeat(width, 1), persistent=False)
            self.register_buffer("shift", (-mean / std).float().repeat(width, 1), persistent=False)
            self.network = self._recorded_or_hooked()

    @property
    def is_recorded(self) -> bool:
        return isinstance(self.network, fx.GraphModule)

    def set_precision(self, name: str) -> None:
        """Run the network in `fp32`, `tf32`, `fp16` or `bf16`. The last two round the weights for good."""
        if DTYPES[self.precision] not in (torch.float32, DTYPES[name]):
            raise ValueError(f"the weights are already rounded to {self.precision}")
        self.precision = name
        if isinstance(self.network, fx.GraphModule):
            cast_weights(self.network, DTYPES[name])
        else:
            for part in self.network.modules():
                if type(part) in (nn.Conv2d, nn.Linear):
                    part.to(DTYPES[name])

    def forward(self, pixels: Tensor, reduce: Callable[[int, Tensor], Tensor]) -> list[Tensor]:
        """Return `reduce(index, activations)` for each layer of [B, H, W, 3] pixels in 0..255.

        `reduce` gets fp32 activations and runs in fp32. It must copy what it keeps.
        """
        found: dict[int, Tensor] = {}

        def hand_over(index: int, activations: Tensor) -> None:
            with _arithmetic("fp32", pixels.device):
                found[index] = reduce(index, activations.float())

        images = self._normalise(pixels)
        with _arithmetic(self.precision, pixels.device):
            self.network.forward(images, hand_over)  # a `GraphModule.__call__` prints the errors that pass it
        return [found[index] for index in range(len(self.layers))]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy what runs, and share the original network."""
        memo.setdefault(id(self.model), self.model)
        clone = memo[id(self)] = type(self).__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def _normalise(self, pixels: Tensor) -> Tensor:
        images = torch.addcmul(self.shift, pixels.float(), self.scale)
        images = images.flip(3) if self.model.network.bgr else images
        return images.permute(0, 3, 1, 2).contiguous(memory_format=self.model.trace.layout)

    def _recorded_or_hooked(self) -> nn.Module:
        module = self.model.network.module
        weight = next(module.parameters(), self.scale)
        if (weight.device, weight.dtype) != (self.scale.device, torch.float32):  # a sweep has moved it
            module = copy.deepcopy(module).to("cpu", torch.float32)
        shape = (sum(BATCHES), *height_width(self.model.size), 3)
        noise = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        try:
            return _record(_Hooked(self.model, self.layers, module), self._normalise(noise))
        except Exception as error:  # a network may do anything
            if is_out_of_memory(error):
                raise
            log.info("%s cannot be recorded (%s), so it runs with hooks.", self.model.name, first_line(error))
            return _Hooked(self.model, self.layers, copy.deepcopy(module))


@contextmanager
def _arithmetic(precision: str, device: torch.device) -> Iterator[None]:
    """Set autocast and the TF32 switch, whatever the caller has set. An ONNX graph has neither."""
    if torch.compiler.is_exporting():
        yield
        return
    half = DTYPES[precision] if DTYPES[precision] != torch.float32 else None
    with (
        exclusive_precision("tf32" if precision == "tf32" and tuning.HAS_TF32(device) else "ieee", device),
        torch.autocast(device.type, half, enabled=half is not None, cache_enabled=False),
    ):
        yield


class _Hooked(nn.Module):
    """The pass with hooks. It takes the same arguments as the recorded graph."""

    def __init__(self, model: TracedNetwork, layers: Sequence[Layer], module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.layers = layers
        self._capture = Capture(replace(model.network, module=module), model.trace.locations)

    def forward(self, images: Tensor, hand_over: HandOver) -> None:
        def keep(layer: Layer, activations: Tensor) -> None:
            for index, each in enumerate(self.layers):
                if each == layer:
                    hand_over(index, activations)

        self._capture.forward(self.layers, images, keep)


def _record(hooked: _Hooked, images: Tensor) -> fx.GraphModule:
    """Record the pass on two batches, and check its replay on a batch of a third size."""
    expected: list[list[Tensor]] = [[] for _ in hooked.layers]

    def calls_of(batch: Tensor) -> list[Call]:
        recorder = Recorder(batch)

        def hand_over(index: int, activations: Tensor) -> None:
            recorder.hand_over(index, activations)
            with torch._C.DisableTorchFunction():
                expected[index].append(activations.clone())

        with recorder:
            hooked(batch, hand_over)
        if recorder.obstacle:
            raise NotRecordable(recorder.obstacle)
        return recorder.calls

    def check(index: int, found: Tensor) -> None:
        wanted = torch.cat(expected[index])[1:]
        if found.shape != wanted.shape or not (found - wanted).norm() <= MAX_REPLAY_ERROR * wanted.norm():
            raise NotRecordable(f"the replay gives other values at `{hooked.layers[index].name}`")

    graph = build_graph(*(calls_of(batch.clone()) for batch in images.split(list(BATCHES))))
    graph.forward(images[1:], check)
    return graph
