"""Bring `embed`'s output into line with DATA: reuse what is finished, embed the rest, and write it."""

import logging
import shutil
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core import tuning
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.samples import Samples
from earsweep.encoder.embedding import EmbedJob
from earsweep.encoder.ledger import Ledger
from earsweep.encoder.parts import EarlierFile, Part
from earsweep.imaging.pixels import NothingUsable
from earsweep.store.shards import write_shards
from earsweep.store.templates import write_templates

log = logging.getLogger(__name__)

_GONE = "No such file"  # how the reason begins for a manifest's image that has been deleted
# The keys of `about` that are earsweep's own, but that `_about` does not always give.
_OPTIONAL = ("format", "format_version", "data", "inputs", "low_quality", "orientation", "uncertain_side")


class TemplateWriter:
    """Writes one job's templates to `out`. The caller holds its lock, and has called the job's `choose`.

    An earlier file is replaced at one stroke, once the new one is whole.
    """

    def __init__(self, job: EmbedJob, out: Path, shard_rows: int | None, watch: Stopwatch) -> None:
        self._job = job
        self._out = out
        self._shard_rows = shard_rows
        self._watch = watch
        settings = job.settings
        self.ledger = Ledger(
            job.samples, job.preprocessor.input_digests, settings.precision, settings.min_quality
        )
        self.reused = 0
        self._kept_about: dict[str, Any] = {}  # of an earlier file, to which another tool may have added

    @property
    def precision(self) -> str:
        """The precisions that the kept templates were computed in, with commas between."""
        return ",".join(sorted({name for names in self.ledger.precisions for name in names.split(",")}))

    def write(self, earlier: EarlierFile | None, progress: Progress) -> None:
        job, ledger = self._job, self.ledger
        if earlier:
            self._kept_about = {key: value for key, value in earlier.about.items() if key not in _OPTIONAL}
        with self._watch.stage("check"):
            may_stay = earlier is not None and self._reuse_file(earlier)
        if not may_stay:
            self._require_update(earlier)
        identity = {"encoder_fingerprint": job.fingerprint, "decoder": job.settings.decoder}
        identity |= {name: job.chosen[name] for name in ("dtype", "scale")}
        job.unfinished.path.mkdir(0o700, exist_ok=True)  # `out` may be closed to other users
        with job.unfinished.claim(identity, job.settings.overwrite):
            new = ledger.missing
            with self._watch.stage("check"):
                self._reuse_parts()
            self.reused = int(ledger.is_kept.sum())
            if len(ledger.missing):
                job.preprocessor.make_masks(progress, new.tolist())
            steps = self._embed_missing(progress)
            if earlier and may_stay:  # only files that it skipped are left, and they may be usable by now
                deque(steps, 0)
                may_stay = [*map(list, ledger.notes()["skipped"])] == earlier.about["skipped"]
            if not may_stay:
                self._require_update(earlier)
                self._write(steps)
        shutil.rmtree(job.unfinished.path)
        if not ledger.is_kept.any():
            raise NothingUsable(Samples(job.samples.source, "", {}, skipped=tuple(ledger.notes()["skipped"])))

    def _reuse_file(self, earlier: EarlierFile) -> bool:
        """Reuse the earlier file, and return whether it may need no change at all."""
        stays, paths = self.ledger.reuse_file(earlier), self._job.samples.paths
        skipped = {path for path, _ in earlier.about["skipped"]}
        stays = stays and earlier.shard_rows == self._shard_rows
        return stays and all(paths[row] in skipped for row in self.ledger.missing)

    def _require_update(self, earlier: EarlierFile | None) -> None:
        if earlier and not self._job.settings.update:
            raise EarsweepError(
                f"{self._out}: exists, and was made from other images or with other settings. Add --update "
                "to bring it into line, or --overwrite to start afresh, or choose another --out."
            )

    def _reuse_parts(self) -> None:
        """Reuse what a stopped command had finished, and go on in the precision that it chose."""
        job, before = self._job, self.ledger.precisions.copy()
        for part, load in job.unfinished.parts():
            self.ledger.reuse(part, load)
        if found := self.ledger.precisions - before:
            log.info("Resuming: %d finished images are reused.", found.total())
            ((precision, _),) = found.most_common(1)
            if precision in ("fp32", *tuning.FAST_PRECISIONS(job.device)):
                job.runner.precision = precision

    def _embed_missing(self, progress: Progress) -> Iterator[None]:
        """Embed, save and note one part at each step."""
        job, rows = self._job, self.ledger.missing
        parts = job.parts(rows)
        with progress.task("Embedding", len(rows)) as advance:
            while True:
                with self._watch.stage("encode"):
                    if not (found := next(parts, None)):
                        return
                own, part = found
                with self._watch.stage("write"):
                    self._require_readable(own, part)
                    part = part._replace(inputs=np.array(job.preprocessor.input_digests(own.tolist()), str))
                    self.ledger.add(own, part, job.unfinished.save(part))
                advance(len(own))
                yield

    def _require_readable(self, rows: np.ndarray, part: Part) -> None:
        """Raise rather than drop the template of a file that is still there, but cannot be read just now."""
        unread = self.ledger.was_kept[rows] & (part.digests == "")
        for path, reason in zip(part.paths[unread], part.problems[unread], strict=True):
            if not reason.startswith(_GONE):
                remedy = f"Fix or remove it, and run the same command again. {self._out} is as it was."
                raise EarsweepError(f"{self._job.samples.source}: {path}: {reason}. {remedy}")

    def _about(self) -> dict[str, Any]:
        job = self._job
        notes = self.ledger.notes()
        if job.preprocessor.identity.orient != "auto":
            del notes["uncertain_side"]
        if not notes["low_quality"]:
            del notes["low_quality"]
        own = {**job.empty_file().about, **job.chosen, "precision": self.precision, **notes}
        return own | {key: value for key, value in self._kept_about.items() if key not in own}

    def _write(self, steps: Iterator[None]) -> None:
        job, ledger = self._job, self.ledger
        like, has_quality, marks = job.empty_file(), job.encoder.graph.has_quality, job.training_marks()
        rows = ledger.blocks(steps, self._shard_rows or len(job.samples) + 1)
        blocks = (ledger.gather(own, like, has_quality, marks) for own in rows)
        if self._shard_rows:
            write_shards(self._out, blocks, self._shard_rows, self._about)
            return
        for file in blocks:
            with self._watch.stage("write"):
                write_templates(self._out, replace(file, about={**file.about, **self._about()}))
