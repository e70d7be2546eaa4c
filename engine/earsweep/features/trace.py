"""Find a network's layers by running it once."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from earsweep.core.errors import EarsweepError, first_line
from earsweep.core.size import height_width
from earsweep.features.dataflow import Dataflow
from earsweep.features.elementwise import Derivation, may_be_elementwise
from earsweep.features.forward_tracer import ForwardTracer, TracePoint, tensors_in
from earsweep.features.layer import Layer
from earsweep.features.network import Network

log = logging.getLogger(__name__)

# The probe is the batch (A, B, A). The axis along which the first and last thirds agree is the batch's.
PROBES = 3


@dataclass(frozen=True)
class LayerLocation:
    """Where in the forward pass a layer is computed, and which axis of its tensor is the batch."""

    point: TracePoint
    batch_axis: int
    windows: int  # entries of the batch axis per image; Swin folds its windows into it

    def per_image(self, tensor: Tensor) -> Tensor:
        """Return a view of the tensor as [B, *shape]."""
        tensor = tensor.movedim(self.batch_axis, 0)
        return tensor.unflatten(0, (-1, self.windows)) if self.windows > 1 or tensor.ndim == 1 else tensor


@dataclass(frozen=True)
class Trace:
    """The layers that one probe pass found, and how to capture or derive each of them."""

    layers: list[Layer]  # in execution order, unlisted names included
    locations: Mapping[str, LayerLocation]
    largest: int  # values per image in the largest tensor of the pass
    layout: torch.memory_format  # the one that the model runs in
    derivations: Mapping[int, Derivation]  # by `Layer.tensor`


def trace(network: Network) -> Trace:
    """Find the network's layers with one probe batch, in channels-last format if the model allows it."""
    height, width = height_width(network.size)
    shape = (2, height, width, 3)
    noise = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pixels = noise[[0, 1, 0]]
    # Tensor cores and a CPU's convolutions both want channels-last.
    with suppress(Exception):  # some models call `view` on a tensor that they assume to be contiguous
        return _trace(network, pixels, torch.channels_last)
    try:
        return _trace(network, pixels, torch.contiguous_format)
    except Exception as error:
        cause = f"does not run on {height} x {width} RGB images ({first_line(error)})"
        raise EarsweepError(f"{network.name} {cause}. Try another --size.") from error


def _trace(network: Network, pixels: Tensor, layout: torch.memory_format) -> Trace:
    arrange_weights(network.module, layout)
    # Inference mode would stop torch counting in-place changes.
    with torch.inference_mode(False), torch.no_grad():
        images = network.normalise(pixels).contiguous(memory_format=layout)
        tracer = _LayerFinder(network.module, images)
        tracer.run(images, network.arguments)
    if names := tracer.nondeterministic:
        message = "%s: %d outputs, from `%s` on, differ between two copies of one image and are not layers."
        log.warning(message, network.name, len(names), names[0])
    return Trace(tracer.layers, tracer.locations, tracer.largest, layout, tracer.derivations)


def arrange_weights(module: nn.Module, layout: torch.memory_format) -> None:
    """Convert the weights of every `Conv2d` to the memory format."""
    for part in module.modules():
        if isinstance(part, nn.Conv2d):
            part.to(memory_format=layout)  # type: ignore[call-overload]


def _batch_axis(tensor: Tensor) -> int | None:
    """Return the axis along which the two copies of the probe image agree, or None."""
    constant = []
    for axis in (axis for axis, size in enumerate(tensor.shape) if size and size % PROBES == 0):
        first, other, again = tensor.chunk(PROBES, axis)
        if not (first - again).abs().max() > 1e-3 * first.abs().max():
            if not torch.equal(first, other):
                return axis
            constant.append(axis)
    return constant[0] if constant else None


