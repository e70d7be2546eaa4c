"""What a sweep scores: its rows, pairs and memory budget, before and after its images are decoded."""

from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from earsweep.allpairs.cost import Rates
from earsweep.allpairs.executor import Scored
from earsweep.allpairs.plan import Plan, plan_passes
from earsweep.allpairs.single_row import RowScorer
from earsweep.allpairs.steps import Item
from earsweep.core.errors import EarsweepError
from earsweep.core.norms import HANDCRAFTED, NORMS
from earsweep.core.progress import Progress
from earsweep.data import protocols
from earsweep.data.pairs import FirstSecond, ListedPairs, Protocol, listed
from earsweep.data.reading import is_store
from earsweep.data.samples import Samples
from earsweep.data.trials import trial_list
from earsweep.evaluation.fusion import FLAT
from earsweep.features.layer import Layer
from earsweep.pipeline.inputs import ImageInput, Input, LoadedInput, StoreInput, TemplateInput, has_templates
from earsweep.scoring import sift
from earsweep.scoring.backend import Backend, chi_square_backend, choose_backend
from earsweep.scoring.comparator import INNER_PRODUCT, Comparator, RawFeatures
from earsweep.scoring.cosine import Cosine
from earsweep.scoring.grid import Grid
from earsweep.settings.shared import ProtocolSettings
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import Record
from earsweep.store.identity import RunIdentity, merge_fields
from earsweep.store.rows import Row
from earsweep.store.run import RowScores, RunFolder


def may_resume(out: Path | None, overwrite: bool) -> bool:
    """Tell whether a sweep has an earlier record to compare itself with."""
    return out is not None and not overwrite and (out / RunFolder.marker).exists()


def _open_input(settings: SweepSettings, device: torch.device) -> Input:
    if has_templates(settings):
        return TemplateInput(settings, device)
    return (StoreInput if is_store(settings.data) else ImageInput)(settings, device)


def _scoring(
    settings: SweepSettings, inputs: Input, device: torch.device
) -> tuple[Sequence[str], Backend, dict[str, float]]:
    """Return the rows' norms, the backend that scores them, and the parameters of SIFT's matching."""
    model = inputs.identity.model
    if isinstance(inputs, TemplateInput):
        return (INNER_PRODUCT,), choose_backend(device), {}
    if model not in HANDCRAFTED:
        return settings.norms, choose_backend(device), {}
    if settings.centre:
        raise EarsweepError(f"--centre is for cosine scores, and {model} has none. Leave it out.")
    if model != "sift":
        return ("chi-square",), chi_square_backend(device), {}
    matching = {name: getattr(settings, name) for name in ("sift_ratio", "sift_angle", "sift_length")}
    return ("matches",), sift.Matcher(*matching.values()).backend(device), matching


def _read_pairs(asked: ProtocolSettings, model: str, samples: Samples) -> tuple[Protocol, Protocol]:
    """Return the protocol, and the pairs to score: the same, or its trial list if SIFT is too slow."""
    protocol = protocols.usable_protocol(asked, samples)
    if model == "sift" and protocol.total > sift.MAX_PAIRS:
        return protocol, ListedPairs(protocol.subjects, trial_list(protocol).pairs)
    if model == "sift" and protocol.total < len(samples) * (len(samples) - 1) // 2:
        protocol = listed(protocol)  # a tile would score the pairs that it then masks
    return protocol, protocol


