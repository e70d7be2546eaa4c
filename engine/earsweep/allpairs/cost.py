"""What a plan costs in time: rough rates to weigh the progress bar, measured ones for `--dry-run`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from earsweep.allpairs.plan import Plan
from earsweep.core import tuning
from earsweep.core.timing import best_seconds
from earsweep.data.pairs import AllPairs, Protocol
from earsweep.features.layer import Layer, LayerSource, Sink
from earsweep.scoring.backend import Backend
from earsweep.scoring.cosine import Cosine
from earsweep.scoring.grid import aligned
from earsweep.scoring.quantiser import MAX_NOISE, allowed_noise
from earsweep.scoring.tally import ScoreCounter
from earsweep_kernels.product import sums_dtype

LISTED_PAIR_COST = 8  # a listed pair's product, in all-pairs products: small tiles, partly filled


@dataclass(frozen=True)
class Rates:
    """Seconds per unit of work."""

    network: float  # per operation of the forward pass; 0 when reading a store
    value: float  # per captured value
    product: float  # per operation of the score products
    tally: float  # per score

    @classmethod
    def rough(cls, plan: Plan, from_store: bool = True) -> "Rates":
        """Guess the rates. Only their ratios matter, since the progress bar measures its own speed."""
        rates = cls(*tuning.ROUGH_RATES(plan.backend.device))
        if from_store:
            rates = replace(rates, network=0.0, value=6e-9)
        return rates._for_protocol(plan.protocol)

    def _for_protocol(self, protocol: Protocol) -> "Rates":
        factor = 1 if isinstance(protocol, AllPairs) else LISTED_PAIR_COST
        return replace(self, product=self.product * factor)

    def capture_seconds(self, layers: Sequence[Layer], start: Layer | None = None) -> float:
        """Estimate the seconds per image of a pass that starts at `start` and captures these layers."""
        deepest = max(layer.operations for layer in layers) - (start.operations if start else 0)
        return self.network * deepest + self.value * sum(layer.values for layer in layers)

    def derive_seconds(self, layer: Layer) -> float:
        """Estimate the seconds per image to derive a layer: to unpack, change and repack its values."""
        return 2 * self.value * layer.values

    def product_seconds(self, pairs: int, values: int) -> float:
        return self.product * 2 * pairs * values

    def seconds(self, plan: Plan) -> dict[str, float]:
        """Estimate the whole plan's seconds by stage."""
        pairs = plan.scores
        items = [(step, item) for step in plan.steps for item in step.items]
        values = sum(aligned(len(columns)) for step, item in items for columns in step.column_blocks(item))
        capture = sum(s.image_runs * self.capture_seconds(s.layers, s.start) for s in plan.steps)
        derived = ((step, item) for step in plan.steps for chain in step.chains for item in chain[1:])
        capture += sum(step.images * self.derive_seconds(item.layer) for step, item in derived)
        product = self.product_seconds(pairs, values)
        return {"capture": capture, "product": product, "tally": self.tally * pairs * len(items)}


def packing_sink(backend: Backend) -> Sink:
    """Make a sink that packs per-channel templates and discards them, for timing."""

    def pack(layer: Layer, start: int, activations: torch.Tensor) -> None:
        out = torch.empty(len(activations), layer.values, dtype=backend.dtype, device=backend.device)
        cosine = Cosine.of(layer, "channel")
        cosine.write_templates(activations, layer.channel_axis, range(layer.values), out, backend)

    return pack


def measure_rates(rough: Rates, source: LayerSource, layers: list[Layer], batch: int, plan: Plan) -> Rates:
    """Time one batch of `source`, one product and one tally on this hardware."""
    backend, device = plan.backend, plan.backend.device
    pack = packing_sink(backend)
    capture = best_seconds(lambda: source.feed(layers, np.arange(batch), 0, pack), device) / batch
    scale = capture / rough.capture_seconds(layers)

    side = tuning.TIMED_PRODUCT(device)
    scores = torch.rand(side, side, device=device)
    if backend.pairwise:  # its time depends on the images
        features: list[torch.Tensor] = []
        source.feed(layers, np.arange(batch), 0, lambda _, start, values: features.append(values.flatten(1)))
        a, b = features[0], features[0].clone()
        out = torch.empty(batch, batch, device=device)
    else:
        # Only a set that allows much noise has most of its wide rows in int8.
        in_int8 = backend.int8 and plan.code_block and allowed_noise(plan.protocol) >= MAX_NOISE / 10
        a, b = torch.rand(2, side, 4096, device=device).to(torch.int8 if in_int8 else backend.dtype)
        out = scores.to(sums_dtype(a.dtype))
    product = best_seconds(lambda: backend.product(a, b, out, False), device, 3) / (2 * len(b) * a.numel())
    counter = ScoreCounter(torch.linspace(0.5, 1, side**2 // 64, device=device), backend)
    noise = torch.rand(side**2, device=device) / 2 + 0.5
    tally = best_seconds(lambda: counter.add(noise.clone()), device) / len(noise)
    tally *= 1.5  # for the copies and the ranks around it
    rates = Rates(rough.network * scale, rough.value * scale, product, tally)
    return rates if backend.pairwise else rates._for_protocol(plan.protocol)
