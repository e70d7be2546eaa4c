"""`embed`: one template per image."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earsweep.core.batches import prefetch_map
from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.samples import Samples, Skipped
from earsweep.encoder.folder import Encoder, EncoderFolder
from earsweep.encoder.graph import in_batches
from earsweep.imaging.pixels import NothingUsable, require_usable
from earsweep.jobs.results import EmbedResult
from earsweep.pipeline.cluster import cluster
from earsweep.pipeline.preprocess import MASK_FOLDER, PART, Part, Preprocessor, warn_of_problems
from earsweep.scoring.comparator import MAX_NARROW
from earsweep.settings.encoding import EmbedSettings
from earsweep.store.atomic import atomic_write, require_absent
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import OutputFolder
from earsweep.store.templates import DTYPES, TemplateFile, read_templates, require_library, write_templates

log = logging.getLogger(__name__)


class _Unfinished(OutputFolder):
    """The finished parts of a template file, in a hidden folder beside it."""

    format = "earsweep unfinished templates"
    version = 1
    marker = "run.json"
    contents = ("parts",)

    def _file(self, rows: range) -> Path:
        return self.path / "parts" / f"{rows.start}-{rows.stop}.npz"

    def save(self, rows: range, part: TemplateFile) -> None:
        self._file(rows).parent.mkdir(exist_ok=True)
        with atomic_write(self._file(rows)) as file:
            rest = json.dumps([part.paths, part.subjects, "", part.about])
            np.savez(file, templates=part.templates, rest=rest)

    def load(self, rows: range) -> TemplateFile | None:
        """None for a part that is missing or fails its checksum."""
        with suppress(Exception), self._file(rows).open("rb") as file, np.load(file) as saved:
            return TemplateFile(saved["templates"], *json.loads(saved["rest"].item()))
        return None


def _stored(templates: torch.Tensor, dtype: str, scale: float) -> np.ndarray:
    if not templates.isfinite().all():
        raise EarsweepError("The encoder gives NaN or infinite values. Check its model.")
    values = (templates * scale).round().clamp(-127, 127) if dtype == "int8" else templates
    return values.numpy().astype(DTYPES[dtype])


def _warn_of_rounding(encoder: Encoder, dtype: str) -> None:
    """An encoder from `fit --from` gives a sweep's own templates, whose scores may all lie near 1."""
    heads = encoder.graph.heads if encoder.graph.projection is None else []
    if dtype != "fp32" and any(head.width <= MAX_NARROW and not head.config["centred"] for head in heads):
        log.warning(
            "These templates are narrow and not centred, so %s can spoil them. Use --dtype fp32.", dtype
        )


class Embedding:
    """All that is needed to embed any rows of the samples."""

    def __init__(self, settings: EmbedSettings, device: torch.device) -> None:
        self._settings, self._device, out = settings, device, settings.out
        self.watch = Stopwatch(device)
        self.unfinished = _Unfinished(out.with_name(f".{out.name}.unfinished"))
        self.encoder: Encoder = EncoderFolder(settings.encoder).load(settings.model)
        self.samples: Samples = settings.samples(labelled=False)
        home, encoder = self.unfinished.path / MASK_FOLDER, self.encoder
        self._preprocessor = Preprocessor(
            settings, self.samples, device, home, encoder.preprocessing, encoder.orienter
        )
        if (self._preprocessor.identity["align"], self._preprocessor.identity["orient"]) != (
            "resize",
            "auto",
        ):
            encoder.graph.orienter = None
        encoder.graph.to(device)
        self.scale = encoder.record["int8_scale"] if settings.dtype == "int8" else 1.0
        self.identity = {
            "encoder_fingerprint": encoder.record["fingerprint"],
            "images_fingerprint": self.samples.fingerprint,
            "dtype": settings.dtype,
            "decoder": settings.decoder,
            **self._preprocessor.identity,
        }

    def _decoded(self, rows: range, progress: Progress) -> Part:
        graph = self.encoder.graph
        with self.watch.stage("decode"):
            return self._preprocessor.part(rows, graph.sizes, graph.orienter is None, progress)

    def _encoded(self, part: Part) -> TemplateFile:
        samples, pixels, fallbacks = part
        graph, values = self.encoder.graph, torch.empty(0, self.encoder.record["values"])
        if pixels:
            with self.watch.stage("encode"):  # the projection is large, so it is read once for the whole part
                values = graph.project(in_batches(graph, graph.features, pixels, self._device)).cpu()
        about = {"skipped": samples.skipped, "fallbacks": fallbacks}
        return TemplateFile(
            _stored(values, self._settings.dtype, self.scale),
            samples.paths,
            samples.columns["subject"],
            about=about,
        )

    def parts(self, todo: list[range], progress: Progress) -> Iterator[tuple[range, TemplateFile]]:
        """On a GPU, the next part is decoded while the networks run."""
        settings = self._preprocessor.settled(self._settings, progress) if todo else self._settings
        with cluster(settings, needed=bool(todo)) as workers:
            if workers:
                yield from workers.map(settings, partial(_set_up, self.identity), _part, todo)
            else:
                decoded = prefetch_map(partial(self._decoded, progress=progress), todo, self._device)
                yield from zip(todo, map(self._encoded, decoded), strict=True)


