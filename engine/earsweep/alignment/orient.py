"""Which images to mirror, so that all ears face one way."""

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh
from torch import Tensor, nn
from torch.nn.functional import interpolate

from earsweep.core import tuning
from earsweep.core.batches import Batched
from earsweep.core.device import move_module
from earsweep.core.errors import EarsweepError, first_line
from earsweep.core.precision import exclusive_precision
from earsweep.core.progress import Advance, Progress
from earsweep.core.size import Size, height_width
from earsweep.data.samples import SIDES, Samples, evenly_spaced
from earsweep.features.capture import TracedNetwork
from earsweep.features.hub import WeightsUnavailable
from earsweep.features.models import load_network
from earsweep.features.network import Network
from earsweep.features.truncated import TruncatedModel
from earsweep.scoring.cosine import Cosine

log = logging.getLogger(__name__)

# Always this layer, whatever is swept, so that all runs on a set agree.
MODEL, LAYER, SIZE = "resnet18.a1_in1k", "layer3.1.act2", 112
SAMPLE = 2048  # images that the axis is found on
MIN_ODDS = 9  # that an image shows the rarer side, for it to be mirrored
MIN_SEPARATION = 1.9  # of the evidence's mean magnitude over its deviation; an even spread around 0 has 1.73
MIN_LIKENESS = 0.35  # the cosine between the rarer side's mirror images and the commoner side

Read = Callable[[np.ndarray], Iterable[Tensor]]  # rows -> their [B, SIZE, SIZE, 3] pixels, in batches


def right_sides(samples: Samples) -> set[str]:
    """Return the paths whose `side` says right. An image with no side stays as it is."""
    sides = dict(zip(samples.paths, (side.lower() for side in samples.column("side")), strict=True))
    for path, side in sides.items():
        if side and side not in SIDES:
            raise EarsweepError(f"{samples.source}: the side of {path} is `{side}`. Write L or R.")
    return {path for path, side in sides.items() if SIDES.get(side) == "R"}


def default_method(samples: Samples) -> str:
    """Choose `--orient`: by the sides if every image has one, which leaves a one-sided set as it is."""
    sides = {SIDES.get(side.lower()) for side in set(samples.columns.get("side", [""]))}
    return "auto" if None in sides else "labels" if len(sides) > 1 else "none"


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


def has_sides(evidence: np.ndarray, products: np.ndarray, margin: float) -> bool:
    """Tell whether a sample's [N] evidence is that of sides. `products` is [N, N], of its differences.

    Pose and lighting also change under mirroring, but by degrees, so their evidence crowds around zero. And
    a few images that merely differ from the rest do not resemble them once they are mirrored.
    """
    strength = np.abs(evidence)
    if strength.mean() <= MIN_SEPARATION * strength.std():
        return False
    groups = np.array([evidence >= 0, evidence < -margin], float)
    (commoner, across), (_, rarer) = groups @ products @ groups.T
    return bool(-across >= MIN_LIKENESS * np.sqrt(commoner * rarer))


