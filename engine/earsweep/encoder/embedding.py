"""Embed rows of a set a part at a time, in this process or on a cluster."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earsweep.core import limits, tuning
from earsweep.core.batches import prefetch_map, split_rows
from earsweep.core.device import move_module
from earsweep.core.errors import EarsweepError
from earsweep.core.paths import without_root
from earsweep.core.progress import Progress
from earsweep.data.reading import read_data
from earsweep.data.samples import Samples, evenly_spaced, short_digests
from earsweep.encoder.folder import EncoderBundle
from earsweep.encoder.from_model import chosen_encoder
from earsweep.encoder.ledger import TrainingMarks
from earsweep.encoder.parts import EarlierFile, Part, UnfinishedFolder
from earsweep.encoder.runner import Encoded, Runner
from earsweep.encoder.stages import StageClock
from earsweep.imaging.pixels import require_usable, stream_batch
from earsweep.locating.crop_check import require_ear_crops
from earsweep.pipeline.cluster import cluster
from earsweep.pipeline.exclusions import filtered_people_with
from earsweep.pipeline.preprocess import MASK_FOLDER, Preprocessor
from earsweep.scoring.comparator import MAX_NARROW
from earsweep.settings.encoding import EmbedSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.templates import DTYPES, TemplateFile, as_stored

log = logging.getLogger(__name__)

SCALE_SAMPLE = 256  # images that set the int8 scale of a model that was not fitted
SCALE_HEADROOM = 1.5  # over their largest value


class EmbedJob:
    """One `embed` job: its encoder, its samples and their stream. Each worker builds its own.

    `samples` and `encoder` stand in for those that the settings name.
    """

    def __init__(
        self,
        settings: EmbedSettings,
        device: torch.device,
        samples: Samples | None = None,
        encoder: EncoderBundle | None = None,
    ) -> None:
        self.settings = settings
        self.device = device
        out = settings.out or Path("templates")
        self.unfinished = UnfinishedFolder(out.with_name(f".{out.name}.unfinished"))
        listed = samples or read_data(settings, False, limit=limits.MAX_EMBEDDED_IMAGES)
        self._listed = self.samples = listed
        if listed.layout == "manifest":
            self.samples = replace(listed, columns={**listed.columns, "path": without_root(listed.paths)})
        self.encoder = encoder = encoder or chosen_encoder(settings)
        if settings.min_quality is not None:
            encoder.require_quality()
        # Every batch is padded to this size, which a small set need not pay for.
        self.batch = min(settings.batch or tuning.ENCODER_BATCH(device), 2 * len(self.samples))
        self._stream_batch = stream_batch(self.batch)
        masks, trained = self.unfinished.path / MASK_FOLDER, encoder.preprocessing
        self.preprocessor = Preprocessor(
            settings, listed, device, masks, trained, encoder.orienter, self._stream_batch
        )
        graph = move_module(encoder.graph, device)
        self.runner = Runner(graph, device, settings.precision, self.batch, fixed=True)
        self.clock = StageClock()
        self.overrides = self._overrides()
        self.chosen: dict[str, Any] = {}  # the entries of `about` that `choose` settles
        if settings.strict:
            require_usable(self.samples, {}, strict=True)

    def check_crops(self) -> None:
        """Raise if an encoder of ears is given photographs.

        Where `fit` did not record what it saw, sides or maps tell that it was crops, but not of what.
        """
        own, recorded = self.encoder.preprocessing, self.encoder.record["ear_crops"]
        has_sides = own.axis is not None and bool(own.axis.any())
        takes_crops = bool(own.map or has_sides) if recorded is None else recorded
        if (
            takes_crops
            and self.preprocessor.identity.align != "eye"
            and not self.encoder.graph.has_random_weights
        ):
            require_ear_crops(self.samples, self.settings.bit_depth, or_eyes=recorded is None)

    def _overrides(self) -> dict[str, Any]:
        """Return what differs from the encoder's own preprocessing, and so changes the templates."""
        used = self.preprocessor.identity
        own = self.encoder.preprocessing.named
        values = {name: getattr(used, name) for name in own}  # None where the alignment has no use for it
        return {name: value for name, value in values.items() if value not in (None, own[name])}

    def dtype(self, earlier: EarlierFile | None) -> str:
        """Choose how to store the templates. A sweep's narrow row may have all its scores near 1."""
        settings, graph = self.settings, self.encoder.graph
        rows = graph.heads if graph.projection is None and (settings.encoder or settings.layers) else []
        chosen = settings.dtype or (earlier and earlier.about["dtype"])
        if not any(head.width <= MAX_NARROW and not head.config["centred"] for head in rows):
            return chosen or (earlier.dtype if earlier else "fp16")
        if chosen and chosen != "fp32":
            text = "These templates are narrow and not centred, so %s can spoil them. Use --dtype fp32."
            log.warning(text, chosen)
        return chosen or "fp32"

    def template_bytes(self, dtype: str) -> int:
        return self.encoder.record["values"] * np.dtype(DTYPES[dtype]).itemsize

    def choose(self, dtype: str, earlier: Mapping[str, Any], progress: Progress) -> None:
        """Settle what all templates of a file share, from an `earlier` file's `about` or the images."""
        self.chosen = {"dtype": dtype, "scale": 1.0}
        if self.overrides.get("orient") == "auto":  # the encoder has no axis, so these images give one
            if not (learned := earlier.get("orientation")):
                self.preprocessor.learn_orientation(progress)
                found, images = self.preprocessor.preprocessing, self.preprocessor.orientation_sample()
                assert found.axis is not None
                learned = {"axis": found.axis.tolist(), "margin": found.margin, "images": images.fingerprint}
            self.preprocessor.use_orientation(torch.tensor(learned["axis"]), learned["margin"])
            self.chosen["orientation"] = learned
            self.overrides["images_fingerprint"] = learned["images"]
        if dtype == "int8":
            known = self.encoder.record["int8_scale"]
            known = known or (earlier.get("dtype") == dtype and earlier["scale"])
            self.chosen["scale"] = known or self._int8_scale(progress)

    def _int8_scale(self, progress: Progress) -> float:
        self.preprocessor.make_masks(progress)
        rows, graph = evenly_spaced(len(self.samples), SCALE_SAMPLE), self.encoder.graph
        runner = Runner(graph, self.device, "fp32", self.batch, fixed=True)
        found = runner(self.preprocessor.batches(rows, graph.sizes))
        peak = max(float(np.abs(each.templates).max(initial=0)) for each in found)
        return float(round(127 / min(1.0, SCALE_HEADROOM * peak or 1.0)))  # whole, so alike on all devices

    def training_marks(self) -> TrainingMarks | None:
        """Return what tells the images that the encoder learned from, if it learned from any."""
        samples = self._listed
        digests = self.encoder.training_digests(samples)
        people = filtered_people_with(self.settings, samples, digests)
        rows = {row for row, person in enumerate(samples.persons if people else ()) if person in people}
        return TrainingMarks(digests, rows) if digests else None

    @property
    def fingerprint(self) -> str:
        """What the file holds as its `encoder`."""
        own = self.encoder.record["fingerprint"]
        return fingerprint([own, self.overrides]) if self.overrides else own

    def empty_file(self) -> TemplateFile:
        """Return a file with no rows, whose `about` has all that does not depend on the images."""
        record, made, settings = self.encoder.record, self.preprocessor.identity, self.settings
        about = {
            **{name: self.chosen[name] for name in ("dtype", "scale")},
            "thresholds": {} if self.overrides else record["thresholds"],
            "random_weights": self.encoder.graph.has_random_weights,
            "parameters": record["card"] and record["card"]["parameters"],
            "align": made.align,
            "orient": made.orient,
        }
        # A URL may hold a password, and without its annotations DATA would show whole photographs.
        if isinstance(settings.data, Path) and settings.out and not settings.boxes:
            way = Path(os.path.relpath(settings.data.resolve(), settings.out.resolve().parent))
            if set(way.parts[:-1]) <= {".."}:  # it names no folder but DATA itself
                about["data"] = way.as_posix()
        templates = np.empty((0, record["values"]), DTYPES[self.chosen["dtype"]])
        return TemplateFile(templates, [], [], self.fingerprint, about)

    def _as_part(self, encoded: Encoded) -> Part:
        batch, fallbacks = encoded.aligned.batch, encoded.aligned.fallbacks
        known = self.samples.paths
        paths = [known[row] for row in batch.rows]
        problems = np.array([batch.unusable.get(row, "") for row in batch.rows], str)
        stored = as_stored(encoded.templates, DTYPES[self.chosen["dtype"]], self.chosen["scale"])

        def spread(values: np.ndarray) -> np.ndarray:
            """Give the unusable rows zeros."""
            every = np.zeros((len(paths), *values.shape[1:]), values.dtype)
            every[problems == ""] = values
            return every

        return Part(
            paths=np.array(paths, str),
            digests=np.array(short_digests(paths, batch.digests), str),
            inputs=np.full(len(paths), ""),
            templates=spread(stored),
            quality=spread(encoded.quality.astype(np.float32)),
            problems=problems,
            fallbacks=np.array([fallbacks.get(row, "") for row in batch.rows], str),
            uncertain=spread(encoded.uncertain.astype(bool)),
            precisions=np.where(problems == "", encoded.precision, ""),
        )

    def stream(self, rows: np.ndarray) -> Iterator[Part]:
        """Yield the results of these rows, a batch at a time. This is where the stream's stages meet."""
        batches = self.clock.before_network(self.preprocessor.batches(rows, self.encoder.graph.sizes))
        return self.clock.after_network(map(self._as_part, self.runner(batches)))

    def parts(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Part]]:
        """Yield some of the rows at a time, with their results. On a GPU, the caller's work overlaps them."""
        batches = max(1, tuning.PART(self.device) // self._stream_batch)
        shares = split_rows(rows, batches * self._stream_batch)
        settings = self.preprocessor.for_workers(self.settings) if shares else self.settings
        with cluster(settings, needed=bool(shares)) as workers:
            if workers:
                set_up = partial(_set_up_worker, self._listing, self.chosen, self.runner.precision)
                yield from workers.map(settings, set_up, _embed_part, shares)
            elif shares:
                stream = self.stream(rows)

                def take(own: np.ndarray) -> tuple[np.ndarray, Part]:
                    return own, Part.joined([*islice(stream, None if own is shares[-1] else batches)])

                yield from prefetch_map(take, shares, self.device)

    @property
    def _listing(self) -> str:
        """A digest of what every worker must see alike."""
        paths = self.samples.paths
        pieces = (paths[start : start + 2**16] for start in range(0, len(paths), 2**16))
        return fingerprint([self.fingerprint, fingerprint(pieces)])


def _set_up_worker(
    listing: str, chosen: dict[str, Any], precision: str | None, settings: EmbedSettings, device: torch.device
) -> EmbedJob:
    job = EmbedJob(settings, device)
    job.choose(chosen["dtype"], chosen, Progress())
    job.runner.precision = precision
    if job._listing != listing:
        raise EarsweepError(
            f"{settings.data}: a worker sees other images or another encoder. All need the same files."
        )
    return job


def _embed_part(job: EmbedJob, rows: np.ndarray) -> Part:
    return Part.joined([*job.stream(rows)])
