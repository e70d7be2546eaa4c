"""A sweep as far as it is settled before any image is decoded: its rows, comparators and plan."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from earsweep.allpairs.cost import Rates
from earsweep.allpairs.executor import Scored
from earsweep.allpairs.plan import Plan, plan_passes
from earsweep.allpairs.single_row import RowScorer
from earsweep.allpairs.steps import Item
from earsweep.core.errors import EarsweepError
from earsweep.core.norms import HANDCRAFTED
from earsweep.data import protocols
from earsweep.data.pairs import ListedPairs, Protocol, listed
from earsweep.data.reading import is_store
from earsweep.data.samples import Samples
from earsweep.data.trials import trial_list
from earsweep.evaluation.fusion import FLAT
from earsweep.features.layer import Layer
from earsweep.pipeline.inputs import ImageInput, Input, LoadedInput, StoreInput
from earsweep.pipeline.template_input import TemplateInput, has_templates
from earsweep.scoring import sift
from earsweep.scoring.backend import chi_square_backend, choose_backend
from earsweep.scoring.comparator import INNER_PRODUCT, Comparator, RawFeatures
from earsweep.scoring.cosine import Cosine
from earsweep.scoring.grid import Grid
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.identity import RunIdentity, merge_fields
from earsweep.store.rows import Row
from earsweep.store.run import RowScores


class SweepSpec:
    """What to score: the input, a row for each layer and norm, the pairs, and the memory budget."""

    loaded: LoadedInput  # after `use`

    def __init__(self, settings: SweepSettings, device: torch.device) -> None:
        self.settings = settings
        if has_templates(settings):
            self.inputs: Input = TemplateInput(settings, device)
        else:
            self.inputs = (StoreInput if is_store(settings.data) else ImageInput)(settings, device)
        self.budget = self.inputs.budget()
        self._model = self.inputs.identity.model
        matching = {}
        from_file = isinstance(self.inputs, TemplateInput)
        if from_file or self._model not in HANDCRAFTED:
            norms = (INNER_PRODUCT,) if from_file else settings.norms
            self.backend = choose_backend(device)
        elif settings.centre:
            raise EarsweepError(f"--centre is for cosine scores, and {self._model} has none. Leave it out.")
        elif self._model == "sift":
            matching = {name: getattr(settings, name) for name in ("sift_ratio", "sift_angle", "sift_length")}
            norms = ("matches",)
            self.backend = sift.Matcher(*matching.values()).backend(device)
        else:
            norms = ("chi-square",)
            self.backend = chi_square_backend(device)
        self.rows = [(layer, norm) for layer in self.inputs.layers for norm in norms]
        self.identity = RunIdentity(
            **merge_fields(self.inputs.identity, **matching),
            norms=norms,
            protocol=settings.protocol if settings.protocol in protocols.NAMED else "pair list",
            same=settings.same or None,
            different=settings.different or None,
            centre=settings.centre,
            finalists=settings.keep if settings.screen else None,
        )
        self._read_pairs(self.inputs.samples)
        if from_file:  # nothing can prove unusable later, so a change of labels is seen at once
            self.identity = self.identity_with_pairs(self.inputs.samples)
        if settings.screen and settings.protocol != "all-pairs":
            raise EarsweepError("--screen samples all pairs, and a list is quick without it. Leave it out.")
        for name in set(settings.by) - {"person"}:
            self.inputs.samples.column(name)  # raises now, and not when the report is written

    def _read_pairs(self, samples: Samples) -> None:
        """Read the protocol, and set the `pairs` to score: all, or the trial list if SIFT is too slow."""
        self.protocol = self.pairs = protocols.usable_protocol(self.settings, samples)
        if self._model == "sift" and self.protocol.total > sift.MAX_PAIRS:
            self.pairs = ListedPairs(self.protocol.subjects, trial_list(self.protocol).pairs)
        elif self._model == "sift" and self.protocol.total < len(samples) * (len(samples) - 1) // 2:
            # A tile would score the pairs that it then masks.
            self.protocol = self.pairs = listed(self.protocol)

    def identity_with_pairs(self, usable: Samples, protocol: Protocol | None = None) -> RunIdentity:
        """Return the whole identity, which includes the usable samples and their pairs."""
        stored = self.inputs.stored_paths if isinstance(self.inputs, TemplateInput) else None
        pairs = fingerprint([list(stored or usable.paths), (protocol or self.protocol).fingerprint()])
        return replace(self.identity, pairs_fingerprint=pairs)

    def use(self, loaded: LoadedInput) -> None:
        """Take the decoded images. If some were unusable, the pairs change."""
        self.loaded = loaded
        if len(loaded.samples) < len(self.inputs.samples):
            self._read_pairs(loaded.samples)

    def _comparator(self, layer: Layer, norm: str) -> Comparator:
        if isinstance(self.inputs, TemplateInput) or self._model in HANDCRAFTED:
            return RawFeatures(norm, layer.values, length=0 if self._model == "sift" else 1)
        return Cosine.of(layer, norm, self.settings.centre)

    def plan(
        self,
        rows: Container[int],
        pairs: Protocol | None = None,
        grid: Grid | Literal["blocks"] | None = None,
    ) -> Plan:
        """Plan these rows, on the run's pairs or on a sample of them. `grid` is as for `plan_passes`."""
        first: dict[int, Layer] = {}  # several names for one tensor share its first layer
        numbers = defaultdict(list)
        for number, (layer, norm) in enumerate(self.rows):
            layer = first.setdefault(layer.tensor, layer)
            if number in rows:
                numbers[layer, self._comparator(layer, norm)].append(number)
        items = [Item(*key, tuple(own)) for key, own in numbers.items()]
        inputs = self.inputs
        options = inputs.cache_points, inputs.parents(), grid, self.settings.batch
        return plan_passes(items, pairs or self.pairs, inputs.largest, self.budget, self.backend, *options)

    def scorer(self, number: int) -> RowScorer:
        """Return a scorer of one row."""
        layer, norm = self.rows[number]
        item = Item(layer, self._comparator(layer, norm))
        return RowScorer(item, self.loaded.source, self.inputs.largest, self.budget, self.backend)

    def rates(self, plan: Plan) -> Rates:
        return Rates.rough(plan, from_store=not isinstance(self.inputs, ImageInput))

    def cost(self, plan: Plan) -> float:
        """Estimate the plan's seconds roughly, as the units of the progress bar."""
        return sum(self.rates(plan).seconds(plan).values())

    def row(self, number: int, scored: Scored, protocol: Protocol) -> tuple[Row, RowScores]:
        """Build a results row and its stored scores from an item's metrics on `protocol`."""
        layer, norm = self.rows[number]
        curve, cmc = scored.roc, scored.cmc
        more: dict[str, Any] = scored.metrics | scored.ranks
        row = Row(
            model=self._model,
            layer=layer.name,
            norm=norm,
            eer=curve.eer,
            auc=curve.auc,
            genuine=protocol.count(True),
            impostor=protocol.count(False),
            depth=layer.depth,
            kind=layer.kind,
            learnables=layer.learnables,
            values=scored.item.comparator.width,
            flat=bool(np.ptp(scored.trial_scores) < FLAT),
            random_weights=self.identity.random_weights,
            align=self.identity.align,
            orient=self.identity.orient,
            centre=self.settings.centre,
            exact=protocol is self.protocol,
            **more,
        )
        return row, RowScores(curve.fmr, curve.fnmr, curve.thresholds, scored.trial_scores, cmc)
