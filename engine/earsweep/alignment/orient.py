"""Which images to mirror, so that all ears face one way."""

import copy
import logging
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from scipy.linalg import eigh
from torch import Tensor, nn

from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Advance, Progress
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.features.capture import TracedNetwork
from earsweep.features.models import WeightsUnavailable, load_network
from earsweep.features.network import Network
from earsweep.features.truncated import TruncatedModel, hooked
from earsweep.scoring.cosine import Cosine

log = logging.getLogger(__name__)

# Always this layer, whatever is swept, so that all runs on a set agree.
MODEL, LAYER, SIZE = "resnet18.a1_in1k", "layer3.1.act2", 112
SAMPLE = 2048  # images that the axis is found on
BATCH = {"cpu": 16, "cuda": 128}  # each image comes with its mirror image

_MIRRORED = {"l": False, "left": False, "r": True, "right": True, "": False}


def right_sides(samples: Samples) -> set[str]:
    """The paths whose `side` says right. An image with no side stays as it is."""
    sides = dict(zip(samples.paths, (side.lower() for side in samples.column("side")), strict=True))
    for path, side in sides.items():
        if side not in _MIRRORED:
            raise EarsweepError(f"{samples.source}: the side of {path} is `{side}`. Write L or R.")
    return {path for path, side in sides.items() if _MIRRORED[side]}


def _fold_norms(resnet: nn.Module) -> None:
    """Let each convolution do the work of the batch norm that follows it."""
    for parent in list(resnet.modules()):
        for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())


class Orienter(nn.Module):
    """Tells an image's side by the sign of (its template - its mirror image's) along `axis`."""

    axis: Tensor

    def __init__(self, network: Network, axis: Tensor | None = None) -> None:
        super().__init__()
        model = TracedNetwork(network)
        self._layer = model.layer(LAYER)
        self.truncated = TruncatedModel(model, [self._layer])
        self.register_buffer("axis", torch.zeros(self._layer.values) if axis is None else axis)

    @classmethod
    def pretrained(cls, may_be_random: bool, axis: Tensor | None = None) -> "Orienter":
        try:
            return cls(load_network(MODEL, SIZE, random_weights=False), axis)
        except WeightsUnavailable:
            if not may_be_random:
                raise
            log.warning("%s cannot be downloaded, so --orient auto runs on random weights too.", MODEL)
            return cls(load_network(MODEL, SIZE, random_weights=True), axis)

    def _differences(self, pixels: Tensor) -> Tensor:
        cosine, axis = Cosine.of(self._layer, "channel"), self._layer.channel_axis
        (templates,) = self.truncated(
            torch.cat([pixels, pixels.flip(2)]), lambda _, found: cosine.templates(found, axis)
        )
        own, mirrored = templates.unflatten(0, (2, -1))
        return own - mirrored

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, SIZE, SIZE, 3] -> [B] bool: whether to mirror."""
        return self._differences(pixels) @ self.axis < 0

    def _each(
        self, work: Callable[[Tensor], Tensor], pixels: Tensor, rows: np.ndarray, advance: Advance
    ) -> Tensor:
        done = []
        with hooked(self):
            for part in to_device(rows, pixels.device).split(BATCH[self.axis.device.type]):
                done.append(work(to_device(pixels[part], self.axis.device)))
                advance(len(part))
        return torch.cat(done)

    @torch.no_grad()
    def sides(self, pixels: Tensor, progress: Progress) -> np.ndarray:
        """[N] bool: which to mirror. With no axis yet, it finds one: see `_learn`."""
        quick = copy.deepcopy(self)  # an encoder stores and exports the network as it was published
        _fold_norms(quick.truncated.module)
        with progress.task("Orienting", len(pixels)) as advance:
            if self.axis.any():
                return quick._each(quick, pixels, np.arange(len(pixels)), advance).cpu().numpy()
            mirrored = quick._learn(pixels, advance)
        self.axis = quick.axis
        return mirrored

    def _learn(self, pixels: Tensor, advance: Advance) -> np.ndarray:
        """The axis is the first singular vector of a sample's differences. The larger side stays."""
        sample, leaning = np.array(evenly_spaced(len(pixels), SAMPLE)), np.zeros(len(pixels))
        held = self._each(self._differences, pixels, sample, advance)
        products = (held @ held.T).double().cpu().numpy()
        _, largest = eigh(products, subset_by_index=[len(held) - 1] * 2)
        axis = held.T @ torch.from_numpy(largest[:, 0]).to(held)
        leaning[sample] = (held @ axis).cpu().numpy()
        if len(rest := np.setdiff1d(np.arange(len(pixels)), sample)):
            leaning[rest] = (
                self._each(lambda part: self._differences(part) @ axis, pixels, rest, advance).cpu().numpy()
            )
        # The vector's own sign is arbitrary. In a tie, the first image's side stays.
        majority = float(np.sign(np.sign(leaning).sum()) or np.sign(leaning[0]))
        self.axis = nn.functional.normalize(axis * majority, dim=0)
        return leaning * majority < 0
