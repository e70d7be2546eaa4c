"""Score rows of a finished run again, keeping every score: for exact fusion and for other tools."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earsweep.core.errors import EarsweepError
from earsweep.core.memory import format_bytes
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.protocols import NAMED, Protocol
from earsweep.data.reading import is_store
from earsweep.data.trials import trial_list
from earsweep.scoring.norms import NORMS
from earsweep.scoring.reducers import AllScores
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.run import RunFolder
from earsweep.store.templates import is_template_file
from earsweep.sweeping.executor import Executor
from earsweep.sweeping.spec import SweepSpec


def run_settings(run: RunFolder, changes: Mapping[str, Any]) -> SweepSettings:
    """The settings that made a run. A change of None changes nothing."""
    known = {entry.name for entry in fields(SweepSettings)}
    given = {name: value for name, value in run.record()["settings"].items() if name in known}
    for name in ("data", "masks", "landmarks"):
        given[name] = given[name] and run.given_path(name)
    for name in ("protocol", "segmenter", "model"):  # a name or a file; a run is often named after its model
        if given[name] and given[name] not in NAMED and run.given_path(name).is_file():
            given[name] = run.given_path(name)
    given |= {"out": run.path, **dict.fromkeys(("overwrite", "memory", "by", "workers", "scheduler"))}
    if given["norms"][0] not in NORMS:  # the model brings its own
        given["norms"] = None
    if is_template_file(given["data"]) or is_store(given["data"]):  # they bring their own
        given |= dict.fromkeys(("model", "align", "orient"))
    return SweepSettings.parse(given | {name: value for name, value in changes.items() if value is not None})


def reopen(run: RunFolder, changes: Mapping[str, Any], device: torch.device) -> SweepSpec:
    """The run's job again. Raises if its images, masks or weights are gone or have changed."""
    job = SweepSpec(run_settings(run, changes), device)
    if changed := run.changes(job.identity | {"model": run.record()["identity"]["model"]}):  # a file may move
        raise EarsweepError(f"{run.path}: its inputs are not as they were ({'; '.join(changed)}).")
    return job


def require_space(folder: Path, scores: int) -> None:
    if 4 * scores > (free := shutil.disk_usage(folder).free):
        raise EarsweepError(
            f"{folder}: the scores need {format_bytes(4 * scores)} of disk, and {format_bytes(free)} is free."
        )


def all_scores(
    run: RunFolder, job: SweepSpec, numbers: Sequence[int], scratch: Path, progress: Progress
) -> tuple[Protocol, dict[int, np.ndarray]]:
    """The pairs that the run scored, and each row's scores in the order of `numbered_pairs`.

    The scores lie in nameless files in `scratch`, which the system frees however the process ends.
    """
    loaded = job.inputs.open(progress, run.record())
    whole = job.protocol(loaded.samples)
    protocol, items = job.affordable(whole), job.items(numbers)
    count = protocol.count(True) + protocol.count(False)
    require_space(scratch, count * len(items))
    arrays = {}
    for item in items:
        with tempfile.TemporaryFile(dir=scratch) as file:
            arrays[item] = np.memmap(file, np.float32, "w+", shape=count)

    plan, rates, watch = job.plan(items, protocol), job.rates(protocol), Stopwatch(job.backend.device)
    with progress.task(f"Scoring {run.path.name} again", sum(rates.seconds(plan, count).values())) as advance:
        passes = Executor(
            plan, protocol, trial_list(whole), loaded.source, job.backend, watch, rates, advance
        )
        passes.send({item: AllScores(array) for item, array in arrays.items()})
    return protocol, {number: arrays[item] for item in items for number in items[item]}
