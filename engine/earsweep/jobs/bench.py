"""`bench`: the speed of each stage."""

import tempfile
from pathlib import Path

import torch

from earsweep.core import tuning
from earsweep.core.device import default_budget, hardware, peak_memory, use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import best_seconds
from earsweep.core.version import versions
from earsweep.data.synthetic import write_ears
from earsweep.diagnostics.speed import image_rates, scoring_seconds
from earsweep.jobs.results import Benchmark
from earsweep.scoring.backend import choose_backend
from earsweep.settings.sweeping import BenchSettings


def bench(settings: BenchSettings, progress: Progress) -> Benchmark:
    """Measure the speed of decoding, the network, packing and scoring, and of a plain matrix product."""
    with use_device(settings.device) as device, tempfile.TemporaryDirectory() as scratch:
        backend = choose_backend(device)
        budget = settings.memory or default_budget(device)
        pictures, images, values, side, repeats = tuning.BENCH_SCALE(device)
        images, values = settings.images or images, settings.values or values
        side = settings.dense or side
        if images < 4:
            raise EarsweepError(f"--images {images}: two subjects need at least 4.")
        data = settings.data or write_ears(Path(scratch), pictures // 8, 8)
        with progress.task("Measuring", 3) as advance:
            rates, used = image_rates(settings, data, pictures, budget, backend)
            advance(1)
            seconds = scoring_seconds(images, values, budget, backend)
            advance(1)
            a, b = torch.randn(2, side, side, device=device).to(backend.dtype)
            dense = 2 * side**3 / best_seconds(lambda: a @ b.T, device, repeats)
            advance(1)
        pairs = images * (images - 1) // 2
        scoring = seconds["product"] + seconds["tally"]
        used |= {"data": str(settings.data or "synthetic ears"), "images": images, "values": values}
        return Benchmark(
            hardware=hardware(device),
            versions=versions(),
            backends={"device": str(device), "decoder": used.pop("decoder"), **backend.names()},
            settings=used,
            images_per_second=rates,
            pairs_per_second=pairs / scoring,
            scoring_tflops=2 * pairs * values / scoring / 1e12,
            product_tflops=2 * pairs * values / seconds["product"] / 1e12,
            dense_tflops=dense / 1e12,
            peak_memory=peak_memory(device),
        )
