"""Score one row on any pairs of its samples, outside a sweep."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from earsweep.allpairs.cost import Rates
from earsweep.allpairs.executor import Executor, Scored
from earsweep.allpairs.plan import plan_passes
from earsweep.allpairs.steps import Item
from earsweep.core.batches import retry_on_oom
from earsweep.core.device import default_budget
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import Protocol
from earsweep.features.layer import LayerSource, TemplateSource
from earsweep.scoring.backend import Backend, choose_backend
from earsweep.scoring.comparator import INNER_PRODUCT, RawFeatures

Result = TypeVar("Result")

SMALLER = "budget, in smaller batches and tiles"  # what a retry halves


@dataclass(frozen=True)
class RowScorer:
    """One item with its source. `largest` is as for `plan_passes`."""

    item: Item
    source: LayerSource
    largest: int
    budget: int
    backend: Backend
    _means: dict[Item, Tensor] = field(default_factory=dict)

    @classmethod
    def of_templates(
        cls, templates: np.ndarray, device: torch.device, budget: int | None = None
    ) -> "RowScorer":
        """For [N, D] fp32 templates, whose scores are their inner products."""
        source = TemplateSource(templates, device)
        item = Item(source.layer, RawFeatures(INNER_PRODUCT, source.layer.values))
        return cls(
            item, source, source.layer.values, budget or default_budget(device), choose_backend(device)
        )

    def run(
        self,
        protocol: Protocol,
        work: Callable[[Executor], Result],
        watch: Stopwatch | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Call `work` with an executor for these pairs, and again with a smaller one if memory runs out."""

        def attempt(budget: int) -> Result:
            plan = plan_passes([self.item], protocol, self.largest, budget, self.backend)
            rates = Rates.rough(plan)
            with (progress or Progress()).task("Scoring", sum(rates.seconds(plan).values())) as advance:
                timed = watch or Stopwatch(self.backend.device)
                return work(Executor(plan, self.source, timed, rates, advance, means=self._means))

        return retry_on_oom(attempt, self.budget, SMALLER)

    def measure(
        self, protocol: Protocol, watch: Stopwatch | None = None, progress: Progress | None = None
    ) -> Scored:
        return self.run(protocol, list, watch, progress)[0]


def score_templates(templates: np.ndarray, protocol: Protocol, device: torch.device) -> Scored:
    """Compute the metrics of [N, D] fp32 templates, whose scores are their inner products."""
    return RowScorer.of_templates(templates, device).measure(protocol)
