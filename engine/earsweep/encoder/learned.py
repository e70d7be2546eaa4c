"""`fit`'s default: pool a few layers, and learn a linear map from them to a small template."""

import logging
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.timing import Stopwatch
from earsweep.encoder import whitening
from earsweep.encoder.folder import linear
from earsweep.encoder.graph import Branch
from earsweep.encoder.heads import PooledHead, pooling
from earsweep.encoder.projection import FeatureReader, Fitted, Projection
from earsweep.encoder.whitening import SampleBasis, Statistics, weight_and_bias
from earsweep.evaluation.fusion import person_folds
from earsweep.features.capture import TracedNetwork
from earsweep.features.layer import Layer, select_layers
from earsweep.features.models import load_network
from earsweep.scoring.norms import HANDCRAFTED
from earsweep.settings.encoding import FitSettings

log = logging.getLogger(__name__)

MODEL, SIZE, LAYERS = "resnet50.a1_in1k", 160, ("layer2.3", "layer3.0", "layer3.3")
DEPTHS = (0.4, 0.55, 0.75)  # of other models' default layers, as shares of their operations
GRID = 5  # cells along each side of a layer's map, at most
MAX_FEATURES = 2**17  # per image, before the projection


def _default_layers(model: TracedNetwork) -> list[str]:
    if model.name.removeprefix("timm/") == MODEL:
        return [*LAYERS]
    listed = [layer for layer in model.layers if layer.listed]
    if listed[-1].name == "embedding":
        return ["embedding"]
    sums = [layer for layer in listed if layer.kind == "Add"] or listed
    return [
        min(sums, key=lambda layer: abs(layer.operations - share * listed[-1].operations)).name
        for share in DEPTHS
    ]


def _asked_layers(models: Sequence[TracedNetwork], patterns: Sequence[str]) -> list[list[Layer]]:
    """Each pattern applies to the models that have such a layer."""
    chosen: list[list[Layer]] = [[] for _ in models]
    for pattern in patterns:
        errors = []
        for model, layers in zip(models, chosen, strict=True):
            try:
                layers += select_layers(model.layers, [pattern], model.name)
            except EarsweepError as error:
                errors.append(error)
        if len(errors) == len(models):
            raise errors[0]
    return [list({layer.tensor: layer for layer in layers}.values()) for layers in chosen]


class LearnedProjection(Projection):
    measured_on = "held-out people"

    def __init__(self, settings: FitSettings) -> None:
        self._settings = settings
        if odd := [name for name in settings.model if str(name).lower() in HANDCRAFTED]:
            raise EarsweepError(f"--model {odd[0]}: an encoder is made of networks. Choose one.")
        size = settings.size or (None if settings.model else SIZE)
        models = [
            TracedNetwork(load_network(name, size, settings.random_weights))
            for name in settings.model or [MODEL]
        ]
        asked = _asked_layers(models, settings.layers or ())
        chosen = [
            own or _asked_layers([model], _default_layers(model))[0]
            for model, own in zip(models, asked, strict=True)
        ]
        for grid in range(GRID, 0, -1):
            heads = [
                [PooledHead(layer, {"kind": "pooled"}, {"pooling": pooling(layer, grid)}) for layer in own]
                for own in chosen
            ]
            if sum(head.width for own in heads for head in own) <= MAX_FEATURES:
                self.branches = list(map(Branch, models, heads))
                self.preprocessing = next(
                    (each for model in models if (each := model.network.preprocessing)), None
                )
                return
        raise EarsweepError(
            f"These layers have more than {MAX_FEATURES:,} channels together. Choose fewer --layers."
        )

    def fit(self, features: FeatureReader, watch: Stopwatch) -> Fitted:
        samples, graph = features.samples, features.graph
        with watch.stage("features"):
            rows, held, rest = features.sample()
            for head, part in zip(graph.heads, held.split(features.widths, 1), strict=True):
                head.fit(part)
            span = SampleBasis(features.finish(held))
            if not span.of_sample.numel():
                raise EarsweepError(
                    f"{samples.source}: all images give the same features, so there is nothing to learn."
                )
            folds = np.zeros(samples.subjects.max() + 1, np.int64)
            folds[samples.subjects] = person_folds(np.array(samples.persons), self._settings.seed)
            statistics = Statistics(samples.subjects, folds, span.of_sample.shape[1])
            statistics.add(rows, span.of_sample.numpy())
            for usable, values in features.read(rest, "Reading the rest") if rest else ():
                statistics.add(usable, span(features.finish(values)).numpy())
        if not statistics.can_fit():
            raise EarsweepError(
                f"{samples.source}: `fit` needs usable images of two subjects, and two of one of them."
            )
        with (
            watch.stage("projection"),
            features.progress.task("Choosing settings", statistics.rounds) as advance,
        ):
            choice, scores = whitening.choose(statistics, self._settings.values, advance)
            graph.projection = linear(*weight_and_bias(statistics, span, choice))
        if not scores:
            log.warning(
                "There are too few subjects to hold any out, so the encoder has no figures and no thresholds."
            )
        return Fitted(scores, graph.project(held), {"projection": asdict(choice)})
