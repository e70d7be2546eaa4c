"""A sweep as far as it is settled before any image is decoded: its rows, comparators and plan."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch

from earsweep.core.errors import EarsweepError
from earsweep.data.protocols import NAMED, ListedPairs, Protocol, read_protocol, require_both_classes
from earsweep.data.reading import is_store
from earsweep.data.samples import Samples
from earsweep.data.trials import trial_list
from earsweep.evaluation.fusion import FLAT
from earsweep.features.layer import Layer
from earsweep.pipeline.inputs import ImageInput, StoreInput
from earsweep.pipeline.templates import NORM, TemplateInput
from earsweep.scoring import sift
from earsweep.scoring.backend import choose_backend
from earsweep.scoring.comparator import Comparator, RawFeatures, chi_square_backend
from earsweep.scoring.cosine import Cosine
from earsweep.scoring.norms import HANDCRAFTED, NORMS
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.folder import Record
from earsweep.store.run import Row, RowScores
from earsweep.store.templates import is_template_file
from earsweep.sweeping.cost import Rates
from earsweep.sweeping.executor import Scored
from earsweep.sweeping.plan import Plan, plan_passes
from earsweep.sweeping.steps import Item


class SweepSpec:
    def __init__(self, settings: SweepSettings, device: torch.device) -> None:
        self.settings = settings
        self.inputs: ImageInput | StoreInput | TemplateInput
        if is_template_file(settings.data):
            self.inputs = TemplateInput(settings, device)
        else:
            self.inputs = (StoreInput if is_store(settings.data) else ImageInput)(settings, device)
        self.budget = self.inputs.budget()
        self._model, self.norms, matching = self.inputs.identity["model"], settings.norms, {}
        if isinstance(self.inputs, TemplateInput):
            self.norms, self.backend = (NORM,), choose_backend(device)
        elif self._model not in HANDCRAFTED:
            self.backend = choose_backend(device)
        elif settings.centre:
            raise EarsweepError(f"--centre is for cosine scores, and {self._model} has none. Leave it out.")
        elif self._model == "sift":
            matching = {name: getattr(settings, name) for name in ("sift_ratio", "sift_angle", "sift_length")}
            self.norms, self.backend = ("matches",), sift.Matcher(*matching.values()).backend(device)
        else:
            self.norms, self.backend = ("chi-square",), chi_square_backend(device)
        self.rows = [(layer, norm) for layer in self.inputs.layers for norm in self.norms]
        self.identity: Record = self.inputs.identity | {
            "norms": self.norms,
            "protocol": settings.protocol if settings.protocol in NAMED else "pair list",
            "centre": settings.centre,
            "finalists": settings.keep if settings.screen else None,
            **matching,
        }

    def _comparator(self, layer: Layer, norm: str) -> Comparator:
        if norm not in NORMS:
            return RawFeatures(norm, layer.values, length=0 if self._model == "sift" else 1)
        return Cosine.of(layer, norm, self.settings.centre)

    def protocol(self, samples: Samples) -> Protocol:
        protocol = read_protocol(self.settings.protocol, samples)
        require_both_classes(protocol, self.settings.protocol, samples)
        return protocol

    def affordable(self, protocol: Protocol) -> Protocol:
        """The pairs that are scored: all, but only the trial list where SIFT would take hours."""
        if self._model == "sift" and protocol.count(True) + protocol.count(False) > sift.MAX_PAIRS:
            return ListedPairs(protocol.subjects, trial_list(protocol).pairs)
        return protocol

    def items(self, numbers: Container[int]) -> dict[Item, list[int]]:
        """What to score for these rows, and which rows each item fills: two names of a tensor share one."""
        first: dict[int, Layer] = {}
        items = defaultdict(list)
        for number, (layer, norm) in enumerate(self.rows):
            scored = first.setdefault(layer.tensor, layer)
            if number in numbers:
                items[Item(scored, self._comparator(scored, norm))].append(number)
        return items

    def plan(self, items: Iterable[Item], protocol: Protocol) -> Plan:
        inputs = self.inputs
        return plan_passes(
            list(items), protocol, inputs.largest, self.budget, self.backend, inputs.blocks, inputs.parents()
        )

    def rates(self, protocol: Protocol) -> Rates:
        return Rates.rough(self.backend, protocol, not isinstance(self.inputs, ImageInput))

    def row(self, number: int, scored: Scored, protocol: Protocol, exact: bool) -> tuple[Row, RowScores]:
        (layer, norm), curve, cmc = self.rows[number], scored.roc, scored.cmc
        more: dict[str, Any] = dict(scored.metrics)
        if len(cmc):
            more |= {"rank1": float(cmc[0]), "rank5": float(cmc[:5][-1])}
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
            random_weights=self.identity["random_weights"],
            align=self.identity["align"],
            orient=self.identity["orient"],
            centre=self.settings.centre,
            exact=exact,
            **more,
        )
        return row, RowScores(curve.fmr, curve.fnmr, curve.thresholds, scored.trial_scores, cmc)
