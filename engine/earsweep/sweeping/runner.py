"""Run a plan and save its rows: in this process, or on a cluster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from earsweep.allpairs.executor import Executor
from earsweep.allpairs.plan import Plan
from earsweep.allpairs.single_row import SMALLER
from earsweep.allpairs.unfinished import Checkpoints
from earsweep.core.batches import retry_on_oom
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.pipeline.cluster import Workers, require_same_samples
from earsweep.pipeline.inputs import ImageInput
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.rows import Row
from earsweep.store.run import RowScores, RunFolder
from earsweep.sweeping.resume import SweepRun
from earsweep.sweeping.spec import LoadedSpec, SweepSpec
from earsweep.sweeping.spread import SweepWorker, can_spread, spread_row

Save = Callable[[int, Row, RowScores], None]
Finished = list[tuple[int, Row, RowScores]]


def score_rows(
    spec: LoadedSpec,
    plan: Plan,
    save: Save,
    watch: Stopwatch,
    progress: Progress,
    label: str = "Sweeping",
    folder: RunFolder | None = None,
) -> LoadedSpec:
    """Score the plan's rows. If memory runs out, plan the rest again with half the budget.

    With a `folder`, a row that takes long is saved there from time to time, and resumes from there.
    Returns the spec to go on with: it has the budget that worked, and no op that failed its check.
    """
    left = plan.rows

    def attempt(budget: int) -> LoadedSpec:
        nonlocal spec
        spec = replace(spec, budget=budget)
        current = plan if budget == plan.budget else spec.plan(left, plan.protocol)
        checkpoints = Checkpoints(folder, current) if folder else None
        executor = Executor(current, spec.loaded.source, watch, spec.rates(current), advance, checkpoints)
        spec = replace(spec, backend=executor.backend)
        for scored in executor:
            with watch.stage("write"):
                for number in scored.item.rows:
                    save(number, *spec.row(number, scored, plan.protocol))
                    left.remove(number)
        return spec

    with progress.task(label, spec.cost(plan)) as advance:
        return retry_on_oom(attempt, plan.budget, SMALLER)


def _set_up_worker(
    expected: str, mirrored: list[str], settings: SweepSettings, device: torch.device
) -> SweepWorker:
    spec = SweepSpec.of(settings, device).load(Progress(), mirrored)
    require_same_samples(spec.samples, expected)
    return SweepWorker(spec)


def _score_part(worker: SweepWorker, rows: tuple[int, ...]) -> Finished:
    finished: Finished = []
    spec, watch = worker.spec, Stopwatch(worker.spec.backend.device)
    worker.spec = score_rows(spec, spec.plan(rows), lambda *row: finished.append(row), watch, Progress())
    return finished


def _split_plan(plan: Plan, count: int) -> list[Plan]:
    """Make a plan of each step, halving the largest steps until there are `count`."""
    steps = list(plan.steps)
    while len(steps) < count and (several := [step for step in steps if len(step.chains) > 1]):
        largest = max(several, key=lambda step: sum(item.comparator.width for item in step.items))
        steps.remove(largest)
        steps += [replace(largest, chains=largest.chains[half::2]) for half in (0, 1)]
    return [replace(plan, steps=[step]) for step in steps]


def score_on_cluster(
    workers: Workers, settings: SweepSettings, spec: LoadedSpec, plan: Plan, run: SweepRun, progress: Progress
) -> LoadedSpec:
    """Score the plan's rows on workers, which open the input from `settings`.

    Each takes whole steps of the plan, the most costly first. With fewer rows than workers, they share each
    row's tiles instead. Returns the spec with one worker's budget.
    """
    if isinstance(spec.inputs, ImageInput):
        settings = spec.inputs.preprocessor.for_workers(settings, progress)
    memory = settings.memory or workers.memory_per_worker(spec.budget, spec.inputs.pixel_bytes)
    if memory and memory != plan.budget:
        spec = replace(spec, budget=memory)
        plan = spec.plan(plan.rows)
    settings = replace(settings, memory=memory)
    set_up = partial(_set_up_worker, spec.samples.fingerprint, spec.loaded.mirrored)
    map_parts = partial(workers.map, settings, set_up)
    items = plan.items
    alone = [spec.plan(item.rows, grid="blocks") for item in items] if len(items) < workers.count else []
    if alone and all(map(can_spread, alone)):
        with progress.task("Sweeping", sum(map(spec.cost, alone))) as advance:
            for own in alone:
                scored = spread_row(map_parts, workers.count, spec, own, run.folder, advance)
                for number in scored.item.rows:
                    run.save(number, *spec.row(number, scored, own.protocol))
        return spec
    costs = {tuple(part.rows): spec.cost(part) for part in _split_plan(plan, workers.count)}
    parts = sorted(costs, key=lambda rows: -costs[rows])
    with progress.task("Sweeping", sum(costs.values())) as advance:
        for rows, finished in workers.map(settings, set_up, _score_part, parts):
            for row in finished:
                run.save(*row)
            advance(costs[rows])
    return spec
