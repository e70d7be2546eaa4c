"""Find a network's layers by running it once."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from earsweep.core.errors import EarsweepError, first_line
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
    """Where a layer appears, and where the images lie in its tensor."""

    site: TracePoint
    batch_axis: int
    windows: int  # entries of the batch axis per image; Swin folds its windows into it

    def per_image(self, tensor: Tensor) -> Tensor:
        """A view of the tensor as [B, *shape]."""
        tensor = tensor.movedim(self.batch_axis, 0)
        return tensor.unflatten(0, (-1, self.windows)) if self.windows > 1 or tensor.ndim == 1 else tensor


@dataclass(frozen=True)
class Trace:
    layers: list[Layer]  # in execution order, unlisted names included
    locations: Mapping[str, LayerLocation]
    largest: int  # values per image in the largest tensor of the pass
    channels_last: bool  # whether the model runs in that memory format
    derivations: Mapping[int, Derivation]  # by `Layer.tensor`


def trace(network: Network) -> Trace:
    pixels = torch.randint(
        256, (2, network.size, network.size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )[[0, 1, 0]]
    try:
        return _trace(network, pixels, torch.channels_last)
    except Exception:  # some models call `view` on what they take to be contiguous
        pass
    try:
        return _trace(network, pixels, torch.contiguous_format)
    except Exception as error:
        raise EarsweepError(
            f"{network.name} does not run on {network.size} x {network.size} RGB images "
            f"({first_line(error)}). Try another --size."
        ) from error


def _trace(network: Network, pixels: Tensor, layout: torch.memory_format) -> Trace:
    arrange_weights(network.module, layout)
    # Inference mode would stop torch counting in-place changes.
    with torch.inference_mode(False), torch.no_grad():
        images = network.normalise(pixels).contiguous(memory_format=layout)
        tracer = _LayerFinder(network.module, images)
        tracer.run(images, network.arguments)
    if tracer.unsteady:
        log.warning(
            "%s: %d outputs, from `%s` on, differ between two copies of one image and are not layers.",
            *(network.name, len(tracer.unsteady), tracer.unsteady[0]),
        )
    return Trace(
        tracer.layers, tracer.locations, tracer.largest, layout == torch.channels_last, tracer.derivations
    )


def arrange_weights(module: nn.Module, layout: torch.memory_format) -> None:
    for part in module.modules():
        if isinstance(part, nn.Conv2d):
            part.to(memory_format=layout)  # type: ignore[call-overload]


def _batch_axis(tensor: Tensor) -> int | None:
    steady = []
    for axis in (axis for axis, size in enumerate(tensor.shape) if size and size % PROBES == 0):
        first, other, again = tensor.chunk(PROBES, axis)
        if not (first - again).abs().max() > 1e-3 * first.abs().max():
            if not torch.equal(first, other):
                return axis
            steady.append(axis)
    return steady[0] if steady else None


class _LayerFinder(ForwardTracer):
    def __init__(self, root: nn.Module, images: Tensor) -> None:
        super().__init__(root)
        self.locations: dict[str, LayerLocation] = {}
        self.unsteady: list[str] = []
        self.largest = images[0].numel()
        self.layers: list[Layer] = []
        self.derivations: dict[int, Derivation] = {}
        self._inputs: dict[nn.Module, tuple[int, Tensor]] = {}  # of a running elementwise module
        self._flows = Dataflow(images)
        self._unused = {id(parameter): parameter.numel() for parameter in root.parameters()}
        self._learnables = self._operations = 0
        self._names: Counter[str] = Counter()
        self._tensors: dict[tuple[int, int], int] = {}  # by numbers and channels
        self._depths: dict[int, int] = {}  # of the listed tensors

    def before(self, module: nn.Module, inputs: Any) -> None:
        if may_be_elementwise(module) and inputs and (flow := self._flows.of(inputs[0])):
            self._inputs[module] = flow.numbers, inputs[0].clone()  # the module may overwrite it

    def _note_derivation(self, module: nn.Module, layer: Layer, output: Tensor) -> None:
        numbers, before = self._inputs.pop(module)
        parent = self._tensors.get((numbers, layer.channels), layer.tensor)
        if parent != layer.tensor and (derivation := Derivation(parent, module)).gives(output, before):
            self.derivations[layer.tensor] = derivation

    def observe(self, operation: str, inputs: list[Tensor], result: Any) -> None:
        outputs = inputs[:1] if operation == "__setitem__" else list(tensors_in(result))
        if outputs:  # reading a weight's shape is not running it
            self._learnables += sum(self._unused.pop(id(tensor), 0) for tensor in inputs)
        for output in outputs:
            self._flows.follow(operation, inputs, output)
            if self._flows.of(output):
                self.largest = max(self.largest, output.numel() // PROBES)
        if operation in ("conv2d", "linear") and len(inputs) > 1:
            self._operations += 2 * result.numel() // PROBES * inputs[1][0].numel()

    def visit(self, site: TracePoint, module: nn.Module, inputs: list[Tensor], output: Tensor) -> None:
        flow, before = self._flows.of(output), [self._flows.of(tensor) for tensor in inputs]
        if flow is None or not output.is_floating_point():
            return
        if site.is_sum and not (all(before) and _may_hold_a_shortcut(module, site)):
            return
        name = f"{site.path}.add".lstrip(".") if site.is_sum else site.path or "output"
        self._names[name] += 1
        if self._names[name] > 1:
            name += f"#{self._names[name]}"
        if (batch_axis := _batch_axis(output)) is None:
            self.unsteady.append(name)
            return

        tap = self.locations[name] = LayerLocation(site, batch_axis, output.shape[batch_axis] // PROBES)
        shape = tuple(tap.per_image(output).shape[1:])
        # Count from the end, where moving and splitting the batch axis changes least.
        from_end = output.ndim - flow.channel_axis - (flow.channel_axis < batch_axis)
        axis = len(shape) - from_end if flow.channel_axis != batch_axis else len(shape) - 1
        tensor = self._tensors.setdefault((flow.numbers, shape[axis]), len(self._tensors))
        listed = tensor not in self._depths and (site.is_sum or not _is_identity(module))
        if listed:
            self._depths[tensor] = len(self._depths) + 1
        depth = self._depths.get(tensor, len(self._depths))
        kind = "Add" if site.is_sum else type(module).__name__
        self.layers.append(
            Layer(name, kind, shape, axis, self._learnables, tensor, depth, listed, self._operations)
        )
        if not site.is_sum and module in self._inputs:
            self._note_derivation(module, self.layers[-1], output)


def _is_identity(module: nn.Module) -> bool:
    return isinstance(module, nn.Identity | nn.modules.dropout._DropoutNd) or "Drop" in type(module).__name__


def _may_hold_a_shortcut(module: nn.Module, site: TracePoint) -> bool:
    """A sum inside a leaf is part of a formula, such as a hand-written GELU."""
    return not site.path or next(module.children(), None) is not None
