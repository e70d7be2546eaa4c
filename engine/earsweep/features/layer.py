"""The description of a layer, sources of activations, and the selection of layers by name or glob."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import isqrt, prod
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError, suggest
from earsweep.core.size import Size

MAX_CLASS_TOKENS = 8  # with distillation and register tokens


@dataclass(frozen=True)
class Layer:
    """A named activation of a model, with its shape, depth and cost."""

    name: str
    kind: str
    shape: tuple[int, ...]  # of one image's activation
    channel_axis: int  # into `shape`
    learnables: int  # parameters used up to this layer
    tensor: int  # an id that only aliases of one activation share; it rises in execution order
    depth: int  # listed layers up to here
    listed: bool  # False for a container, an identity or an inactive dropout that repeats a tensor
    operations: int  # of convolutions and linear maps up to here, per image

    @property
    def values(self) -> int:
        return prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]


# Takes a layer, the index of the batch's first image among those asked for, and [B, *shape].
# The network may overwrite that tensor as soon as the call returns.
Sink = Callable[[Layer, int, Tensor], None]


class LayerSource(Protocol):
    """A source of activations: a model with its pixels, or a feature store."""

    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        """Call `sink` once for each layer of one batch of samples (ascending)."""


def map_shape(layer: Layer, known: Sequence[Layer], size: Size) -> tuple[int, int]:
    """Return the rows and columns that a layer's positions form. Any left over are class tokens.

    Tokens do not say how they were arranged. They get the map of the latest convolution that they can have
    come from, halved as often as patches were merged since, or else a grid of square patches. Positions that
    form no map count as one column.
    """
    positions = layer.values // layer.channels
    if isinstance(size, int):
        return isqrt(positions), isqrt(positions)
    if len(layer.shape) == 3:
        rows, columns = (side for axis, side in enumerate(layer.shape) if axis != layer.channel_axis)
        return rows, columns
    earlier = [each for each in reversed(known) if each.tensor <= layer.tensor and len(each.shape) == 3]
    maps = [each.shape[1:] for each in earlier if "Conv2d" in each.kind]
    patches = [patch for patch in range(1, min(size) + 1) if size[0] % patch == 0 == size[1] % patch]
    for rows, columns in maps or [(size[0] // patch, size[1] // patch) for patch in patches]:
        while maps and rows * columns > positions:
            rows, columns = (rows + 1) // 2, (columns + 1) // 2
        if rows * columns > 1 and 0 <= positions - rows * columns <= MAX_CLASS_TOKENS:
            return rows, columns
    return positions, 1


def select_layers(known: Sequence[Layer], wanted: Sequence[str] | None, owner: str) -> list[Layer]:
    """Return the layers that match the names and globs, in execution order. Globs skip unlisted ones."""
    names = {layer.name for layer in known}
    listed = [layer.name for layer in known if layer.listed]
    chosen: set[str] = set()
    for pattern in wanted or ["*"]:
        matches = [pattern] if pattern in names else [name for name in listed if fnmatchcase(name, pattern)]
        if not matches:
            hint = f"{suggest(pattern, names)} `earsweep layers` lists a model's layers."
            raise EarsweepError(f"{owner} has no layer `{pattern}`.{hint}")
        chosen.update(matches)
    return sorted((layer for layer in known if layer.name in chosen), key=lambda layer: layer.tensor)


class TemplateSource:
    """A layer source whose one layer is an array of templates."""

    def __init__(self, templates: np.ndarray, device: torch.device) -> None:
        self._templates = templates
        self._device = device
        self.layer = Layer("templates", "Template", templates.shape[1:], 0, 0, 0, 1, True, 0)

    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        sink(self.layer, start, to_device(self._templates[samples], self._device))
