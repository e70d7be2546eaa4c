"""Spread one row's tiles over workers.

One worker scores the tiles that hold genuine pairs. All then read its genuine scores from the run folder, and
count their own tiles against those very values, so the counts add up exactly.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from pathlib import Path

import numpy as np

from earsweep.allpairs.executor import Executor, Scored
from earsweep.allpairs.plan import Plan
from earsweep.allpairs.unfinished import MERGED, Checkpoints, State, merge
from earsweep.core import tuning
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Advance
from earsweep.core.timing import Stopwatch
from earsweep.scoring.grid import Grid
from earsweep.store.run import RunFolder
from earsweep.sweeping.spec import LoadedSpec


@dataclass
class SweepWorker:
    """What a worker keeps between the parts of a sweep."""

    spec: LoadedSpec
    rows: tuple[int, ...] = ()  # whose tiles it is counting
    executor: Executor | None = None  # holds their templates
    genuine: State = field(default_factory=dict)  # their genuine scores


Work = Callable[[SweepWorker, np.ndarray], State]
MapParts = Callable[[Work, Sequence[np.ndarray]], Iterator[tuple[np.ndarray, State]]]


def can_spread(plan: Plan) -> bool:
    return sum(not block.mixed for block in plan.blocks) > 1


def _count_part(
    rows: tuple[int, ...], grid: Grid, out: Path, worker: SweepWorker, tiles: np.ndarray
) -> State:
    """Count the tiles with these numbers, in a worker."""
    if worker.executor is None or worker.rows != rows:
        worker.rows, worker.executor, worker.genuine = rows, None, {}  # frees the templates
        plan = worker.spec.plan(rows, grid=grid)
        worker.executor = Executor(plan, worker.spec.loaded.source, Stopwatch(plan.backend.device))
    executor, start = worker.executor, worker.genuine
    wanted = np.isin(np.arange(len(grid.blocks)), tiles)
    if grid.blocks[tiles[0]].mixed:
        return executor.count_tiles(wanted, None)
    if not start:
        if (saved := RunFolder(out).load_unfinished(rows[0])) is None:
            raise EarsweepError(f"{out}: a worker cannot read this folder. All need it at the same path.")
        start |= {name: values for name, values in saved.items() if name not in MERGED}
    return {name: values for name, values in executor.count_tiles(wanted, start).items() if name in MERGED}


def _parts(plan: Plan, done: np.ndarray, seconds: float, workers: int) -> list[np.ndarray]:
    """Divide the remaining tiles into equal parts, as many for each worker. A step's groups stay together."""
    tiles = np.array([tile for group in plan.steps[0].groups for tile in group if not done[tile]], int)
    pairs = np.cumsum([0, *(plan.blocks[tile].pairs for tile in tiles)])
    count = workers * max(1, ceil(seconds * pairs[-1] / plan.scores / tuning.PART_SECONDS / workers))
    cuts = np.searchsorted(pairs, np.linspace(0, pairs[-1], count + 1)[1:-1])
    return [part for part in np.split(tiles, cuts) if len(part)]


def spread_row(
    map_parts: MapParts, workers: int, spec: LoadedSpec, plan: Plan, folder: RunFolder, advance: Advance
) -> Scored:
    """Score the plan's one item on the workers. The counts are saved after each part."""
    (item,) = plan.items
    work = partial(_count_part, item.rows, Grid(plan.blocks, plan.width), folder.path.resolve())
    checkpoints = Checkpoints(folder, plan)
    seconds = spec.cost(plan)

    def report(done: np.ndarray) -> None:
        advance(seconds * sum(plan.blocks[tile].pairs for tile in np.flatnonzero(done)) / plan.scores)

    if (state := checkpoints.load(item)) is None:
        ((_, state),) = map_parts(work, [np.flatnonzero([block.mixed for block in plan.blocks])])
        state = {name: np.require(values, requirements="W") for name, values in state.items()}
        checkpoints.save(item, state)
    report(state["done"])
    for _, part in map_parts(work, _parts(plan, state["done"], seconds, workers)):
        merge(state, part)
        report(part["done"])
        if not state["done"].all():
            checkpoints.save(item, state)
    return Executor(plan, spec.loaded.source, Stopwatch(plan.backend.device)).measure_state(item, state)
