"""Time each stage through the code that the jobs run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from earsweep.allpairs.cost import packing_sink
from earsweep.allpairs.executor import Executor
from earsweep.allpairs.plan import plan_passes
from earsweep.allpairs.steps import Item
from earsweep.core.batches import activation_bytes, batch_size, map_batches
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch, best_seconds
from earsweep.data.pairs import AllPairs
from earsweep.data.reading import read_samples
from earsweep.data.samples import evenly_spaced
from earsweep.features.capture import TracedNetwork, one_pass
from earsweep.features.layer import Layer, Sink, select_layers
from earsweep.imaging.pixels import Reader
from earsweep.pipeline.extraction import STORED, write_scratch
from earsweep.pipeline.inputs import chosen_network
from earsweep.scoring.backend import Backend
from earsweep.scoring.cosine import Cosine
from earsweep.settings.sweeping import BenchSettings

PER_SUBJECT = 173  # EarVN1.0's mean
MAX_WRITTEN = 10**9  # bytes


def image_rates(
    settings: BenchSettings, data: Path, count: int, budget: int, backend: Backend
) -> tuple[dict[str, float], dict]:
    """Return the images per second of each stage that reads images, and the settings that were used."""
    device = backend.device
    precision = settings.precision or "fp32"
    samples = read_samples(data, labelled=False)
    samples = samples.only(evenly_spaced(len(samples), count))
    network = chosen_network(replace(settings, random_weights=True))
    traced = TracedNetwork(network)
    layers = select_layers(traced.layers, settings.layers, network.name)
    reader = Reader(settings.decoder, device, False, Progress())
    pixels = reader.decode(samples, network.size)
    samples = pixels.samples
    count = len(pixels.samples)
    source = traced.source(pixels.values, device, precision)
    batch = settings.batch or batch_size(activation_bytes(traced.largest), budget / 8, device)

    def feed(chosen: Sequence[Layer], sink: Sink) -> None:
        with one_pass(source):
            list(map_batches(lambda rows: source.feed(chosen, rows, rows[0], sink), np.arange(count), batch))

    written = min(count, max(2, MAX_WRITTEN // (4 * sum(layer.values for layer in layers))))
    stages = {
        "decode": (count, lambda: reader.decode(samples, network.size)),
        "network": (count, lambda: feed(layers[-1:], lambda *_: None)),
        "templates": (count, lambda: feed(layers, packing_sink(backend))),
        "extract": (written, lambda: write_scratch(source, layers, STORED[precision], written, batch)),
    }
    rates = {name: done / best_seconds(work, device) for name, (done, work) in stages.items()}
    used = {"model": network.name, "size": network.size, "layers": len(layers), "precision": precision}
    used["batch"] = batch
    return rates, used | {"decoder": pixels.decoder}


@dataclass
class _Noise:
    """A source of one layer of random values."""

    device: torch.device

    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        sink(layers[0], start, torch.randn(len(samples), layers[0].values, device=self.device))


def scoring_seconds(images: int, values: int, budget: int, backend: Backend) -> dict[str, float]:
    """Time the stages of scoring one row over all pairs, and return the faster of two runs."""
    layer = Layer("noise", "Noise", (values,), 0, learnables=0, tensor=0, depth=1, listed=True, operations=0)
    protocol = AllPairs(np.arange(images) // min(PER_SUBJECT, images // 2))
    plan = plan_passes([Item(layer, Cosine.of(layer, "whole"))], protocol, values, budget, backend)
    runs = []
    for _ in range(2):
        watch = Stopwatch(backend.device)
        list(Executor(plan, _Noise(backend.device), watch))
        runs.append(watch.seconds())
    return min(runs, key=lambda seconds: seconds["product"] + seconds["tally"])
