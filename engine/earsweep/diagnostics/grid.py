"""The grid of `bench`: every combination of its settings, timed in turns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch

from earsweep.core import tuning
from earsweep.core.batches import activation_bytes
from earsweep.core.device import has_bfloat16, has_tf32
from earsweep.core.errors import EarsweepError
from earsweep.core.footprint import host_room
from earsweep.core.memory import format_bytes
from earsweep.core.progress import Progress
from earsweep.diagnostics.combination import Combination, Reference, templates_of
from earsweep.diagnostics.workload import Images, Workload
from earsweep.encoder.runner import Runner
from earsweep.imaging.pixels import require_usable
from earsweep.imaging.stream import dali_decoder
from earsweep.settings.sweeping import BenchSettings
from earsweep.store.rows import BenchLine

REFERENCE_IMAGES = 32  # on which a precision is chosen, and compared with fp32


def _probe(
    workload: Workload, images: Images, decoder: str, precision: str | None, device: torch.device
) -> tuple[Reference, str, str]:
    """Embed a few images in fp32. Also return the decoder and the precision that `embed` would take."""
    samples = images.spaced(REFERENCE_IMAGES)
    batch = min(len(samples), tuning.ENCODER_BATCH(device))
    with workload.job(samples, device, decoder=decoder, batch=batch) as job:
        graph = job.encoder.graph
        found = list(job.preprocessor.batches(range(len(samples)), graph.sizes))
        unusable = {row: reason for each in found for row, reason in each.batch.unusable.items()}
        images.skipped.update(require_usable(samples, unusable, strict=False).skipped)
        pixels = [torch.cat(own) for own in zip(*(each.pixels for each in found if each.pixels), strict=True)]
        exact = templates_of(Runner(graph, device, "fp32", batch, fixed=False), pixels)
        reference = Reference([each.cpu() for each in pixels], exact)
        return reference, job.preprocessor.reader.chosen_decoder, precision or job.runner.choose(pixels)


def _dali_problem(device: torch.device) -> str:
    try:
        dali_decoder(device, 1)
    except EarsweepError as error:
        return str(error)
    return ""


def _checked(line: BenchLine, workload: Workload, budget: int | None, device: torch.device) -> BenchLine:
    """Mark a line that this device cannot run as it is asked to."""
    if line.precision == "tf32" and not has_tf32(device):
        return replace(line, status="unavailable", note="this device has no TF32, and would run in fp32")
    largest = max(branch.model.largest for branch in workload.encoder.graph.branches)
    if budget is not None and (needed := line.batch * activation_bytes(largest)) > budget:
        sizes = f"needs about {format_bytes(needed)}, and there is room for {format_bytes(budget)}"
        return replace(line, status="out of memory", note=f"not tried, since a batch of {line.batch} {sizes}")
    is_emulated = line.precision == "bf16" and not has_bfloat16(device)
    return replace(line, note="this device emulates bf16" * is_emulated)


def combinations(
    settings: BenchSettings, workloads: Sequence[Workload], images: Images, device: torch.device
) -> Iterator[Combination]:
    """Yield each combination once, with `embed`'s own choice for a setting that is left out."""
    seconds = settings.seconds or (2.0 if tuning.OVERLAP(device) else 1.0)  # a GPU's queues have to fill
    batches = settings.batch or [tuning.ENCODER_BATCH(device)]
    budget = min((each for each in (settings.memory, host_room(device)) if each is not None), default=None)
    no_dali = _dali_problem(device) if "dali" in settings.decoder else ""
    for workload in workloads:
        lacking = workload.problem(images.spaced(REFERENCE_IMAGES), device)
        references: dict[str, Reference | str] = {}  # by decoder; or why it cannot run
        chosen = settings.precision[0] if settings.precision else None
        for asked in settings.decoder:
            if problem := lacking or no_dali * (asked == "dali"):
                references[asked] = problem
            else:
                reference, decoder, chosen = _probe(workload, images, asked, chosen, device)
                references[decoder] = reference
        precisions = settings.precision or [chosen or "auto"]
        for precision, (decoder, found), batch in product(precisions, references.items(), batches):
            line = BenchLine(workload.name, workload.size, batch, precision, decoder)
            if isinstance(found, str):
                line, own = replace(line, status="unavailable", note=found), None
            else:
                line, own = _checked(line, workload, budget, device), found
            yield Combination(line, workload, own, images, device, seconds)


def measure_grid(grid: Sequence[Combination], repeats: int, progress: Progress) -> list[BenchLine]:
    """Warm all combinations up, and then time each once per round.

    So a machine whose speed drifts slows all lines alike, and the drift shows in their spread.
    """
    with progress.task("Measuring", (1 + repeats) * len(grid)) as advance:
        for number, combination in product(range(1 + repeats), grid):
            combination.step(number)
            advance(1)
    return [combination.result() for combination in grid]
