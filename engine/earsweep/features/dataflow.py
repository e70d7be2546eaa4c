"""Track, through a forward pass, which tensors depend on the image and where their channels lie."""

from dataclasses import dataclass
from itertools import count

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

# Operations that say where the channels are. All others inherit the channel axis of their input.
_CHANNELS_FIRST = frozenset(
    {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "batch_norm", "group_norm", "instance_norm"}
    | {"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "interpolate", "unfold"}
)
_CHANNELS_LAST = frozenset({"linear"})
_COPIES = frozenset({"contiguous", "clone", "reshape", "flatten", "roll", "to", "float", "type_as"})


@dataclass(frozen=True)
class Origin:
    content: int  # an id shared by tensors that hold the same values, however arranged
    channel_axis: int
    version: int  # torch's count of in-place changes when `content` was assigned


class Dataflow:
    """Records an `Origin` for each live tensor that depends on the image."""

    def __init__(self, images: Tensor) -> None:
        self._origins: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
        self._new_ids = count()
        self._origins[images] = Origin(next(self._new_ids), 1, images._version)

    def of(self, tensor: Tensor) -> Origin | None:
        """Return the tensor's origin, or None if it does not depend on the image."""
        origin = self._origins.get(tensor)
        if origin is not None and origin.version != tensor._version:
            origin = self._origins[tensor] = Origin(next(self._new_ids), origin.channel_axis, tensor._version)
        return origin

    def follow(self, operation: str, inputs: list[Tensor], output: Tensor) -> None:
        """Record that `operation` made `output` from `inputs`."""
        sources = [(tensor, origin) for tensor in inputs if (origin := self.of(tensor))]
        if not sources or output.ndim == 0 or output in self._origins:
            return
        # Of the two terms of a residual sum, the older is the shortcut, which sets the layout.
        alike = [source for source in sources if source[0].shape == output.shape]
        source, origin = min(alike, key=lambda source: source[1].content) if alike else sources[0]

        is_view = output.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
        same = (is_view or operation in _COPIES) and output.numel() == source.numel()
        axis = _channel_axis(operation, source, origin.channel_axis, output, is_view)
        self._origins[output] = Origin(origin.content if same else next(self._new_ids), axis, output._version)


def _channel_axis(operation: str, source: Tensor, axis: int, output: Tensor, is_view: bool) -> int:
    """Return the channel axis of `output`, given that of the `source` that it was computed from."""
    last = output.ndim - 1
    if is_view:  # a permutation moves an axis but keeps its size and stride
        key = (source.shape[axis], source.stride(axis))
        moved = [other for other in range(output.ndim) if (output.shape[other], output.stride(other)) == key]
        if len(moved) == 1:
            return moved[0]
    elif operation in _CHANNELS_FIRST:
        return min(1, last)
    elif operation in _CHANNELS_LAST:
        return last
    return last if axis == source.ndim - 1 else min(axis, last)
