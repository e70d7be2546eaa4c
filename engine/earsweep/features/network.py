"""A network with everything needed to run it, and to rebuild it from data alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from earsweep.core.paths import without_folders
from earsweep.core.size import Size
from earsweep.store.fingerprint import fingerprint

Blueprint = Mapping[str, Any]  # JSON; `blueprints.build` makes the module from it

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DEFAULT_SIZE = 224


@dataclass(frozen=True)
class Preprocessing:
    """How a trained model's images were aligned. It is the default wherever that model is used."""

    align: str = "resize"
    orient: str = "none"
    map: str | None = None
    eye_ratio: float = 0.2
    axis: Tensor | None = None  # the signed direction that `--orient auto` fitted
    margin: float = 0.0  # evidence along `axis` that is too weak to mirror an image

    @property
    def named(self) -> dict[str, Any]:
        """The settings without the fitted `axis` and `margin`."""
        return {name: value for name, value in vars(self).items() if name not in ("axis", "margin")}


@dataclass(frozen=True)
class TrainingFacts:
    """What `train` records in a checkpoint for those who use it."""

    images: frozenset[str] = frozenset()  # the digests of the files that it was trained on
    mirror_sum: bool = False  # whether an image's embedding is to be summed with its mirror image's


@dataclass(frozen=True)
class Network:
    """A module with its input size, its normalisation and the source of its weights."""

    name: str
    module: nn.Module
    size: Size
    mean: tuple[float, ...]  # of red, green and blue in 0..1
    std: tuple[float, ...]
    random_weights: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)  # keywords for `forward`, after the pixels
    blueprint: Blueprint | None = None  # None for a caller's own module
    revision: str | None = None  # of the weights on the Hugging Face hub
    preprocessing: Preprocessing | None = None
    bgr: bool = False  # whether the module takes its channels in reverse order
    # Of a stored transformers model: each tensor's name here -> its name in the file, in the file's order.
    stored_names: Mapping[str, str] = field(default_factory=dict)
    training: TrainingFacts = TrainingFacts()

    def fingerprint(self) -> str:
        """Return a digest of the weights, so that a run never mixes two models of one name."""
        rank = {name: position for position, name in enumerate(self.stored_names)}
        # An upgrade of transformers reorders a module's parameters, but not those in a file.
        named = sorted(self.module.named_parameters(), key=lambda pair: rank.get(pair[0], 0))
        tensors = chain((parameter for _, parameter in named), self.module.buffers())
        return fingerprint(tensor.detach().float().cpu().numpy() for tensor in tensors)

    def normalise(self, pixels: Tensor) -> Tensor:
        """Normalise [B, H, W, 3] pixels in 0..255 to [B, 3, H, W] fp32, channels-last in memory."""
        colours = zip(pixels.float().unbind(3), self.mean, self.std, strict=True)
        channels = [(values / 255 - mean) / std for values, mean, std in colours]
        return torch.stack(channels[::-1] if self.bgr else channels, 3).permute(0, 3, 1, 2)

    @property
    def config(self) -> dict[str, Any]:
        """What a file holds besides the weights and the preprocessing, as JSON values."""
        apart = ("module", "preprocessing", "stored_names", "training", *(() if self.bgr else ("bgr",)))
        config = {name: value for name, value in vars(self).items() if name not in apart}
        return config | {"name": without_folders(self.name)}
