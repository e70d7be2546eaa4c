"""Which images to mirror, so that all ears face one way."""

import copy
import logging
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh
from torch import Tensor, nn
from torch.nn.functional import interpolate

from earsweep.core import tuning
from earsweep.core.batches import map_batches
from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Advance, Progress
from earsweep.core.size import Size, as_size, height_width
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
MIN_ODDS = 9  # that an image shows the rarer side, for it to be mirrored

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


def _resize_matrix(side: int) -> Tensor:  # [SIZE, side]
    return interpolate(torch.eye(side)[None, None], (SIZE, side), mode="bilinear", antialias=True)[0, 0]


class Shrink(nn.Module):
    """Resizes [B, H, W, 3] to a square of `SIZE` with antialiasing, as products that ONNX reproduces."""

    rows: Tensor
    columns: Tensor

    def __init__(self, size: Size) -> None:
        super().__init__()
        height, width = height_width(size)
        self.register_buffer("rows", _resize_matrix(height), persistent=False)
        self.register_buffer("columns", _resize_matrix(width), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (self.rows @ pixels.float().permute(0, 3, 1, 2) @ self.columns.T).permute(0, 2, 3, 1)


class Sides(NamedTuple):
    """What `--orient auto` decided, as [N] bool each."""

    mirror: np.ndarray
    uncertain: np.ndarray  # the evidence for either side is weak, so the image stays as it is


def weak_margin(evidence: np.ndarray) -> float:
    """Return how far below zero an image's evidence must be for odds of `MIN_ODDS` on the rarer side.

    With each side normal around +-mean, the log odds are -2 * mean * evidence / variance - log(prior), where
    the prior is the ratio of the sides' counts. So the margin is wider in a set that is nearly one-sided.
    """
    strength = np.abs(evidence)
    prior = ((evidence >= 0).sum() + 1) / ((evidence < 0).sum() + 1)
    return float(strength.var() / (2 * strength.mean()) * np.log(MIN_ODDS * prior)) if strength.any() else 0.0


class Orienter(nn.Module):
    """Mirrors an image if its evidence, (its template - its mirror image's) along `axis`, is < -`margin`."""

    axis: Tensor

    def __init__(self, network: Network, axis: Tensor | None = None, margin: float = 0.0) -> None:
        super().__init__()
        model = TracedNetwork(network)
        self._layer = model.layer(LAYER)
        self.truncated = TruncatedModel(model, [self._layer])
        self.register_buffer("axis", torch.zeros(self._layer.values) if axis is None else axis)
        self.has_axis = bool(self.axis.any())
        self.margin = margin

    @classmethod
    def pretrained(cls, may_be_random: bool, axis: Tensor | None = None, margin: float = 0.0) -> "Orienter":
        try:
            return cls(load_network(MODEL, SIZE, random_weights=False), axis, margin)
        except WeightsUnavailable:
            if not may_be_random:
                raise
            log.warning("%s cannot be downloaded, so --orient auto runs on random weights too.", MODEL)
            return cls(load_network(MODEL, SIZE, random_weights=True), axis, margin)

    @cached_property
    def _folded(self) -> TruncatedModel:
        """A faster copy with its batch norms folded. An encoder stores and exports the original."""
        folded = copy.deepcopy(self.truncated)
        _fold_norms(folded.module)
        return folded

    def _differences(self, model: TruncatedModel, pixels: Tensor) -> Tensor:
        """Return each image's template minus that of its mirror image."""
        cosine = Cosine.of(self._layer, "channel")
        both = torch.cat([pixels, pixels.flip(2)])
        (templates,) = model(both, lambda _, found: cosine.templates(found, self._layer.channel_axis))
        own, mirrored = templates.unflatten(0, (2, -1))
        return own - mirrored

    def forward(self, pixels: Tensor) -> Tensor:
        """Tell which of [B, SIZE, SIZE, 3] images to mirror, as [B] bool. The ONNX export traces this."""
        return self._differences(self.truncated, pixels) @ self.axis < -self.margin

    def _measure(self, pixels: Tensor, rows: np.ndarray, axis: Tensor | None, advance: Advance) -> Tensor:
        """Compute `_differences` for these rows in batches, projected on `axis` if one is given."""
        device = self.axis.device
        size = as_size(*pixels.shape[1:3])
        shrink = nn.Identity() if size == SIZE else Shrink(size).to(device)

        def run(batch: Tensor) -> Tensor:
            differences = self._differences(self._folded, shrink(to_device(pixels[batch], device)))
            return differences if axis is None else differences @ axis

        with hooked(self._folded):
            batches = map_batches(run, to_device(rows, pixels.device), tuning.ORIENT_BATCH(device), advance)
            return torch.cat(list(batches))

    @torch.no_grad()
    def sides(self, pixels: Tensor, progress: Progress) -> Sides:
        """Decide on each of [N, H, W, 3] images. The first call learns the axis, if none was given."""
        with progress.task("Orienting", len(pixels)) as advance:
            if self.has_axis:
                evidence = self._measure(pixels, np.arange(len(pixels)), self.axis, advance).cpu().numpy()
            else:
                evidence = self._learn(pixels, advance)
        return Sides(evidence < -self.margin, np.abs(evidence) < self.margin)

    def _learn(self, pixels: Tensor, advance: Advance) -> np.ndarray:
        """Learn the axis and the margin, and return each image's evidence: above zero on the commoner side.

        The axis is the first singular vector of a sample's differences.
        """
        sample = np.array(evenly_spaced(len(pixels), SAMPLE))
        evidence = np.zeros(len(pixels))
        differences = self._measure(pixels, sample, None, advance)
        products = (differences @ differences.T).double().cpu().numpy()
        _, largest = eigh(products, subset_by_index=[len(differences) - 1] * 2)
        axis = nn.functional.normalize(differences.T @ torch.from_numpy(largest[:, 0]).to(differences), dim=0)
        evidence[sample] = (differences @ axis).cpu().numpy()
        if len(rest := np.setdiff1d(np.arange(len(pixels)), sample)):
            evidence[rest] = self._measure(pixels, rest, axis, advance).cpu().numpy()
        # The vector's own sign is arbitrary. In a tie, the first image's side stays.
        majority = float(np.sign(np.sign(evidence).sum()) or np.sign(evidence[0]))
        self.axis = axis * majority
        self.has_axis = majority != 0
        self.margin = weak_margin(evidence * majority)
        return evidence * majority
