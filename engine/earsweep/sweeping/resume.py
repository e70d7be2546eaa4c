"""A sweep's run folder while it is written: which rows an earlier command finished, and which are missing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from earsweep.allpairs.plan import Plan
from earsweep.core.device import peak_memory, provenance
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import format_bytes
from earsweep.core.timing import Stopwatch
from earsweep.data.trials import trial_list
from earsweep.pipeline.inputs import ImageInput, LoadedInput
from earsweep.store.folder import Record
from earsweep.store.rows import Row
from earsweep.store.run import RowScores, RunFolder, TrialTable
from earsweep.sweeping.spec import LoadedSpec, SweepSpec

log = logging.getLogger(__name__)


class _NoImages(NamedTuple):
    """The source of a finished run. It is only asked if rows vanish before the folder is locked."""

    out: Path

    def feed(self, *_: object) -> None:
        raise EarsweepError(f"{self.out}: rows were removed while it was opened. Run the command again.")


class SweepRun:
    """A sweep's run folder. Opening it raises if it holds another run, and writing needs `claim`."""

    def __init__(self, spec: SweepSpec, out: Path | None, overwrite: bool) -> None:
        self.folder = folder = RunFolder(out or Path())
        self._overwrite = overwrite
        self._count = len(spec.rows)
        earlier = folder.resumed_record(spec.stored_identity(folder, overwrite), overwrite) if out else {}
        self.mirrored: list[str] | None = earlier.get("mirrored")
        self.finished = folder.finished_rows(self._count) if earlier else {}
        self.reused = 0
        self._earlier = earlier

    @property
    def missing(self) -> set[int]:
        return range(self._count) - self.finished.keys()

    def without_images(self, spec: SweepSpec) -> LoadedSpec | None:
        """Return the spec of a finished run without decoding, or None if the images are needed.

        A run with skipped images or fallbacks needs them, since `--strict` and the warnings rest on those.
        """
        earlier = self._earlier
        is_clean = earlier.get("skipped") == [] and earlier.get("fallbacks") == 0 and not spec.samples.skipped
        if self.missing or not (isinstance(spec.inputs, ImageInput) and earlier.get("complete") and is_clean):
            return None
        decoder = earlier["backends"]["decoder"]
        loaded = LoadedInput(spec.samples, _NoImages(self.folder.path), decoder, earlier["mirrored"], [])
        return LoadedSpec(**vars(spec), loaded=loaded)

    @contextmanager
    def claim(self, spec: LoadedSpec, settings: Record) -> Iterator[None]:
        """Lock the folder, and write all that is known before any row is scored."""
        folder, samples = self.folder, spec.samples
        trials = trial_list(spec.protocol)
        if spec.pairs is not spec.protocol:
            count = f"{len(trials.pairs):,}"
            log.warning("SIFT is slow, so it scores only the trial list of %s pairs.", count)
        with folder.claim(spec.stored_identity(folder, self._overwrite), self._overwrite):
            # The finished rows were read before the lock was taken, and may be gone since.
            self.finished = {n: row for n, row in self.finished.items() if folder.row_file(n).exists()}
            self.reused = len(self.finished)
            if self.reused:
                log.info("Resuming: %d finished rows are reused.", self.reused)
            more = {"working_directory": folder.relative(Path()), "rows_reused": self.reused}
            folder.update(**_description(spec, settings), **more, complete=False)
            if spec.loaded.uncertain_side is not None:  # a resumed run keeps the earlier list
                folder.update(uncertain_side=spec.loaded.uncertain_side)
            folder.save_list("skipped", samples.skipped)
            folder.save_list("fallbacks", spec.loaded.fallbacks)
            folder.save_trials(TrialTable.of(trials.pairs, trials.genuine, samples.columns, samples.persons))
            yield

    def start(self, plan: Plan) -> None:
        """Record the plan's passes, and tell the user what the budget means for them."""
        if plan.peak > plan.budget:
            log.warning("The smallest possible step exceeds the budget: expect %s.", format_bytes(plan.peak))
        if plan.passes > 1:
            log.info("%s of memory holds the layers in %d passes.", format_bytes(plan.budget), plan.passes)
        self.folder.update(passes=plan.passes)

    def save(self, number: int, row: Row, scores: RowScores) -> None:
        self.folder.save_row(number, row, scores)
        self.finished[number] = row

    def finish(self, spec: LoadedSpec, watch: Stopwatch) -> list[Row]:
        """Write `results.csv`, mark the run as complete, and return its rows."""
        rows = [self.finished[number] for number in range(self._count)]
        self.folder.save_results(rows)
        self.folder.update(backends=_backends(spec), timings=watch.seconds())
        self.folder.update(peak_memory=peak_memory(watch.device), complete=True)
        return rows


def _backends(spec: LoadedSpec) -> dict[str, str]:
    return {"device": str(spec.backend.device), "decoder": spec.loaded.decoder, **spec.backend.names()}


def _description(spec: LoadedSpec, given: Record) -> Record:
    samples, identity = spec.samples, spec.identity.to_json()
    resolved = {name: identity[name] for name in given.keys() & identity.keys() - {"protocol", "layers"}}
    return {
        "settings": given | resolved | {"memory": spec.budget},
        **provenance(spec.backend.device),
        "backends": _backends(spec),
        "images": len(samples),
        "subjects": len(set(samples.columns["subject"])),
        "genuine": spec.protocol.count(True),
        "impostor": spec.protocol.count(False),
        "skipped": samples.skipped,
        "training": asdict(spec.inputs.training),
        "fallbacks": len(spec.loaded.fallbacks),
        "mirrored": spec.loaded.mirrored,
        "rows": len(spec.rows),
    }
