"""What is known about a layer, and how names and globs choose layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from earsweep.core.errors import EarsweepError, suggest
from earsweep.store.identity import ModelIdentity


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    shape: tuple[int, ...]  # of one image's activation
    channel_axis: int  # into `shape`
    learnables: int  # parameters that have run by then
    tensor: int  # names for the same numbers share it, and no others do; rises in execution order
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
    """Gives activations: a network on pixels, or a feature store."""

    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        """Call `sink` once for each layer of one batch of samples (ascending)."""


class Model(Protocol):
    """A network or a handcrafted descriptor, with its layers known."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def layers(self) -> list[Layer]:
        """In execution order, unlisted names included."""

    @property
    def largest(self) -> int:
        """Values per image in the largest tensor of a pass."""

    @property
    def identity(self) -> ModelIdentity:
        """All that its layers depend on, beside the pixels."""

    def source(self, pixels: Tensor, device: torch.device, precision: str) -> LayerSource: ...


def select_layers(known: Sequence[Layer], wanted: Sequence[str] | None, owner: str) -> list[Layer]:
    """The layers that the names and globs choose, in execution order. A glob sees listed layers only."""
    names = {layer.name for layer in known}
    listed = [layer.name for layer in known if layer.listed]
    chosen: set[str] = set()
    for pattern in wanted or ["*"]:
        matches = [pattern] if pattern in names else [name for name in listed if fnmatchcase(name, pattern)]
        if not matches:
            raise EarsweepError(
                f"{owner} has no layer `{pattern}`.{suggest(pattern, names)} "
                "`earsweep layers` lists a model's."
            )
        chosen.update(matches)
    return sorted((layer for layer in known if layer.name in chosen), key=lambda layer: layer.tensor)