class _LayerFinder(ForwardTracer):
    def __init__(self, root: nn.Module, images: Tensor) -> None:
        super().__init__(root)
        self.locations: dict[str, LayerLocation] = {}
        self.nondeterministic: list[str] = []
        self.largest = images[0].numel()
        self.layers: list[Layer] = []
        self.derivations: dict[int, Derivation] = {}
        self._inputs: dict[nn.Module, tuple[int, Tensor]] = {}  # the input of each running elementwise module
        self._dataflow = Dataflow(images)
        self._unused = {id(parameter): parameter.numel() for parameter in root.parameters()}
        self._learnables = self._operations = 0
        self._names: Counter[str] = Counter()
        self._tensors: dict[tuple[int, int], int] = {}  # (`Origin.content`, channels) -> `Layer.tensor`
        self._depths: dict[int, int] = {}  # the depth of each listed tensor

    def before(self, module: nn.Module, inputs: Any) -> None:
        if may_be_elementwise(module) and inputs and (origin := self._dataflow.of(inputs[0])):
            self._inputs[module] = origin.content, inputs[0].clone()  # the module may overwrite it

    def _note_derivation(self, module: nn.Module, layer: Layer, output: Tensor) -> None:
        content, before = self._inputs.pop(module)
        parent = self._tensors.get((content, layer.channels), layer.tensor)
        if parent != layer.tensor and (derivation := Derivation(parent, module)).reproduces(output, before):
            self.derivations[layer.tensor] = derivation

    def observe(self, operation: str, inputs: list[Tensor], result: Any) -> None:
        outputs = inputs[:1] if operation == "__setitem__" else list(tensors_in(result))
        if outputs:  # reading a weight's shape is not running it
            self._learnables += sum(self._unused.pop(id(tensor), 0) for tensor in inputs)
        for output in outputs:
            self._dataflow.follow(operation, inputs, output)
            if self._dataflow.of(output):
                self.largest = max(self.largest, output.numel() // PROBES)
        if operation in ("conv2d", "linear") and len(inputs) > 1:
            self._operations += 2 * result.numel() // PROBES * inputs[1][0].numel()

    def visit(self, point: TracePoint, module: nn.Module, inputs: list[Tensor], output: Tensor) -> None:
        origin = self._dataflow.of(output)
        input_origins = [self._dataflow.of(tensor) for tensor in inputs]
        if origin is None or not output.is_floating_point():
            return
        if point.is_sum and not (all(input_origins) and _may_be_residual(module, point)):
            return
        name = f"{point.path}.add".lstrip(".") if point.is_sum else point.path or "output"
        self._names[name] += 1
        if self._names[name] > 1:
            name += f"#{self._names[name]}"
        if (batch_axis := _batch_axis(output)) is None:
            self.nondeterministic.append(name)
            return

        self.locations[name] = LayerLocation(point, batch_axis, output.shape[batch_axis] // PROBES)
        shape = tuple(self.locations[name].per_image(output).shape[1:])
        # Count from the end, where moving and splitting the batch axis changes least.
        from_end = output.ndim - origin.channel_axis - (origin.channel_axis < batch_axis)
        axis = len(shape) - from_end if origin.channel_axis != batch_axis else len(shape) - 1
        tensor = self._tensors.setdefault((origin.content, shape[axis]), len(self._tensors))
        listed = tensor not in self._depths and (point.is_sum or not _is_identity(module))
        if listed:
            self._depths[tensor] = len(self._depths) + 1
        depth = self._depths.get(tensor, len(self._depths))
        kind = "Add" if point.is_sum else type(module).__name__
        layer = Layer(name, kind, shape, axis, self._learnables, tensor, depth, listed, self._operations)
        self.layers.append(layer)
        if not point.is_sum and module in self._inputs:
            self._note_derivation(module, layer, output)


def _is_identity(module: nn.Module) -> bool:
    return isinstance(module, nn.Identity | nn.modules.dropout._DropoutNd) or "Drop" in type(module).__name__


def _may_be_residual(module: nn.Module, point: TracePoint) -> bool:
    """Return whether a sum may be residual. In a leaf module it is part of a formula, such as a GELU."""
    return not point.path or next(module.children(), None) is not None
