"""`embed`: one template per image."""

import torch

from earsweep.core.batches import activation_bytes
from earsweep.core.device import use_device, used_memory
from earsweep.core.progress import Progress
from earsweep.core.size import height_width
from earsweep.core.timing import Stopwatch, best_seconds, seconds_to_start
from earsweep.encoder.embedding import EmbedJob
from earsweep.encoder.writing import TemplateWriter
from earsweep.imaging.pixels import pixel_bytes, stream_batch
from earsweep.jobs.results import EmbedResult, Estimate
from earsweep.locating.crop_check import is_checked
from earsweep.pipeline.preprocess import log_uncertain_sides, warn_of_problems
from earsweep.settings.encoding import EmbedSettings
from earsweep.store.atomic import lock_output
from earsweep.store.templates import require_template_suffix

TIMED_IMAGES = 256  # for `--dry-run`


def embed(settings: EmbedSettings, progress: Progress) -> EmbedResult | Estimate:
    """Write one template per image to a file, and resume where an earlier run stopped."""
    if settings.out:
        require_template_suffix(settings.out)
    with use_device(settings.device) as device:
        watch = Stopwatch(torch.device("cpu"))  # the host's time, as the stream's stages run at once
        with watch.stage("setup"):
            job = EmbedJob(settings, device)
            if is_checked(settings):
                job.check_crops()
        if settings.dry_run or settings.out is None:
            return _estimate(job, watch)
        with lock_output(settings.out):
            writer = TemplateWriter(job, settings.out, watch)
            speed = writer.write(progress)
    notes, images = writer.ledger.notes(), int(writer.ledger.is_kept.sum())
    log_uncertain_sides(len(notes["uncertain_side"]), images)
    warn_of_problems(notes["skipped"], notes["fallbacks"])
    counts = images, writer.reused, job.encoder.record["values"], job.template_bytes(job.chosen["dtype"])
    more = writer.precision, job.preprocessor.reader.chosen_decoder, writer.ledger.dropped
    rate = speed.images_per_second, speed.bottleneck
    return EmbedResult(
        settings.out, job.fingerprint, *counts, notes["skipped"], watch.seconds(), *more, *rate
    )


def _estimate(job: EmbedJob, watch: Stopwatch) -> Estimate:
    """Estimate the time, memory and disk space for `--dry-run`, by timing a few images."""
    start = seconds_to_start(watch)
    graph, images, batch = job.encoder.graph, len(job.samples), job.batch
    sample, loading = job.preprocessor.time_sample(graph.sizes[0], TIMED_IMAGES)
    first = sample.values[:batch]
    pixels = [first, *(first.new_zeros(len(first), *height_width(size), 3) for size in graph.sizes[1:])]
    each = best_seconds(lambda: job.runner.templates(pixels), job.device) / batch
    seconds = {"start": start, **loading, "encode": each * images}
    seconds["total"] = sum(seconds.values())
    peak = batch * activation_bytes(max(branch.model.largest for branch in graph.branches))
    held = sum(pixel_bytes(stream_batch(batch), size) for size in graph.sizes)
    memory = peak, peak, held, peak + held + used_memory(job.device)
    disk = images * job.template_bytes(job.dtype(None))
    return Estimate(images, len(graph.heads), 0, 0, 1, 0, batch, *memory, disk, seconds)
