"""Bring `embed`'s output into line with DATA: reuse what is finished, embed the rest, and write it."""

import logging
import shutil
import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from earsweep.core import tuning
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import format_bytes, free_host_memory
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.samples import Samples
from earsweep.encoder.embedding import EmbedJob
from earsweep.encoder.ledger import Ledger
from earsweep.encoder.parts import EarlierFile, Part
from earsweep.encoder.stages import StageClock, bottleneck
from earsweep.imaging.pixels import NothingUsable
from earsweep.store.atomic import require_absent
from earsweep.store.shards import shard_record, write_shards
from earsweep.store.template_formats import require_fits
from earsweep.store.templates import write_templates

log = logging.getLogger(__name__)

_GONE = "No such file"  # how the reason begins for a manifest's image that has been deleted
# The keys of `about` that are earsweep's own, but that `_about` does not always give.
_OPTIONAL = ("format", "format_version", "data", "inputs", "low_quality", "orientation", "uncertain_side")


class Throughput(NamedTuple):
    """The speed of one job, from its first image to its finished file."""

    images: int  # that it embedded, and did not reuse
    seconds: float
    stages: dict[str, float] | None  # the seconds that each was busy; None if workers ran them

    @property
    def images_per_second(self) -> float | None:
        return self.images / self.seconds if self.images else None

    @property
    def bottleneck(self) -> str | None:
        return bottleneck(self.stages) if self.images and self.stages else None


class TemplateWriter:
    """Writes one job's templates to `out`. The caller holds its lock.

    An earlier file is replaced at one stroke, once the new one is whole.
    """

    def __init__(self, job: EmbedJob, out: Path, watch: Stopwatch) -> None:
        self._job = job
        self._out = out
        self._watch = watch
        settings, shards = job.settings, shard_record(out) or {}
        self._shard_rows: int | None = settings.shard_rows or shards.get("shard_rows")
        self._earlier = self._earlier_file(is_finished=shards.get("complete", True))
        self.ledger = Ledger(
            job.samples, job.preprocessor.input_digests, settings.precision, settings.min_quality
        )
        self.reused = 0

    @property
    def precision(self) -> str:
        """The precisions that the kept templates were computed in, with commas between."""
        return ",".join(sorted({name for names in self.ledger.precisions for name in names.split(",")}))

    def _earlier_file(self, is_finished: bool) -> EarlierFile | None:
        """Open the earlier output that this command builds on. Raise if `out` holds anything else."""
        out, settings = self._out, self._job.settings
        require_absent(out, overwrite=True)
        if settings.overwrite or not out.exists() or not is_finished:
            return None
        with nullcontext() if settings.update else suppress(EarsweepError):
            return EarlierFile(out)
        require_absent(out, overwrite=False)
        return None

    def _require_room(self, dtype: str) -> None:
        """Raise before any work if the file, or one shard, could not be put together at the end."""
        job = self._job
        count = min(len(job.samples), self._shard_rows or len(job.samples))
        require_fits(self._out, count, job.encoder.record["values"], dtype)
        if (needed := 2 * count * job.template_bytes(dtype)) > (free := free_host_memory()):
            sizes = f"need {format_bytes(needed)} of memory at once, and {format_bytes(free)} is free"
            remedy = "Write a .parquet with fewer --shard-rows."
            raise EarsweepError(f"{self._out}: {count:,} templates {sizes}. {remedy}")

    def _prepare(self, progress: Progress) -> None:
        """Settle what all templates share, and raise if those of the earlier file differ in it."""
        job, earlier = self._job, self._earlier
        self._require_room(dtype := job.dtype(earlier))
        job.choose(dtype, earlier.about if earlier else {}, progress)
        if earlier and (earlier.encoder, earlier.dtype) != (job.fingerprint, dtype):
            raise EarsweepError(
                f"{self._out}: exists, and was made with another encoder, preprocessing or --dtype. "
                "Choose another --out, or add --overwrite to start afresh."
            )
        if job.overrides and job.settings.encoder:
            log.warning("These templates get their own fingerprint, and not the encoder's thresholds.")

    def write(self, progress: Progress) -> Throughput:
        job, ledger, earlier = self._job, self.ledger, self._earlier
        self._prepare(progress)
        with self._watch.stage("check"):
            may_stay = earlier is not None and self._reuse_file(earlier)
        if not may_stay:
            self._require_update()
        identity = {"encoder_fingerprint": job.fingerprint, "decoder": job.settings.decoder}
        identity |= {name: job.chosen[name] for name in ("dtype", "scale")}
        job.unfinished.path.mkdir(0o700, exist_ok=True)  # `out` may be closed to other users
        with job.unfinished.claim(identity, job.settings.overwrite):
            new = ledger.missing
            with self._watch.stage("check"):
                self._reuse_parts()
            self.reused = int(ledger.is_kept.sum())
            start, job.clock = time.perf_counter(), StageClock()
            if len(ledger.missing):
                job.preprocessor.make_masks(progress, new.tolist())
            masked = time.perf_counter()
            steps = self._embed_missing(progress)
            if earlier and may_stay:  # only files that it skipped are left, and they may be usable by now
                deque(steps, 0)
                may_stay = [*map(list, ledger.notes()["skipped"])] == earlier.about["skipped"]
            if not may_stay:
                self._require_update()
                self._write(steps)
            throughput = self._throughput(time.perf_counter() - start, masked - start)
        shutil.rmtree(job.unfinished.path)
        if not ledger.is_kept.any():
            raise NothingUsable(Samples(job.samples.source, "", {}, skipped=tuple(ledger.notes()["skipped"])))
        return throughput

    def _throughput(self, seconds: float, masking: float) -> Throughput:
        """Sum up a job of so many seconds. What it did not spend on masks or in the stream, it wrote."""
        stages, settings = self._job.clock.seconds(), self._job.settings
        ran_here = not (settings.workers or settings.scheduler)
        stages["network"] += masking
        stages["write"] = seconds - masking - self._watch.seconds().get("encode", 0.0)
        return Throughput(int(self.ledger.is_kept.sum()) - self.reused, seconds, stages if ran_here else None)

    def _reuse_file(self, earlier: EarlierFile) -> bool:
        """Reuse the earlier file, and return whether it may need no change at all."""
        stays, paths = self.ledger.reuse_file(earlier), self._job.samples.paths
        skipped = {path for path, _ in earlier.about["skipped"]}
        stays = stays and earlier.shard_rows == self._shard_rows
        return stays and all(paths[row] in skipped for row in self.ledger.missing)

    def _require_update(self) -> None:
        if self._earlier and not self._job.settings.update:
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
        before = self._earlier.about if self._earlier else {}  # another tool may have added to it
        return own | {key: value for key, value in before.items() if key not in (*own, *_OPTIONAL)}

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
