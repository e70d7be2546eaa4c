"""Embed a set a part at a time: in this process or on a cluster, with finished parts kept for resuming."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earsweep.core.batches import prefetch_map
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.reading import read_data
from earsweep.data.samples import Samples
from earsweep.encoder.folder import Encoder, EncoderFolder
from earsweep.pipeline.cluster import cluster
from earsweep.pipeline.preprocess import MASK_FOLDER, Part, Preprocessor
from earsweep.settings.encoding import EmbedSettings
from earsweep.store.atomic import read_arrays, write_arrays
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import OutputFolder
from earsweep.store.templates import DTYPES, TemplateFile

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
        rest = json.dumps([part.paths, part.subjects, "", part.about])
        write_arrays(self._file(rows), templates=part.templates, rest=rest)

    def load(self, rows: range) -> TemplateFile | None:
        """None for a part that is missing or fails its checksum."""
        with suppress(Exception):
            saved = read_arrays(self._file(rows))
            return TemplateFile(saved["templates"], *json.loads(saved["rest"].item()))
        return None


def _stored(templates: torch.Tensor, dtype: str, scale: float) -> np.ndarray:
    if not templates.isfinite().all():
        raise EarsweepError("The encoder gives NaN or infinite values. Check its model.")
    values = (templates * scale).round().clamp(-127, 127) if dtype == "int8" else templates
    return values.numpy().astype(DTYPES[dtype])


class Embedding:
    """All that is needed to embed any rows of the samples."""

    def __init__(self, settings: EmbedSettings, device: torch.device) -> None:
        self._settings, self._device, out = settings, device, settings.out
        self.watch = Stopwatch(device)
        self.unfinished = _Unfinished(out.with_name(f".{out.name}.unfinished"))
        self.encoder: Encoder = EncoderFolder(settings.encoder).load(settings.model)
        self.samples: Samples = read_data(settings, labelled=False)
        masks, encoder = self.unfinished.path / MASK_FOLDER, self.encoder
        self._preprocessor = Preprocessor(
            settings, self.samples, device, masks, encoder.preprocessing, encoder.orienter
        )
        encoder.graph.to(device)
        self.scale = encoder.record["int8_scale"] if settings.dtype == "int8" else 1.0
        self.identity = {
            "encoder_fingerprint": encoder.record["fingerprint"],
            "images_fingerprint": self.samples.fingerprint,
            "dtype": settings.dtype,
            "decoder": settings.decoder,
            **self._preprocessor.identity.to_json(),
        }
        self.fingerprint = fingerprint([self.identity])

    def _decoded(self, rows: range, progress: Progress) -> Part:
        with self.watch.stage("decode"):
            return self.encoder.read(self._preprocessor, rows, progress)

    def _encoded(self, part: Part) -> TemplateFile:
        samples, pixels, fallbacks = part
        graph, values = self.encoder.graph, torch.empty(0, self.encoder.record["values"])
        if pixels:
            with self.watch.stage("encode"):  # the projection is large, so it is read once for the whole part
                values = graph.project(graph.batched_features(pixels, self._device)).cpu()
        about = {"skipped": samples.skipped, "fallbacks": fallbacks}
        stored = _stored(values, self._settings.dtype, self.scale)
        return TemplateFile(stored, samples.paths, samples.columns["subject"], about=about)

    def parts(self, todo: list[range], progress: Progress) -> Iterator[tuple[range, TemplateFile]]:
        """On a GPU, the next part is decoded while the networks run."""
        settings = self._preprocessor.for_workers(self._settings, progress) if todo else self._settings
        with cluster(settings, needed=bool(todo)) as workers:
            if workers:
                yield from workers.map(settings, partial(_set_up_worker, self.identity), _embed_part, todo)
            else:
                decoded = prefetch_map(partial(self._decoded, progress=progress), todo, self._device)
                yield from zip(todo, map(self._encoded, decoded), strict=True)

    def join(self, parts: list[TemplateFile]) -> TemplateFile:
        """The whole template file."""
        record = self.encoder.record
        return TemplateFile(
            np.concatenate([part.templates for part in parts]),
            [path for part in parts for path in part.paths],
            [subject for part in parts for subject in part.subjects],
            record["fingerprint"],
            {
                "scale": self.scale,
                "thresholds": record["thresholds"],
                "random_weights": any(model["network"]["random_weights"] for model in record["models"]),
                "made": self.fingerprint,
                **{name: self.identity[name] for name in ("align", "orient")},
                "skipped": [
                    *self.samples.skipped,
                    *(entry for part in parts for entry in part.about["skipped"]),
                ],
                "fallbacks": [entry for part in parts for entry in part.about["fallbacks"]],
            },
        )


def _set_up_worker(identity: dict[str, Any], settings: EmbedSettings, device: torch.device) -> Embedding:
    job = Embedding(settings, device)
    if any(job.identity[key] != identity[key] for key in ("images_fingerprint", "encoder_fingerprint")):
        raise EarsweepError(
            f"{settings.data}: a worker sees other images or another encoder. All need the same files."
        )
    return job


def _embed_part(job: Embedding, rows: range) -> TemplateFile:
    ((_, found),) = job.parts([rows], Progress())
    return found
