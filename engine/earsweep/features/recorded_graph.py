"""Turn two recordings of a pass, at two batch sizes, into a `GraphModule` that takes any batch size."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.functional import batch_norm

from earsweep.core.linear import linear
from earsweep.features.recorder import Call, NotRecordable, Operand, version_of

BATCHES = (2, 3)  # of the two recordings

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


def build_graph(first: Sequence[Call], second: Sequence[Call]) -> fx.GraphModule:
    """Return a module whose `forward(images, hand_over)` calls `hand_over(index, activations)` at each layer.

    What depends on neither the images nor the batch size is computed once, and kept as a buffer.
    """
    if [call.function for call in first] != [call.function for call in second]:
        raise NotRecordable("two batches take different paths through it")
    builder = _Builder()
    for index, pair in enumerate(zip(first, second, strict=True)):
        builder.add(index, *pair)
    return builder.finish()


def cast_weights(module: fx.GraphModule, dtype: torch.dtype) -> None:
    """Cast the buffers that only convolutions and linear layers read. Autocast would do so in every pass."""
    for node in module.graph.find_nodes(op="get_attr"):
        if all(user.target in (*_CONVOLUTIONS, linear) for user in node.users):
            setattr(module, node.target, getattr(module, node.target).to(dtype))


class _Builder:
    def __init__(self) -> None:
        self._graph = fx.Graph()
        self._images = self._graph.placeholder("images")
        self._hand_over = self._graph.placeholder("hand_over")
        self._device = self._graph.call_function(getattr, (self._images, "device"))
        self._multiples = {1: self._graph.call_method("size", (self._images, 0))}  # k -> k * batch size
        self._results: dict[int, fx.Node] = {}  # by the index of the call
        self._values: dict[fx.Node, Tensor] = {}  # of the constants
        self._constants: dict[int, fx.Node] = {}  # by the id of the recorded tensor

    def add(self, index: int, call: Call, other: Call) -> None:
        """Add one call, unless its result is the same in every pass."""
        mine, theirs = (call.args, call.kwargs), (other.args, other.kwargs)
        if call.function is None or self._varies(mine, theirs):
            args, kwargs = self._merged(mine, theirs)
            if kwargs.get("device") is not None:
                kwargs["device"] = self._device
            self._results[index] = self._node(call.function, args, kwargs)

    def _node(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        if function is None:
            return self._graph.call_method("__call__", (self._hand_over, *args))
        if function.__name__ == "__get__":
            return self._graph.call_function(getattr, (*args, function.__self__.__name__))
        if getattr(Tensor, function.__name__, None) == function:
            return self._graph.call_method(function.__name__, args, kwargs)
        return self._graph.call_function(
            linear if function is nn.functional.linear else function, args, kwargs
        )

    def _varies(self, mine: Any, theirs: Any) -> bool:
        if isinstance(mine, Operand):
            return mine.value is None or mine.call in self._results
        if (parts := _parts(mine, theirs)) is not None:
            return any(self._varies(*pair) for pair in parts)
        return not np.array_equal(mine, theirs)

    def _merged(self, mine: Any, theirs: Any) -> Any:
        """Return the graph's form of an argument, given its values in the two recordings."""
        if isinstance(mine, Operand):
            return self._tensor(mine, theirs)
        if isinstance(mine, torch.device):
            return self._device
        if (parts := _parts(mine, theirs)) is not None:
            items = [self._merged(*pair) for pair in parts]
            if isinstance(mine, dict):
                return dict(zip(mine, items, strict=True))
            if isinstance(mine, slice):
                return slice(*items)
            return items if isinstance(mine, list) else tuple(items)
        if isinstance(mine, np.generic):
            mine, theirs = mine.item(), theirs.item()
        if mine == theirs:
            return mine
        if not (isinstance(mine, int) and mine * BATCHES[1] == theirs * BATCHES[0]):
            raise NotRecordable(f"an argument changes from {mine} to {theirs} with the batch")
        if (factor := mine // BATCHES[0]) not in self._multiples:
            self._multiples[factor] = self._graph.call_function(operator.mul, (self._multiples[1], factor))
        return self._multiples[factor]

    def _tensor(self, mine: Operand, theirs: Operand) -> fx.Node:
        if (mine.call, mine.position) != (theirs.call, theirs.position):
            raise NotRecordable("two batches take different paths through it")
        if mine.call is not None and (result := self._results.get(mine.call)):
            if mine.position is None:
                return result
            return self._graph.call_function(operator.getitem, (result, mine.position))
        if mine.value is None or theirs.value is None:
            return self._images
        if version_of(mine.value) != mine.version:
            raise NotRecordable("it overwrites a constant")
        if mine.value is not theirs.value and not torch.equal(mine.value, theirs.value):
            raise NotRecordable("it computes a tensor at random, or outside torch")
        if id(mine.value) not in self._constants:
            self._constants[id(mine.value)] = self._constant(mine.value)
        return self._constants[id(mine.value)]

    def _constant(self, value: Tensor) -> fx.Node:
        node = self._graph.create_node("get_attr", f"constant_{len(self._values)}")
        self._values[node] = value
        return node

    def _fold(self, norm: Any) -> None:
        """Fold a batch norm into the convolution before it, if nothing else reads that one's output."""
        conv, options = norm.args[0], norm.kwargs
        if conv.target not in _CONVOLUTIONS or len(conv.users) > 1 or len(conv.args) < 3:
            return
        nodes = (*conv.args[1:3], *norm.args[1:3], options["weight"], options["bias"])
        if options["training"] or any(node is not None and node not in self._values for node in nodes):
            return
        weight, bias, mean, variance, scale, shift = (self._values.get(node) for node in nodes)
        assert weight is not None and mean is not None and variance is not None
        folded = nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, options["eps"], scale, shift)
        with self._graph.inserting_before(conv):
            conv.update_arg(1, self._constant(torch.empty_like(weight).copy_(folded[0])))  # the same layout
            conv.update_arg(2, self._constant(folded[1]))
        norm.replace_all_uses_with(conv)
        self._graph.erase_node(norm)

    def finish(self) -> fx.GraphModule:
        self._graph.output(None)
        for norm in self._graph.find_nodes(op="call_function", target=batch_norm):
            self._fold(norm)
        root = nn.Module()
        for node, value in self._values.items():
            if node.users:
                root.register_buffer(node.name, value.detach().clone())
            else:
                self._graph.erase_node(node)
        return fx.GraphModule(root, self._graph)


def _parts(mine: Any, theirs: Any) -> list[tuple[Any, Any]] | None:
    """Pair the items of two containers. Return None for anything else."""
    if isinstance(mine, slice):
        return [(mine.start, theirs.start), (mine.stop, theirs.stop), (mine.step, theirs.step)]
    if isinstance(mine, dict):
        return [(value, theirs[key]) for key, value in mine.items()]
    return list(zip(mine, theirs, strict=True)) if isinstance(mine, list | tuple) else None