class Orienter(nn.Module):
    """Mirrors an image if its evidence, (its template - its mirror image's) along `axis`, is < -`margin`."""

    axis: Tensor

    def __init__(self, network: Network, axis: Tensor | None = None, margin: float = 0.0) -> None:
        super().__init__()
        model = TracedNetwork(network)
        self._layer = model.layer(LAYER)
        self.truncated = TruncatedModel(model, [self._layer])
        self.register_buffer("axis", torch.zeros(self._layer.values) if axis is None else axis)
        self.has_axis = axis is not None
        self.margin = margin

    @classmethod
    def pretrained(cls, may_be_random: bool, axis: Tensor | None = None, margin: float = 0.0) -> "Orienter":
        try:
            return cls(load_network(MODEL, SIZE, random_weights=False), axis, margin)
        except WeightsUnavailable as error:
            cause = f"{MODEL}, which tells left ears from right ones, cannot be downloaded"
            if not may_be_random:
                raise WeightsUnavailable(
                    f"{cause} ({first_line(error.__cause__ or error)}). Check the connection, copy a filled "
                    "Hugging Face cache to HF_HOME, or add --orient none to take the images as they are."
                ) from error
            log.warning("%s, so it runs on random weights too. --orient none does without it.", cause)
            return cls(load_network(MODEL, SIZE, random_weights=True), axis, margin)

    def _differences(self, pixels: Tensor) -> Tensor:
        """Return each image's template minus that of its mirror image."""
        cosine = Cosine.of(self._layer, "channel")
        both = torch.cat([pixels, pixels.flip(2)])
        (templates,) = self.truncated(
            both, lambda _, found: cosine.templates(found, self._layer.channel_axis)
        )
        own, mirrored = templates.unflatten(0, (2, -1))
        return own - mirrored

    def forward(self, pixels: Tensor) -> Tensor:
        """Tell which of [B, SIZE, SIZE, 3] images to mirror, as [B] bool. The ONNX export traces this."""
        return self._differences(pixels) @ self.axis < -self.margin

    def measurer(self, size: Size, axis: Tensor | None) -> Batched:
        """Return a function from images of this size to `_differences`, projected on `axis` if one is given.

        It always runs in fp32, since rounding could turn a borderline image the other way.
        """
        device = self.axis.device
        shrink = nn.Identity() if size == SIZE else move_module(Shrink(size), device)

        def measure(pixels: Tensor) -> Tensor:
            with exclusive_precision("ieee", device):
                differences = self._differences(shrink(pixels))
                return differences if axis is None else differences @ axis

        return Batched(measure, tuning.ORIENT_BATCH(device), device, self.truncated.is_recorded)

    def _measure(self, read: Read, rows: np.ndarray, axis: Tensor | None, advance: Advance) -> Tensor:
        measure, parts = self.measurer(SIZE, axis), []
        for pixels in read(rows):
            parts.append(measure(pixels))
            advance(len(pixels))
        return torch.cat(parts)

    @torch.no_grad()
    def sides(self, count: int, read: Read, progress: Progress) -> Sides:
        """Decide on each of `count` images. The first call learns the axis, if none was given."""
        with progress.task("Orienting", count) as advance:
            if self.has_axis:
                evidence = self._measure(read, np.arange(count), self.axis, advance).cpu().numpy()
            else:
                evidence = self._learn(count, read, advance)
        return Sides(evidence < -self.margin, np.abs(evidence) < self.margin)

    def _learn(self, count: int, read: Read, advance: Advance) -> np.ndarray:
        """Learn the axis and the margin, and return each image's evidence: above zero on the commoner side.

        The axis is the first singular vector of a sample's differences, or zero for a set without sides.
        """
        sample = np.array(evenly_spaced(count, SAMPLE))
        evidence = np.zeros(count)
        differences = self._measure(read, sample, None, advance)
        products = (differences @ differences.T).double().cpu().numpy()
        _, largest = eigh(products, subset_by_index=[len(differences) - 1] * 2)
        axis = nn.functional.normalize(differences.T @ torch.from_numpy(largest[:, 0]).to(differences), dim=0)
        evidence[sample] = (differences @ axis).cpu().numpy()
        if len(rest := np.setdiff1d(np.arange(count), sample)):
            evidence[rest] = self._measure(read, rest, axis, advance).cpu().numpy()
        # The vector's own sign is arbitrary. In a tie, the first image's side stays.
        majority = float(np.sign(np.sign(evidence).sum()) or np.sign(evidence[0]))
        margin = weak_margin(evidence * majority)
        if not has_sides(evidence[sample] * majority, products, margin):
            log.info("These images show no left and right side, so none is mirrored.")
            majority = margin = 0.0
        self.axis, self.margin, self.has_axis = axis * majority, margin, True
        return evidence * majority
