"""`embed`: one template per image."""

import logging
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import torch

from earsweep.core.batches import activation_bytes
from earsweep.core.device import use_device, used_memory
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import format_bytes, free_host_memory
from earsweep.core.progress import Progress
from earsweep.core.size import height_width
from earsweep.core.timing import Stopwatch, best_seconds, seconds_to_start
from earsweep.encoder.embedding import EmbedJob
from earsweep.encoder.parts import EarlierFile
from earsweep.encoder.writing import TemplateWriter
from earsweep.imaging.pixels import pixel_bytes, require_usable, stream_batch
from earsweep.jobs.results import EmbedResult, Estimate
from earsweep.pipeline.preprocess import log_uncertain_sides, warn_of_problems
from earsweep.scoring.comparator import MAX_NARROW
from earsweep.settings.encoding import EmbedSettings
from earsweep.store.atomic import lock_output, require_absent
from earsweep.store.shards import shard_record
from earsweep.store.template_formats import require_fits
from earsweep.store.templates import DTYPES, require_library

log = logging.getLogger(__name__)

TIMED_IMAGES = 256  # for `--dry-run`


def embed(settings: EmbedSettings, progress: Progress) -> EmbedResult | Estimate:
    """Write one template per image to a file, and resume where an earlier run stopped."""
    if settings.out:
        require_library(settings.out)
    with use_device(settings.device) as device:
        watch = Stopwatch(torch.device("cpu"))  # the host's time, as the stream's stages run at once
        with watch.stage("setup"):
            job = EmbedJob(settings, device)
            if settings.strict:
                require_usable(job.samples, {}, strict=True)
        if settings.dry_run or settings.out is None:
            return _estimate(job, watch)
        with lock_output(out := settings.out):
            record = shard_record(out) or {}
            earlier = _earlier_file(out, settings, is_finished=record.get("complete", True))
            dtype = _dtype(job, earlier)
            shard_rows = settings.shard_rows or record.get("shard_rows")
            _require_room(job, out, dtype, shard_rows)
            job.choose(dtype, earlier.about if earlier else {}, progress)
            if earlier and (earlier.encoder, earlier.dtype) != (job.fingerprint, dtype):
                cause = "exists, and was made with another encoder, preprocessing or --dtype"
                raise EarsweepError(
                    f"{out}: {cause}. Choose another --out, or add --overwrite to start afresh."
                )
            if job.overrides and settings.encoder:
                log.warning("These templates get their own fingerprint, and not the encoder's thresholds.")
            writer = TemplateWriter(job, out, shard_rows, watch)
            writer.write(earlier, progress)
    ledger, values = writer.ledger, job.encoder.record["values"]
    notes, images = ledger.notes(), int(ledger.is_kept.sum())
    log_uncertain_sides(len(notes["uncertain_side"]), images)
    warn_of_problems(notes["skipped"], notes["fallbacks"])
    size = values * np.dtype(DTYPES[dtype]).itemsize
    more = writer.precision, job.preprocessor.reader.chosen_decoder, ledger.dropped
    counts = images, writer.reused, values, size
    return EmbedResult(settings.out, job.fingerprint, *counts, notes["skipped"], watch.seconds(), *more)


def _earlier_file(out: Path, settings: EmbedSettings, is_finished: bool) -> EarlierFile | None:
    """Open the earlier output that this command builds on. Raise if `out` holds anything else."""
    require_absent(out, overwrite=True)
    if settings.overwrite or not out.exists() or not is_finished:
        return None
    with nullcontext() if settings.update else suppress(EarsweepError):
        return EarlierFile(out)
    require_absent(out, overwrite=False)
    return None


def _dtype(job: EmbedJob, earlier: EarlierFile | None) -> str:
    """Choose how to store the templates. A sweep's narrow row may have all its scores near 1."""
    settings, graph = job.settings, job.encoder.graph
    rows = graph.heads if graph.projection is None and (settings.encoder or settings.layers) else []
    is_fragile = any(head.width <= MAX_NARROW and not head.config["centred"] for head in rows)
    kept = earlier.dtype if earlier and (earlier.about["dtype"] or not is_fragile) else None
    dtype = settings.dtype or kept or ("fp32" if is_fragile else "fp16")
    if is_fragile and dtype != "fp32":
        log.warning(
            "These templates are narrow and not centred, so %s can spoil them. Use --dtype fp32.", dtype
        )
    return dtype


def _require_room(job: EmbedJob, out: Path, dtype: str, shard_rows: int | None) -> None:
    """Raise now if the file, or one shard, could not be put together at the end."""
    count, values = min(len(job.samples), shard_rows or len(job.samples)), job.encoder.record["values"]
    require_fits(out, count, values, dtype)
    if (needed := 2 * count * values * np.dtype(DTYPES[dtype]).itemsize) > (free := free_host_memory()):
        sizes = f"need {format_bytes(needed)} of memory at once, and {format_bytes(free)} is free"
        raise EarsweepError(f"{out}: {count:,} templates {sizes}. Write a .parquet with fewer --shard-rows.")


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
    disk = images * job.encoder.record["values"] * np.dtype(DTYPES[_dtype(job, None)]).itemsize
    return Estimate(images, len(graph.heads), 0, 0, 1, 0, batch, *memory, disk, seconds)
