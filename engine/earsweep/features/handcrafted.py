"""LBP, HOG and SIFT as models of one layer each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError
from earsweep.core.ops import choose_op
from earsweep.core.size import Size, height_width
from earsweep.features.layer import Layer, Sink
from earsweep.store.identity import ModelIdentity
from earsweep_kernels.cells import HOG_BINS, LBP_BINS
from earsweep_kernels.threads import in_threads

CELLS = 8  # along each side
HOG_CLIP = 0.2
KEYPOINT = 131  # values per keypoint: a presence flag, x and y as shares of the long side, the descriptor


def cell_axis(size: int) -> Tensor:
    """Return [CELLS, size] weights that share each pixel linearly between the two nearest cell centres."""
    position = (torch.arange(size, dtype=torch.float64) + 0.5) * CELLS / size
    return (1 - (position - (torch.arange(CELLS)[:, None] + 0.5)).abs()).clamp(min=0).float()


def block_axis(size: int, block: int, overlap: int) -> Tensor:
    """Return [blocks * block, size] weights: `cell_axis` per block, times a Gaussian of half its side."""
    position = (torch.arange(size) + 0.5) * CELLS / size
    parts = []
    for first in range(0, CELLS - block + 1, block - overlap):
        inside = (position >= first) & (position < first + block)
        bell = torch.exp(-0.5 * ((position - first - block / 2) / (block / 2)) ** 2)
        parts.append(cell_axis(size)[first : first + block] * bell * inside)
    return torch.cat(parts)


def _unit(histograms: Tensor) -> Tensor:
    """Scale each histogram to unit length. An empty histogram stays zero."""
    return torch.nn.functional.normalize(histograms, dim=-1)


def _cell_sums(op: str, pixels: Tensor, axis_of: Callable[[int], Tensor]) -> Tensor:
    """Run the `lbp` or `hog` op, whose cells `axis_of` gives for a side's length.

    The ops take square images and one table of weights for both sides. Any other image is padded with its
    edge, and the table holds the cells of both sides, which give the padding no weight.
    """
    run, device = choose_op(op, pixels.device), pixels.device
    height, width = pixels.shape[1:3]
    if height == width:
        return run(pixels, to_device(axis_of(height), device))
    side = max(height, width)
    down, across = axis_of(height), axis_of(width)
    if op == "lbp":  # the image's last row and column have no code, though the padding would give them one
        down, across = down[:, :-1], across[:, :-1]
    axis = torch.cat([pad(each, (0, side - each.shape[1])) for each in (down, across)])
    steps = torch.arange(side, device=device)
    square = pixels[:, steps.clamp(max=height - 1)][:, :, steps.clamp(max=width - 1)].contiguous()
    return run(square, to_device(axis, device))[:, : len(down), len(down) :]


def lbp(pixels: Tensor) -> Tensor:  # [B, H, W, 3] uint8 -> [B, CELLS, CELLS, 59]
    """Compute a unit-length histogram of uniform local binary patterns for each cell."""
    return _unit(_cell_sums("lbp", pixels, cell_axis))


def hog(pixels: Tensor, block: int, overlap: int) -> Tensor:  # -> [B, blocks, blocks, block * block * 9]
    """Compute histograms of oriented gradients, with L2-Hys normalisation of each block."""
    cells = _cell_sums("hog", pixels, partial(block_axis, block=block, overlap=overlap))
    blocks = cells.unflatten(2, (-1, block)).unflatten(1, (-1, block)).transpose(2, 3).flatten(3)
    return _unit(_unit(blocks).clamp_(max=HOG_CLIP))


def sift(pixels: Tensor, count: int) -> Tensor:  # -> [B, count, KEYPOINT]
    """Compute up to `count` SIFT keypoints per image, strongest first and padded with zeros."""
    images = pixels.cpu().numpy()
    out = np.zeros((len(images), count, KEYPOINT), np.float32)

    def describe(row: int) -> None:
        grey = cv2.cvtColor(images[row], cv2.COLOR_RGB2GRAY)
        points, descriptors = cv2.SIFT.create(count).detectAndCompute(grey, None)
        order = sorted(range(len(points)), key=lambda k: (-points[k].response, points[k].pt, points[k].angle))
        for slot, k in enumerate(order[:count]):
            out[row, slot] = (1, *np.divide(points[k].pt, max(grey.shape)), *descriptors[k])

    in_threads(describe, range(len(images)))
    return torch.from_numpy(out).to(pixels.device)


@dataclass(frozen=True)
class Handcrafted:
    """LBP, HOG or SIFT in place of a `TracedNetwork`. Its one layer has the descriptor's name."""

    name: str
    size: Size
    hog_block: int = 2
    hog_overlap: int = 1
    sift_keypoints: int = 200

    def __post_init__(self) -> None:
        if min(height_width(self.size)) < 2 * CELLS:
            raise EarsweepError(f"{self.name} needs at least {2 * CELLS} px. Use a larger --size.")
        if not self.hog_overlap < self.hog_block <= CELLS:
            raise EarsweepError(f"--hog-block must exceed --hog-overlap, and be {CELLS} at most.")

    @property
    def _pixels(self) -> int:
        return max(height_width(self.size)) ** 2  # as `_cell_sums` pads them

    @property
    def _options(self) -> dict[str, int]:
        return {key: value for key, value in vars(self).items() if key.startswith(f"{self.name}_")}

    @property
    def layers(self) -> list[Layer]:
        blocks = (CELLS - self.hog_block) // (self.hog_block - self.hog_overlap) + 1
        shape = {
            "lbp": (CELLS, CELLS, LBP_BINS),
            "hog": (blocks, blocks, self.hog_block**2 * HOG_BINS),
            "sift": (self.sift_keypoints, KEYPOINT),
        }[self.name]
        work = self._pixels * (30_000 if self.name == "sift" else 600)  # its time, in network operations
        return [Layer(self.name, self.name.upper(), shape, len(shape) - 1, 0, 0, 1, True, work)]

    @property
    def largest(self) -> int:
        return max(self._pixels, self.layers[0].values)

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(model=self.name, random_weights=False, size=self.size, details=self._options)

    def source(self, pixels: Tensor, device: torch.device, precision: str) -> "_Source":
        describe: Any = {"lbp": lbp, "hog": hog, "sift": sift}[self.name]
        return _Source(lambda batch: describe(to_device(batch, device), *self._options.values()), pixels)


@dataclass(frozen=True)
class _Source:
    describe: Callable[[Tensor], Tensor]
    pixels: Tensor

    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        sink(layers[0], start, self.describe(self.pixels[to_device(samples, self.pixels.device)]))
