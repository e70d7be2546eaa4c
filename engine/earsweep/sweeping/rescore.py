"""Score rows of a finished run again, keeping every score: for exact fusion and for other tools."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earsweep.allpairs.executor import Executor
from earsweep.allpairs.single_row import SMALLER
from earsweep.allpairs.steps import Item
from earsweep.core.batches import retry_on_oom
from earsweep.core.errors import EarsweepError, explained_os_errors
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import Protocol
from earsweep.evaluation.candidates import CandidatePool
from earsweep.pipeline.stored_settings import run_settings
from earsweep.scoring.reducers import AllScores
from earsweep.settings.evaluation import FuseSettings
from earsweep.store.atomic import require_space
from earsweep.store.run import RunFolder
from earsweep.sweeping.spec import SweepSpec

log = logging.getLogger(__name__)


def reopen(run: RunFolder, changes: Mapping[str, Any], device: torch.device) -> SweepSpec:
    """Rebuild a finished run's spec. Raises if its images, masks or weights are gone or have changed."""
    with explained_os_errors():
        spec = SweepSpec.of(run_settings(run, changes), device)
    identity = spec.stored_identity(run) | {"model": run.identity().model}  # a model's file may have moved
    if changed := run.changes(identity):
        raise EarsweepError(f"{run.path}: its inputs are not as they were ({'; '.join(changed)}).")
    return spec


def all_scores(
    run: RunFolder, spec: SweepSpec, numbers: Sequence[int], scratch: Path, progress: Progress
) -> tuple[Protocol, dict[int, np.ndarray]]:
    """Score rows again, and return the run's pairs and each row's scores in `numbered_pairs` order.

    The scores lie in nameless files in `scratch`, which the system frees however the process ends.
    """
    decoded = spec.load(progress, run.record().get("mirrored"))

    def attempt(budget: int) -> dict[Item, np.ndarray]:
        plan = replace(decoded, budget=budget).plan(numbers)
        require_space(scratch, 4 * decoded.pairs.total * len(plan.items))
        arrays: dict[Item, np.ndarray] = {}
        for item in plan.items:
            with tempfile.TemporaryFile(dir=scratch) as file:
                arrays[item] = np.memmap(file, np.float32, "w+", shape=decoded.pairs.total)
        with progress.task(f"Scoring {run.path.name} again", spec.cost(plan)) as advance:
            watch = Stopwatch(spec.backend.device)
            executor = Executor(plan, decoded.loaded.source, watch, spec.rates(plan), advance)
            executor.reduce_into({item: AllScores(array) for item, array in arrays.items()})
        return arrays

    arrays = retry_on_oom(attempt, spec.budget, SMALLER)
    return decoded.pairs, {number: array for item, array in arrays.items() for number in item.rows}


def rescore_candidates(
    pool: CandidatePool, rows: Sequence[int], settings: FuseSettings, device: torch.device, progress: Progress
) -> tuple[Protocol, dict[int, np.ndarray]] | None:
    """Run `all_scores` for some of a fusion's candidates. If that is not possible, warn and return None."""
    chosen = {index: pool.candidates[index] for index in rows}
    runs = list(dict.fromkeys(candidate.run for candidate in chosen.values()))
    try:
        require_space(settings.out, 4 * pool.pairs * len(rows))
        specs = [reopen(run, {"memory": settings.memory}, device) for run in runs]
        if any(each.row.model == "sift" and not each.row.exact for each in chosen.values()):
            raise EarsweepError("SIFT scores only the trial list of so large a set.")
    except EarsweepError as error:
        log.warning("The metrics rest on the trial list, since all pairs cannot be scored again: %s", error)
        return None
    scores: dict[int, np.ndarray] = {}
    for run in runs:
        numbers = {index: candidate.number for index, candidate in chosen.items() if candidate.run is run}
        protocol, arrays = all_scores(run, specs.pop(0), list(numbers.values()), settings.out, progress)
        scores |= {index: arrays[number] for index, number in numbers.items()}
    return protocol, scores
