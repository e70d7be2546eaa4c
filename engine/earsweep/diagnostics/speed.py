"""Time the stages of a sweep through the code that the jobs run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from earsweep.allpairs.cost import packing_sink
from earsweep.allpairs.executor import Executor
from earsweep.allpairs.plan import plan_passes
from earsweep.allpairs.steps import Item
from earsweep.core import tuning
from earsweep.core.batches import activation_bytes, batch_size, map_batches
from earsweep.core.device import default_budget
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch, best_seconds
from earsweep.data.pairs import AllPairs
from earsweep.data.samples import Samples
from earsweep.diagnostics.workload import Images, Workload
from earsweep.features.capture import TracedNetwork, one_pass
from earsweep.features.layer import Layer, Sink, select_layers
from earsweep.features.models import load_network
from earsweep.imaging.pixels import Reader
from earsweep.pipeline.extraction import STORED, write_scratch
from earsweep.scoring.backend import Backend, choose_backend
from earsweep.scoring.cosine import Cosine
from earsweep.settings.sweeping import BenchSettings
from earsweep.store.rows import BenchLine

PER_SUBJECT = 173  # EarVN1.0's mean
MAX_WRITTEN = 10**9  # bytes
MIN_IMAGES = 32  # that are timed, however slow the model


class StageSpeeds(NamedTuple):
    images_per_second: dict[str, float]  # by stage
    scoring: dict[str, float]  # pairs per second, and TFLOP/s
    settings: dict[str, Any]  # that were used
    backends: dict[str, str]


class SweepStages:
    """Times what `sweep` and `extract` do, with a workload's first network. Bad `--layers` fail at once."""

    def __init__(self, settings: BenchSettings, workload: Workload, device: torch.device) -> None:
        self._settings, self._name, self._device = settings, workload.name, device
        own = workload.settings
        if own.encoder:
            self._traced = workload.encoder.graph.branches[0].model
        else:  # the workload's network ends before its classifier
            given = own.size, own.random_weights, own.weights, own.mean, own.std
            self._traced = TracedNetwork(load_network(own.model[0], *given))
        self._layers = select_layers(self._traced.layers, settings.layers, self._traced.name)

    def measure(self, images: Images, lines: Sequence[BenchLine], progress: Progress) -> StageSpeeds:
        """Time the stages under the settings of the workload's first line that ran, and then scoring."""
        settings, device = self._settings, self._device
        backend, budget = choose_backend(device), settings.memory or default_budget(device)
        most, count, values, side, repeats = tuning.BENCH_SCALE(device)
        count, values, side = settings.images or count, settings.values or values, settings.dense or side
        line = next((each for each in lines if each.model == self._name and each.status == "ok"), None)
        samples = images.spaced(min(most, max(MIN_IMAGES, line.images if line else 0)))
        with progress.task("Timing a sweep's stages", 3) as advance:
            rates, used = self._image_rates(samples, line, budget, backend)
            advance(1)
            seconds = scoring_seconds(count, values, budget, backend)
            advance(1)
            a, b = torch.randn(2, side, side, device=device).to(backend.dtype)
            dense = 2 * side**3 / best_seconds(lambda: a @ b.T, device, repeats)
            advance(1)
        pairs, took = count * (count - 1) // 2, seconds["product"] + seconds["tally"]
        scoring = {
            "pairs_per_second": pairs / took,
            "scoring_tflops": 2 * pairs * values / took / 1e12,
            "product_tflops": 2 * pairs * values / seconds["product"] / 1e12,
            "dense_tflops": dense / 1e12,
        }
        backends = {"device": str(device), "decoder": used.pop("decoder"), **backend.names()}
        return StageSpeeds(rates, scoring, used | {"images": count, "values": values}, backends)

    def _image_rates(
        self, samples: Samples, line: BenchLine | None, budget: int, backend: Backend
    ) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the images per second of each stage that reads images, and the settings that were used."""
        settings, device, traced, layers = self._settings, self._device, self._traced, self._layers
        precision = line.precision if line and settings.precision else "fp32"
        batch = batch_size(activation_bytes(traced.largest), budget / 8, device)
        batch = line.batch if line and settings.batch else batch
        reader = Reader(line.decoder if line else "auto", device, False, Progress())
        pixels = reader.decode(samples, traced.size)
        count = len(pixels.samples)
        source, every = traced.source(pixels.values, device, precision), np.arange(count)

        def feed(chosen: Sequence[Layer], sink: Sink) -> None:
            with one_pass(source):
                list(map_batches(lambda rows: source.feed(chosen, rows, rows[0], sink), every, batch))

        written = min(count, max(2, MAX_WRITTEN // (4 * sum(layer.values for layer in layers))))
        stages = {
            "decode": (count, lambda: reader.decode(pixels.samples, traced.size)),
            "network": (count, lambda: feed(layers[-1:], lambda *_: None)),
            "templates": (count, lambda: feed(layers, packing_sink(backend))),
            "extract": (written, lambda: write_scratch(source, layers, STORED[precision], written, batch)),
        }
        rates = {name: done / best_seconds(work, device) for name, (done, work) in stages.items()}
        used = {"model": traced.name, "size": traced.size, "layers": len(layers), "precision": precision}
        return rates, used | {"batch": batch, "decoder": pixels.decoder}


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
