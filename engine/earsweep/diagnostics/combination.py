"""Time one combination of settings through `embed`'s own job and writer."""

import time
from dataclasses import dataclass, field, replace
from statistics import median, stdev
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import is_out_of_memory, start_copy_to_host, synchronize, to_device
from earsweep.core.footprint import footprint
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.files import take_files
from earsweep.diagnostics.plain_loop import plain_rate
from earsweep.diagnostics.workload import Images, Workload
from earsweep.encoder.embedding import EmbedJob
from earsweep.encoder.runner import NotFinite, Runner
from earsweep.encoder.stages import STAGES, bottleneck
from earsweep.encoder.writing import TemplateWriter, Throughput
from earsweep.store.rows import BenchLine

MIN_IMAGES, MAX_IMAGES = 16, 2**17  # of a repeat
NETWORK_SHARE = 0.25  # of a repeat's seconds, for timing the network alone
MAX_PLAIN_BATCHES = 64


class Reference(NamedTuple):
    """A few images on the host, with their templates in fp32."""

    pixels: list[Tensor]
    templates: np.ndarray


class _Repeat(NamedTuple):
    embed: Throughput
    network: float  # images per second
    latencies: list[float]  # seconds
    memory: int
    cosine: float


def templates_of(runner: Runner, pixels: list[Tensor]) -> np.ndarray:
    """Return the [B, D] templates of pixels on the device, once they are on the host."""
    return start_copy_to_host(runner.templates(pixels))()[:, :-1]


@dataclass
class Combination:
    """A line of the grid while it is measured. Each repeat builds its job anew, and leaves nothing behind."""

    line: BenchLine
    workload: Workload
    reference: Reference | None  # None if the line cannot run
    images: Images
    device: torch.device
    seconds: float  # that a repeat should take
    _count: int = 0  # images of a repeat
    _repeats: list[_Repeat] = field(default_factory=list)
    _plain: list[float | None] = field(default_factory=list)

    def step(self, number: int) -> None:
        """Warm up in round 0, and then time one repeat. A failure becomes the line's status."""
        if self.line.status != "ok":
            return
        try:
            if number:
                self._repeats.append(found := self._repeat(with_plain=number % 2 == 1))
                if found.embed.seconds < self.seconds / 2:  # the warm-up was slow
                    self._resize(found.embed.seconds)
            else:
                self._warm_up()
        except NotFinite:
            self.line = replace(self.line, status="not finite", note="it gives NaN or infinite values")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.line = replace(self.line, status="out of memory", note="the device ran out of memory")

    def _warm_up(self) -> None:
        """Start the libraries and the readers, and find how many images take `seconds`."""
        before = 0
        self._resize(self.seconds)
        while self._count > 3 * before:  # a far shorter run is mostly its start and its end
            before = self._count
            self._resize(self._repeat(with_plain=False).embed.seconds)

    def _resize(self, took: float) -> None:
        """Choose a repeat's images, in two or more whole batches, from the seconds of the last one."""
        wanted = min(max(self._count * self.seconds / took, MIN_IMAGES), MAX_IMAGES)
        self._count = self.line.batch * max(2, round(wanted / self.line.batch))

    def _repeat(self, with_plain: bool) -> _Repeat:
        line, device, samples = self.line, self.device, self.images.draw(self._count)
        chosen = {"batch": line.batch, "precision": line.precision, "decoder": line.decoder}
        with (
            footprint(device, self.workload.weight_bytes) as memory,
            self.workload.job(samples, device, **chosen) as job,
        ):
            job.runner = Runner(job.encoder.graph, device, line.precision, line.batch, True, may_halve=False)
            cosine = self._agreement(job.runner)  # the network's first call, which captures its graph
            embed, usable = self._embed(job)
            network, latencies = self._time_network(job.runner)
        del job
        if with_plain and None not in self._plain:
            files = take_files(samples.files, usable[: MAX_PLAIN_BATCHES * line.batch].tolist())
            networks = [branch.model.network for branch in self.workload.encoder.graph.branches]
            self._plain.append(plain_rate(networks, files, line.batch, line.precision, device))
        return _Repeat(embed, network, latencies, memory.bytes, cosine)

    def _embed(self, job: EmbedJob) -> tuple[Throughput, np.ndarray]:
        """Run the job with its decoder started. Return its speed and its usable rows."""
        assert job.settings.out
        list(job.preprocessor.batches([0], job.encoder.graph.sizes))
        synchronize(self.device)
        writer = TemplateWriter(job, job.settings.out, Stopwatch(torch.device("cpu")))
        speed = writer.write(Progress())
        self.images.skipped.update(writer.ledger.notes()["skipped"])
        return speed, np.flatnonzero(writer.ledger.is_kept)

    def _agreement(self, runner: Runner) -> float:
        """Return the least cosine with fp32's templates: at first of all the images, then of a batch."""
        assert self.reference
        count = self.line.batch if self._repeats else None
        found = templates_of(runner, [to_device(each[:count], self.device) for each in self.reference.pixels])
        if not np.isfinite(found).all():
            raise NotFinite(self.line.precision)
        found, exact = found.astype(float), self.reference.templates[:count].astype(float)
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(exact, axis=1)
        equal = (found == exact).all(1).astype(float)  # a zero template has no direction
        return min(1.0, float(np.divide((found * exact).sum(1), lengths, equal, where=lengths > 0).min()))

    def _time_network(self, runner: Runner) -> tuple[float, list[float]]:
        """Return the network's images per second, and the seconds of single batches."""
        assert self.reference
        rows = np.arange(self.line.batch) % len(self.reference.templates)
        pixels = [to_device(each[rows], self.device) for each in self.reference.pixels]
        synchronize(self.device)
        latencies: list[float] = []
        end = (start := time.perf_counter()) + NETWORK_SHARE * self.seconds
        while start < end:
            templates_of(runner, pixels)
            latencies.append((now := time.perf_counter()) - start)
            start = now
        took = sum(latencies)
        if tuning.OVERLAP(self.device):  # a GPU is faster with its next batch already queued
            for _ in latencies:
                runner.templates(pixels)
            synchronize(self.device)
            took = time.perf_counter() - start
        return len(latencies) * len(rows) / took, latencies

    def result(self) -> BenchLine:
        """Return the line, with the medians of its repeats if it ran."""
        if self.line.status != "ok":
            return self.line
        runs = [each.embed for each in self._repeats]
        rates = [run.images / run.seconds for run in runs]
        network = median(each.network for each in self._repeats)
        busy = {name: median(1000 * (run.stages or {})[name] / run.images for run in runs) for name in STAGES}
        if tuning.OVERLAP(self.device):  # the host sees only the part of a GPU's work that it waits for
            busy["network"] = max(busy["network"], 1000 / network)
        latencies = [1000 * seconds for each in self._repeats for seconds in each.latencies]
        return replace(
            self.line,
            images_per_second=median(rates),
            spread=stdev(rates) / median(rates),
            bottleneck=bottleneck(busy),
            network_images_per_second=network,
            plain_images_per_second=None if None in self._plain else median(filter(None, self._plain)),
            latency_ms_p50=median(latencies),
            latency_ms_p99=float(np.percentile(latencies, 99, method="higher")),
            peak_memory=round(median(each.memory for each in self._repeats)),
            cosine=min(each.cosine for each in self._repeats),
            read_ms=busy["read"],
            decode_ms=busy["decode"],
            network_ms=busy["network"],
            write_ms=busy["write"],
            images=round(median(run.images for run in runs)),
            repeats=len(runs),
            latency_batches=len(latencies),
        )
