"""Embed a set a part at a time: in this process or on a cluster, with finished parts kept for resuming."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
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
from earsweep.data.samples import SIDES
from earsweep.encoder.folder import EncoderFolder
from earsweep.pipeline.cluster import cluster
from earsweep.pipeline.preprocess import MASK_FOLDER, Part, Preprocessor
from earsweep.settings.encoding import EmbedSettings
from earsweep.store.atomic import read_arrays, write_arrays
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import OutputFolder
from earsweep.store.templates import DTYPES, TemplateFile, as_stored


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
        write_arrays(self._file(rows), templates=part.templates, quality=part.columns["quality"], rest=rest)

    def load(self, rows: range) -> TemplateFile | None:
        """Read a finished part. Returns None if it is missing or fails its checksum."""
        with suppress(Exception):
            saved = read_arrays(self._file(rows))
            paths, subjects, encoder, about = json.loads(saved["rest"].item())
            columns = {"quality": saved["quality"]}
            return TemplateFile(saved["templates"], paths, subjects, encoder, about, columns=columns)
        return None


class Embedding:
    """One `embed` job: its encoder, samples and preprocessor. Each worker builds its own."""

    def __init__(self, settings: EmbedSettings, device: torch.device) -> None:
        self._settings = settings
        self._device = device
        self.watch = Stopwatch(device)
        self.unfinished = _Unfinished(settings.out.with_name(f".{settings.out.name}.unfinished"))
        self.encoder = encoder = EncoderFolder(settings.encoder).load(settings.model)
        self.samples = read_data(settings, labelled=False)
        masks = self.unfinished.path / MASK_FOLDER
        self._preprocessor = Preprocessor(
            settings, self.samples, device, masks, encoder.preprocessing, encoder.orienter
        )
        encoder.graph.to(device)
        self.scale = encoder.record["int8_scale"] if settings.dtype == "int8" else 1.0
        own = encoder.record["fingerprint"]
        self.overrides = self._overrides()
        self.identity = {
            "encoder_fingerprint": fingerprint([own, self.overrides]) if self.overrides else own,
            "images_fingerprint": self.samples.fingerprint,
            "dtype": settings.dtype,
            "decoder": settings.decoder,
            **self._preprocessor.identity.to_json(),
        }
        limit = [] if settings.min_quality is None else [settings.min_quality]
        if limit:
            encoder.require_quality()
        self.fingerprint = fingerprint([self.identity, *limit])

    def _overrides(self) -> dict[str, Any]:
        """Return what differs from the encoder's own preprocessing, and so changes the templates."""
        used = self._preprocessor.identity
        own = self.encoder.preprocessing.named
        values = {name: getattr(used, name) for name in own}  # None where the alignment has no use for it
        changed = {name: value for name, value in values.items() if value not in (None, own[name])}
        if (
            changed.get("orient") == "auto"
        ):  # the encoder has no axis, so these images choose which side stays
            changed["images_fingerprint"] = self.samples.fingerprint
        return changed

    def _decoded(self, rows: range, progress: Progress) -> Part:
        with self.watch.stage("decode"):
            self._preprocessor.learn_orientation(progress)
            return self.encoder.read(self._preprocessor, rows, progress)

    def _encoded(self, part: Part) -> TemplateFile:
        samples = part.samples
        values, quality = np.empty((0, self.encoder.record["values"]), np.float32), np.empty(0, np.float32)
        if part.pixels:
            with self.watch.stage("encode"):
                values, quality = self.encoder.graph.encode(part.pixels, self._device)
        about = {
            "skipped": samples.skipped,
            "fallbacks": part.fallbacks,
            "uncertain_side": part.uncertain_side,
        }
        stored = as_stored(values, DTYPES[self._settings.dtype], self.scale)
        return TemplateFile(
            stored, samples.paths, samples.columns["subject"], about=about, columns={"quality": quality}
        )

    def parts(self, todo: list[range], progress: Progress) -> Iterator[tuple[range, TemplateFile]]:
        """Yield each range of rows with its templates. On a GPU, decoding overlaps the networks."""
        settings = self._preprocessor.for_workers(self._settings, progress) if todo else self._settings
        with cluster(settings, needed=bool(todo)) as workers:
            if workers:
                yield from workers.map(settings, partial(_set_up_worker, self.identity), _embed_part, todo)
            else:
                decoded = prefetch_map(partial(self._decoded, progress=progress), todo, self._device)
                yield from zip(todo, map(self._encoded, decoded), strict=True)

    def join(self, parts: list[TemplateFile]) -> TemplateFile:
        """Join all parts, given in order, into the whole template file."""
        record = self.encoder.record
        skipped = [entry for part in parts for entry in part.about["skipped"]]
        about = {
            "scale": self.scale,
            "thresholds": {} if self.overrides else record["thresholds"],
            "random_weights": any(model["network"]["random_weights"] for model in record["models"]),
            "made": self.fingerprint,
            "parameters": record.get("card", {}).get("parameters"),
            "data": os.path.relpath(self._settings.data.resolve(), self._settings.out.resolve().parent),
            **{name: self.identity[name] for name in ("align", "orient")},
            "skipped": [*self.samples.skipped, *skipped],
            "fallbacks": [entry for part in parts for entry in part.about["fallbacks"]],
        }
        if self.identity["orient"] == "auto":
            about["uncertain_side"] = [
                path for part in parts for path in part.about.get("uncertain_side", ())
            ]
        templates = np.concatenate([part.templates for part in parts])
        paths = [path for part in parts for path in part.paths]
        subjects = [subject for part in parts for subject in part.subjects]
        columns = {"digests": np.array([self.samples.digests[path] for path in paths], str)}
        if self.encoder.graph.has_quality:
            columns["quality"] = np.concatenate([part.columns["quality"] for part in parts])
        if "side" in self.samples.columns:
            sides = dict(zip(self.samples.paths, self.samples.columns["side"], strict=True))
            columns["sides"] = np.array([SIDES.get(sides[path].lower(), "") for path in paths], str)
        file = TemplateFile(
            templates, paths, subjects, self.identity["encoder_fingerprint"], about, columns=columns
        )
        return file if (limit := self._settings.min_quality) is None else _without_low_quality(file, limit)


def _without_low_quality(file: TemplateFile, limit: float) -> TemplateFile:
    """Move the images whose quality is below the limit to those that are skipped."""
    quality = file.columns["quality"]
    low = [
        (file.paths[row], f"its quality, {quality[row]:.4g}, is below --min-quality")
        for row in np.flatnonzero(quality < limit).tolist()
    ]
    kept = file.take(np.flatnonzero(quality >= limit).tolist())
    return replace(kept, about={**file.about, "skipped": [*file.about["skipped"], *low]})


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