@dataclass(frozen=True, eq=False)
class SweepSpec:
    """All that is settled before any image is decoded. A row's number is its index in `rows`."""

    inputs: Input
    samples: Samples
    rows: Sequence[tuple[Layer, str]]  # each layer under each norm
    identity: RunIdentity  # `stored_identity` adds the fingerprints of the images and the pairs
    asked: ProtocolSettings
    protocol: Protocol
    pairs: Protocol  # that are scored; see `_read_pairs`
    backend: Backend
    budget: int  # bytes
    batch: int | None

    @staticmethod
    def of(settings: SweepSettings, device: torch.device, ahead: ExitStack | None = None) -> "SweepSpec":
        """Open the input, and check the settings against it.

        With `ahead`, the images are decoded meanwhile, until `load` takes them or that stack closes.
        """
        inputs = _open_input(settings, device)
        budget = settings.memory or inputs.default_budget(device)
        if ahead and isinstance(inputs, ImageInput):  # after the budget, which allows for the pixels itself
            ahead.enter_context(inputs.preprocessor.decoding_ahead(inputs.size))
        norms, backend, matching = _scoring(settings, inputs, device)
        identity = RunIdentity(
            **merge_fields(inputs.identity, **matching),
            norms=norms,
            protocol=settings.protocol if settings.protocol in protocols.NAMED else "pair list",
            same=settings.same or None,
            different=settings.different or None,
            centre=settings.centre,
            finalists=settings.keep if settings.screen else None,
        )
        asked = ProtocolSettings.taken_from(settings)
        pairs = _read_pairs(asked, identity.model, inputs.samples)
        if settings.screen and settings.protocol != "all-pairs":
            raise EarsweepError("--screen samples all pairs, and a list is quick without it. Leave it out.")
        for name in set(settings.by) - {"person"}:
            inputs.samples.column(name)  # raises now, and not when the report is written
        rows = [(layer, norm) for layer in inputs.layers for norm in norms]
        return SweepSpec(
            inputs, inputs.samples, rows, identity, asked, *pairs, backend, budget, settings.batch
        )

    def load(self, progress: Progress, mirrored: list[str] | None) -> "LoadedSpec":
        """Decode the images, as `Input.load` does. If some are unusable, the pairs change."""
        loaded = self.inputs.load(progress, mirrored)
        spec = replace(self, samples=loaded.samples)
        if len(loaded.samples) < len(self.samples):
            protocol, pairs = _read_pairs(self.asked, self.identity.model, loaded.samples)
            spec = replace(spec, protocol=protocol, pairs=pairs)
        return LoadedSpec(**vars(spec), loaded=loaded)

    def stored_identity(self, run: RunFolder, overwrite: bool = False) -> Record:
        """Return the identity to compare with a run's. It has the pairs once no image can prove unusable.

        Unless there is a run to compare them with, the images' digests wait for the decoding to find them.
        """
        identity, is_loaded = self.identity, isinstance(self, LoadedSpec)
        if isinstance(self.inputs, ImageInput) and (is_loaded or may_resume(run.path, overwrite)):
            identity = replace(identity, images_fingerprint=self.inputs.samples.fingerprint)
        if not (isinstance(self.inputs, TemplateInput) or is_loaded):
            return identity.to_json()
        paths = list(self.inputs.stored_paths or self.samples.paths)
        protocol = self.protocol
        pairs = fingerprint([paths, protocol.fingerprint()])
        if isinstance(protocol, FirstSecond) and not overwrite:
            pairs = run.pairs_fingerprint(pairs, lambda: fingerprint([paths, listed(protocol).fingerprint()]))
        return replace(identity, pairs_fingerprint=pairs).to_json()

    def _comparator(self, layer: Layer, norm: str) -> Comparator:
        if norm in NORMS:
            return Cosine.of(layer, norm, self.identity.centre)
        return RawFeatures(norm, layer.values, length=0 if norm == "matches" else 1)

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
        options = inputs.cache_points, inputs.parents(), grid, self.batch
        return plan_passes(items, pairs or self.pairs, inputs.largest, self.budget, self.backend, *options)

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
            model=self.identity.model,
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
            centre=self.identity.centre,
            exact=protocol is self.protocol,
            **more,
        )
        return row, RowScores(curve.fmr, curve.fnmr, curve.thresholds, scored.trial_scores, cmc)


@dataclass(frozen=True, eq=False)
class LoadedSpec(SweepSpec):
    """A spec whose images are decoded. Its samples and pairs are the usable ones."""

    loaded: LoadedInput

    def scorer(self, number: int) -> RowScorer:
        """Return a scorer of one row."""
        layer, norm = self.rows[number]
        item = Item(layer, self._comparator(layer, norm))
        return RowScorer(item, self.loaded.source, self.inputs.largest, self.budget, self.backend)