def _set_up(identity: dict[str, Any], settings: EmbedSettings, device: torch.device) -> Embedding:
    job = Embedding(settings, device)
    if any(job.identity[key] != identity[key] for key in ("images_fingerprint", "encoder_fingerprint")):
        raise EarsweepError(
            f"{settings.data}: a worker sees other images or another encoder. All need the same files."
        )
    return job


def _part(job: Embedding, rows: range) -> TemplateFile:
    ((_, found),) = job.parts([rows], Progress())
    return found


def embed(settings: EmbedSettings, progress: Progress) -> EmbedResult:
    out = settings.out
    require_library(out)
    with use_device(settings.device) as device:
        job = Embedding(settings, device)
        watch, made, count = job.watch, fingerprint([job.identity]), len(job.samples)
        require_usable(job.samples, {}, settings.strict)
        if not settings.overwrite and out.exists():
            with suppress(EarsweepError):
                if (earlier := read_templates(out)).about.get("made") == made:
                    return _result(out, earlier, len(earlier.paths), watch)
        require_absent(out, settings.overwrite)
        _warn_of_rounding(job.encoder, settings.dtype)

        with job.unfinished.claim(job.identity, settings.overwrite):
            step = PART[device.type]
            spans = [range(start, min(start + step, count)) for start in range(0, count, step)]
            done = {rows: part for rows in spans if (part := job.unfinished.load(rows))}
            reused, todo = (
                sum(len(part.paths) for part in done.values()),
                [rows for rows in spans if rows not in done],
            )
            if reused:
                log.info("Resuming: %d finished images are reused.", reused)
            with progress.task("Embedding", sum(map(len, todo))) as advance:
                for rows, done[rows] in job.parts(todo, progress):
                    job.unfinished.save(rows, done[rows])
                    advance(len(rows))
            with watch.stage("write"):
                file = _joined([done[rows] for rows in spans], job, made)
                if len(file.paths):
                    write_templates(out, file)
        shutil.rmtree(job.unfinished.path)
    result = _result(out, file, reused, watch)
    if not result.images:
        raise NothingUsable(Samples(settings.data, "", {}, skipped=tuple(result.skipped)))
    warn_of_problems(result.skipped, file.about["fallbacks"])
    return result


def _joined(parts: list[TemplateFile], job: Embedding, made: str) -> TemplateFile:
    record = job.encoder.record
    return TemplateFile(
        np.concatenate([part.templates for part in parts]),
        [path for part in parts for path in part.paths],
        [subject for part in parts for subject in part.subjects],
        record["fingerprint"],
        {
            "scale": job.scale,
            "thresholds": record["thresholds"],
            "random_weights": any(model["network"]["random_weights"] for model in record["models"]),
            "made": made,
            **{name: job.identity[name] for name in ("align", "orient")},
            "skipped": [*job.samples.skipped, *(entry for part in parts for entry in part.about["skipped"])],
            "fallbacks": [entry for part in parts for entry in part.about["fallbacks"]],
        },
    )


def _result(out: Path, file: TemplateFile, reused: int, watch: Stopwatch) -> EmbedResult:
    skipped, (images, values) = [Skipped(*entry) for entry in file.about["skipped"]], file.templates.shape
    return EmbedResult(
        out, file.encoder, images, reused, values, values * file.templates.itemsize, skipped, watch.seconds()
    )
