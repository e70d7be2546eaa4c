"""Record the torch calls of one forward pass.

A torch function mode holds for one thread only. `fx.symbolic_trace` and `make_fx` patch globals instead,
which would disturb a server's other threads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from earsweep.features.forward_tracer import tensors_in

# These tell Python about a tensor's form. Any other call that returns no tensor tells it about the values.
_METADATA = frozenset(
    {"__get__", "__len__", "size", "dim", "ndimension", "numel", "stride", "element_size", "get_device"}
    | {"is_contiguous", "is_floating_point", "is_complex", "result_type", "type"}
)
_SHAPED_BY_VALUES = frozenset({"nonzero", "argwhere", "unique", "masked_select"})


class NotRecordable(Exception):
    """The pass cannot be replayed as a fixed list of calls."""


def version_of(tensor: Tensor) -> int:
    """Return torch's count of a tensor's in-place changes."""
    return 0 if tensor.is_inference() else tensor._version


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor argument of a recorded call."""

    call: int | None  # the index of the call that made it; None for the images and the weights
    position: int | None  # in that call's result, if that is a sequence
    value: Tensor | None  # None if it depends on the images
    version: int  # of `value`, when it was read


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any] | None  # None hands a layer over, and the arguments are (index, tensor)
    args: Any
    kwargs: Any


class Recorder(TorchFunctionMode):
    """Lists in `calls` every torch call that makes or changes a tensor while the mode is on."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.obstacle: str | None = None  # not raised at once, since a model may catch exceptions
        self._made: WeakTensorKeyDictionary = WeakTensorKeyDictionary()  # -> (call, position)
        self._varying: WeakTensorKeyDictionary = WeakTensorKeyDictionary({images: True})

    def hand_over(self, index: int, activations: Tensor) -> None:
        """Note that layer number `index` is ready at this point of the pass."""
        self.calls.append(Call(None, (index, self._operand(activations)), {}))

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        call, position = self._made.get(value, (None, None))
        if value in self._varying:
            return Operand(call, position, None, 0)
        return Operand(call, position, value, version_of(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "squeeze" and len(args) == 1 and not kwargs:  # it would also drop a batch axis of 1
            args = (args[0], tuple(axis for axis, size in enumerate(args[0].shape) if size == 1))
        call = Call(func, map_aggregate(args, self._operand), map_aggregate(kwargs, self._operand))
        result = func(*args, **kwargs)
        if "dropout" in name and args and result is args[0]:
            return result

        varies = any(tensor in self._varying for tensor in tensors_in([args, kwargs]))
        outputs = [args[0]] if name == "__setitem__" else list(tensors_in(result))
        if varies and (name in _SHAPED_BY_VALUES or not (outputs or name in _METADATA)):
            self.obstacle = f"`{name}` makes the pass depend on the images' values"
        if outputs:
            self._note_results(result)
            self._varying.update({tensor: True for tensor in outputs if varies})
            self.calls.append(call)
        return result

    def _note_results(self, result: Any) -> None:
        for position, item in enumerate(result) if isinstance(result, list | tuple) else [(None, result)]:
            if isinstance(item, Tensor):
                self._made[item] = len(self.calls), position
