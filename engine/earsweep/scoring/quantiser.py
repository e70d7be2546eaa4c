"""Prepare wide templates for a GPU's tensor cores: centred, and in int8 wherever that is accurate enough.

Sums of int8 products are exact, so a score does not depend on its tile. Sums of fp16 products are truncated,
by an amount that does depend on the tile, but after centring it is a tiny share of the scores' spread.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import allocate, to_device, to_host
from earsweep.core.ops import choose_op
from earsweep.data.pairs import AllPairs, Protocol
from earsweep.scoring.backend import Backend
from earsweep.scoring.grid import ALIGN
from earsweep.scoring.templates import Templates
from earsweep_kernels.product import INT8_ALIGN
from earsweep_kernels.quantise import quantise_torch

SAMPLE = 128  # templates that give the mean, and on which int8 is tried
# Noise is the root mean square of int8's errors, as a share r of the scores' standard deviation. It widens
# both classes, which at this limit raises an EER by 0.0001 at most.
MAX_NOISE = 0.03
# It also moves scores across a threshold at random. With n pairs in the smaller class, an EER then errs by
# about 0.28 sqrt(r / n), and with n images, rank-1 by 0.67 sqrt(r / n). These hold them to 0.0002 and 0.001.
NOISE_PER_PAIR, NOISE_PER_IMAGE = 5e-7, 2.2e-6


def allowed_noise(protocol: Protocol) -> float:
    """Return the noise up to which int8 is used. A pair list would gain nothing: it is memory-bound."""
    if not isinstance(protocol, AllPairs):
        return 0.0
    pairs = min(protocol.count(True), protocol.count(False))
    return min(MAX_NOISE, NOISE_PER_PAIR * pairs, NOISE_PER_IMAGE * len(protocol.order))


def code_bytes(count: int, block: int) -> int:
    """Count the bytes of `count` templates' codes, for blocks of `block` int8 values."""
    return (count + ALIGN) * block


@dataclass
class Quantiser:
    """Turns fp16 templates into codes, a block of columns at a time. They stay, to derive layers from."""

    templates: Templates
    block: int  # bytes of one template's codes; a multiple of 2 * INT8_ALIGN
    backend: Backend
    dtype: torch.dtype = torch.float16  # of the codes
    mean: Tensor = field(init=False)  # [columns] fp32; any vector near the true mean gives the same scores

    def __post_init__(self) -> None:
        values = self.templates.values
        self._sample = values[:: -(-len(values) // SAMPLE)]
        self.mean = self._sample.mean(0, dtype=torch.float32)
        self._memory = allocate(code_bytes(len(values), self.block), self.backend.device)
        self._only_block: Templates | None = None

    def int8_noise(self) -> float:
        """Measure the noise on the sample, against fp16. The host waits for it."""
        count = len(self._sample)
        sample = Templates(self._sample, np.arange(count))
        scores = torch.zeros(2, count, count, device=self.backend.device)
        for out, dtype in zip(scores, (torch.int8, torch.float16), strict=True):
            for codes in self._blocks(sample, dtype):
                codes.product(slice(0, count), slice(0, count), out, True, self.backend)
        rounded, exact = (each[np.triu_indices(count, 1)] for each in to_host(*scores))
        # From the quartiles, since a few blank images would inflate the standard deviation.
        spread = np.ptp(np.quantile(exact, [0.25, 0.75])) / 1.35 if count > 1 else 0
        return float(np.sqrt(np.mean((rounded - exact) ** 2)) / spread) if spread > 0 else np.inf

    def rounding(self, pairs: np.ndarray) -> Tensor:
        """Compute what rounding adds to the products of [P, 2] rows, in plain torch and float64."""
        values = self.templates.values.index_select(0, to_device(pairs.T.flatten(), self.backend.device))
        total = torch.zeros(len(pairs), dtype=torch.float64, device=values.device)
        width = self.block // self.dtype.itemsize
        for part, mean in zip(values.split(width, 1), self.mean.split(width), strict=True):
            codes, factors = part.new_empty(part.shape, dtype=self.dtype), mean.new_empty(len(part), 2)
            quantise_torch(part, mean, codes, factors)
            rounded, centred = codes.double() * factors[:, :1], part.double() - mean
            total += (torch.mul(*rounded.chunk(2)) - torch.mul(*centred.chunk(2))).sum(1)
        return total

    def __iter__(self) -> Iterator[Templates]:
        """Yield blocks whose products add up to the templates'. Each overwrites the one before it."""
        if len(self.mean) * self.dtype.itemsize > self.block:
            return self._blocks(self.templates, self.dtype)
        self._only_block = self._only_block or next(self._blocks(self.templates, self.dtype))
        return iter([self._only_block])

    def _blocks(self, templates: Templates, dtype: torch.dtype) -> Iterator[Templates]:
        count, width = len(templates.values), self.block // dtype.itemsize
        quantise = choose_op("quantise", self.backend.device)
        for values, mean in zip(templates.values.split(width, 1), self.mean.split(width), strict=True):
            padded = -(-len(mean) // INT8_ALIGN) * INT8_ALIGN
            codes = self._memory[: code_bytes(count, padded * dtype.itemsize)].view(dtype).view(-1, padded)
            factors = mean.new_empty(count, 2)
            quantise(values, mean, codes[:count], factors)
            yield Templates(codes, templates.positions, factors=factors)
