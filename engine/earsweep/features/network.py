"""A network with everything needed to run it, and to rebuild it from data alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from earsweep.core.size import Size
from earsweep.store.fingerprint import fingerprint

Blueprint = Mapping[str, Any]  # JSON; `blueprints.build` makes the module from it


@dataclass(frozen=True)
class Preprocessing:
    """How a trained model's images were aligned. It is the default wherever that model is used."""

    align: str = "resize"
    orient: str = "none"
    map: str | None = None
    eye_ratio: float = 0.2
    axis: Tensor | None = None  # the signed direction that `--orient auto` fitted

    @property
    def named(self) -> dict[str, Any]:
        """The settings without the fitted `axis`."""
        return {name: value for name, value in vars(self).items() if name != "axis"}


@dataclass(frozen=True)
class Network:
    """A module with its input size, its normalisation and the source of its weights."""

    name: str
    module: nn.Module
    size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    random_weights: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)  # keywords for `forward`, after the pixels
    blueprint: Blueprint | None = None  # None for a caller's own module
    revision: str | None = None  # of the weights on the Hugging Face hub
    preprocessing: Preprocessing | None = None

    def fingerprint(self) -> str:
        """Return a digest of the weights, so that a run never mixes two models of one name."""
        tensors = chain(self.module.parameters(), self.module.buffers())
        return fingerprint(tensor.detach().float().cpu().numpy() for tensor in tensors)

    def normalise(self, pixels: Tensor) -> Tensor:
        """Normalise [B, H, W, 3] pixels in 0..255 to [B, 3, H, W] fp32, channels-last in memory."""
        colours = zip(pixels.float().unbind(3), self.mean, self.std, strict=True)
        channels = [(values / 255 - mean) / std for values, mean, std in colours]
        return torch.stack(channels, 3).permute(0, 3, 1, 2)

    @property
    def config(self) -> dict[str, Any]:
        """Every field but the module and the preprocessing, as JSON values."""
        return {name: value for name, value in vars(self).items() if name not in ("module", "preprocessing")}
