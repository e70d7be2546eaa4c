"""`embed`: one template per image."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from earsweep.core import tuning
from earsweep.core.batches import split_rows
from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.samples import Samples
from earsweep.encoder.embedding import Embedding
from earsweep.encoder.folder import Encoder
from earsweep.imaging.pixels import NothingUsable, require_usable
from earsweep.jobs.results import EmbedResult
from earsweep.pipeline.preprocess import log_uncertain_sides, warn_of_problems
from earsweep.scoring.comparator import MAX_NARROW
from earsweep.settings.encoding import EmbedSettings
from earsweep.store.atomic import claim_output
from earsweep.store.rows import Skipped
from earsweep.store.template_formats import require_fits
from earsweep.store.templates import (
    TemplateFile,
    read_templates,
    require_library,
    write_templates,
)

log = logging.getLogger(__name__)


def _warn_of_rounding(encoder: Encoder, dtype: str) -> None:
    """Warn if `dtype` is too coarse for a `fit --from` encoder, whose scores may all lie near 1."""
    heads = encoder.graph.heads if encoder.graph.projection is None else []
    if dtype != "fp32" and any(head.width <= MAX_NARROW and not head.config["centred"] for head in heads):
        message = "These templates are narrow and not centred, so %s can spoil them. Use --dtype fp32."
        log.warning(message, dtype)


def embed(settings: EmbedSettings, progress: Progress) -> EmbedResult:
    """Write one template per image to a file, and resume where an earlier run stopped."""
    out = settings.out
    require_library(out)
    with use_device(settings.device) as device:
        job = Embedding(settings, device)
        watch = job.watch
        require_usable(job.samples, {}, settings.strict)
        if not settings.overwrite and out.exists():
            with suppress(EarsweepError):
                if (earlier := read_templates(out)).about.get("made") == job.fingerprint:
                    return _result(out, earlier, len(earlier.paths), watch)
        require_fits(out, len(job.samples), job.encoder.record["values"], settings.dtype)
        with claim_output(out, settings.overwrite):
            _warn_of_rounding(job.encoder, settings.dtype)
            if job.overrides:
                log.warning("These templates get their own fingerprint, and not the encoder's thresholds.")
            file, reused = _write(job, settings, progress)
    result = _result(out, file, reused, watch)
    if not result.images:
        raise NothingUsable(Samples(settings.data, "", {}, skipped=tuple(result.skipped)))
    log_uncertain_sides(len(file.about.get("uncertain_side", ())), result.images)
    warn_of_problems(result.skipped, file.about["fallbacks"])
    return result


def _write(job: Embedding, settings: EmbedSettings, progress: Progress) -> tuple[TemplateFile, int]:
    """Embed the parts that are missing, and write the file. Returns it, and the count of reused images."""
    with job.unfinished.claim(job.identity, settings.overwrite):
        ranges = split_rows(range(len(job.samples)), tuning.PART(job.watch.device))
        done = {rows: part for rows in ranges if (part := job.unfinished.load(rows))}
        reused = sum(len(part.paths) for part in done.values())
        todo = [rows for rows in ranges if rows not in done]
        if reused:
            log.info("Resuming: %d finished images are reused.", reused)
        with progress.task("Embedding", sum(map(len, todo))) as advance:
            for rows, part in job.parts(todo, progress):
                job.unfinished.save(rows, part)
                done[rows] = part
                advance(len(rows))
        with job.watch.stage("write"):
            file = job.join([done[rows] for rows in ranges])
            if len(file.paths):
                write_templates(settings.out, file)
    shutil.rmtree(job.unfinished.path)
    return file, reused


def _result(out: Path, file: TemplateFile, reused: int, watch: Stopwatch) -> EmbedResult:
    skipped = [Skipped(*entry) for entry in file.about["skipped"]]
    images, values = file.templates.shape
    size = values * file.templates.itemsize
    return EmbedResult(out, file.encoder, images, reused, values, size, skipped, watch.seconds())
