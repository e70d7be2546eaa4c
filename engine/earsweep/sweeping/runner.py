"""Run a plan and save its rows: in this process, or on a cluster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from earsweep.core.batches import retry_on_oom
from earsweep.core.device import default_budget
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.protocols import Protocol
from earsweep.pipeline.cluster import Workers
from earsweep.pipeline.inputs import ImageInput
from earsweep.pipeline.template_input import INNER_PRODUCT, TemplateSource
from earsweep.scoring.backend import choose_backend
from earsweep.scoring.comparator import RawFeatures
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.rows import Row
from earsweep.store.run import RowScores
from earsweep.sweeping.executor import Executor, Scored
from earsweep.sweeping.plan import Plan, plan_passes
from earsweep.sweeping.spec import SweepSpec
from earsweep.sweeping.steps import Item

Save = Callable[[int, Row, RowScores], None]
Finished = list[tuple[int, Row, RowScores]]

SMALLER = "budget, in smaller batches and tiles"  # what a retry halves


def score_rows(
    spec: SweepSpec, plan: Plan, save: Save, watch: Stopwatch, progress: Progress, label: str = "Sweeping"
) -> None:
    """Score the plan's rows. If memory runs out, plan the rest again with half the budget."""
    left = plan.rows

    def attempt(budget: int) -> None:
        spec.budget = budget
        current = plan if budget == plan.budget else spec.plan(left, plan.protocol)
        executor = Executor(current, spec.loaded.source, watch, spec.rates(current), advance)
        spec.backend = executor.backend  # an op that failed at these tiles stays replaced
        for scored in executor:
            with watch.stage("write"):
                for number in scored.item.rows:
                    save(number, *spec.row(number, scored, plan.protocol))
                    left.remove(number)

    with progress.task(label, spec.cost(plan)) as advance:
        retry_on_oom(attempt, plan.budget, SMALLER)


def score_templates(
    templates: np.ndarray, protocol: Protocol, device: torch.device, watch: Stopwatch | None = None
) -> Scored:
    """Compute the metrics of [N, D] fp32 templates, whose scores are their inner products."""
    source = TemplateSource(templates, device)
    item = Item(source.layer, RawFeatures(INNER_PRODUCT, source.layer.values))
    backend = choose_backend(device)

    def attempt(budget: int) -> Scored:
        plan = plan_passes([item], protocol, source.layer.values, budget, backend)
        (scored,) = Executor(plan, source, watch or Stopwatch(device))
        return scored

    return retry_on_oom(attempt, default_budget(device), SMALLER)


def _set_up_worker(
    expected: str, mirrored: list[str], settings: SweepSettings, device: torch.device
) -> SweepSpec:
    spec = SweepSpec(settings, device)
    spec.use(spec.inputs.load_in_worker(expected, mirrored))
    return spec


def _score_part(spec: SweepSpec, rows: tuple[int, ...]) -> Finished:
    finished: Finished = []
    watch = Stopwatch(spec.backend.device)
    score_rows(spec, spec.plan(rows), lambda *row: finished.append(row), watch, Progress())
    return finished


def _split_plan(plan: Plan, count: int) -> list[Plan]:
    """Make a plan of each step, halving the largest steps until there are `count`."""
    steps = list(plan.steps)
    while len(steps) < count and (several := [step for step in steps if len(step.chains) > 1]):
        largest = max(several, key=lambda step: sum(item.comparator.width for item in step.items))
        steps.remove(largest)
        steps += [replace(largest, chains=largest.chains[half::2]) for half in (0, 1)]
    return [replace(plan, steps=[step]) for step in steps]


def score_on_cluster(workers: Workers, spec: SweepSpec, plan: Plan, save: Save, progress: Progress) -> None:
    """Score the plan's rows on workers. Each takes whole steps of the plan, the most costly first."""
    settings = spec.settings
    if isinstance(spec.inputs, ImageInput):
        settings = spec.inputs.preprocessor.for_workers(settings, progress)
    memory = settings.memory or workers.memory_per_worker(spec.budget, spec.inputs.pixel_bytes)
    if memory not in (None, plan.budget):
        spec.budget = memory
        plan = spec.plan(plan.rows)
    costs = {tuple(part.rows): spec.cost(part) for part in _split_plan(plan, workers.count)}
    set_up = partial(_set_up_worker, *spec.loaded.for_workers)
    parts = sorted(costs, key=lambda rows: -costs[rows])
    with progress.task("Sweeping", sum(costs.values())) as advance:
        for rows, finished in workers.map(replace(settings, memory=memory), set_up, _score_part, parts):
            for row in finished:
                save(*row)
            advance(costs[rows])
