"""Score some rows of a sweep: in this process, or on a cluster."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch

from earsweep.core.device import retry_on_oom
from earsweep.core.memory import format_bytes
from earsweep.core.progress import Advance, Progress, ignore
from earsweep.core.timing import Stopwatch
from earsweep.data.protocols import Protocol
from earsweep.data.trials import trial_list
from earsweep.pipeline.cluster import Workers
from earsweep.pipeline.inputs import ImageInput, LoadedInput
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.run import Row, RowScores
from earsweep.sweeping.executor import Executor
from earsweep.sweeping.plan import Plan
from earsweep.sweeping.spec import SweepSpec
from earsweep.sweeping.steps import Item

log = logging.getLogger(__name__)

Keep = Callable[[int, Row, RowScores], None]
Finished = list[tuple[int, Row, RowScores]]


class Scorer:
    """A job whose images are decoded."""

    def __init__(
        self, job: SweepSpec, loaded: LoadedInput, watch: Stopwatch, protocol: Protocol | None = None
    ) -> None:
        self.job, self.loaded, self.watch = job, loaded, watch
        self.protocol = protocol or job.protocol(loaded.samples)
        self.trials, self.pairs = trial_list(self.protocol), job.affordable(self.protocol)

    def plan(self, numbers: Collection[int], pairs: Protocol | None = None) -> Plan:
        return self.job.plan(self.job.items(numbers), pairs or self.pairs)

    def work(self, numbers: Collection[int], pairs: Protocol | None = None) -> float:
        """In the units that `score` advances by."""
        pairs = pairs or self.pairs
        return sum(
            self.job.rates(pairs)
            .seconds(self.plan(numbers, pairs), pairs.count(True) + pairs.count(False))
            .values()
        )

    def _passes(self, items: Iterable[Item], sample: Protocol | None, advance: Advance) -> Executor:
        job, pairs, trials = self.job, sample or self.pairs, trial_list(sample) if sample else self.trials
        plan, source = job.plan(items, pairs), self.loaded.source
        passes = Executor(plan, pairs, trials, source, job.backend, self.watch, job.rates(pairs), advance)
        job.backend = passes.backend  # an op that failed at these tiles stays replaced
        return passes

    def score(
        self, numbers: Collection[int], keep: Keep, advance: Advance, sample: Protocol | None = None
    ) -> None:
        """On the run's pairs, or on a `sample` of them."""
        job, left, pairs = self.job, set(numbers), sample or self.pairs

        def attempt(budget: int) -> None:
            job.budget, items = budget, job.items(left)
            for scored in self._passes(items, sample, advance):
                with self.watch.stage("write"):
                    for number in items[scored.item]:
                        keep(number, *job.row(number, scored, pairs, exact=pairs is self.protocol))
                        left.remove(number)

        retry_on_oom(attempt, job.budget, job.budget // 64, "budget, in smaller batches and tiles")


def announce(plan: Plan) -> None:
    if plan.peak > plan.budget:
        log.warning("What cannot be split crowds the budget: expect %s.", format_bytes(plan.peak))
    if plan.passes > 1:
        log.info("%s of memory holds the layers in %d passes.", format_bytes(plan.budget), plan.passes)


def _set_up(made: tuple[str, list[str]], settings: SweepSettings, device: torch.device) -> Scorer:
    job = SweepSpec(settings, device)
    return Scorer(job, job.inputs.open_as(made), Stopwatch(device))


def _score_share(scorer: Scorer, numbers: list[int]) -> Finished:
    finished: Finished = []
    scorer.score(numbers, lambda *row: finished.append(row), ignore)
    return finished


def _shares(scorer: Scorer, numbers: Collection[int], count: int) -> Iterator[list[int]]:
    """A step of the plan each, with the largest halved until every worker has one."""
    items = scorer.job.items(numbers)
    steps = [list(step.chains) for step in scorer.plan(numbers).steps]
    while len(steps) < count and (several := [step for step in steps if len(step) > 1]):
        steps.remove(
            largest := max(several, key=lambda step: sum(len(c) * c[0].comparator.width for c in step))
        )
        steps += [largest[::2], largest[1::2]]
    return ([number for chain in step for item in chain for number in items[item]] for step in steps)


def score_on(
    workers: Workers, scorer: Scorer, numbers: Collection[int], keep: Keep, progress: Progress
) -> None:
    job, settings = scorer.job, scorer.job.settings
    if isinstance(job.inputs, ImageInput):
        settings = job.inputs.preprocessor.settled(settings)
    memory = settings.memory or workers.share(job.budget, job.inputs.pixel_bytes)
    job.budget = memory or job.budget
    shares = {tuple(share): scorer.work(share) for share in _shares(scorer, numbers, workers.count)}
    setup = partial(_set_up, scorer.loaded.made)
    costly_first = [list(share) for share in sorted(shares, key=lambda share: -shares[share])]
    with scorer.watch.stage("workers"), progress.task("Sweeping", sum(shares.values())) as advance:
        for share, finished in workers.map(
            replace(settings, memory=memory), setup, _score_share, costly_first
        ):
            for row in finished:
                keep(*row)
            advance(shares[tuple(share)])
