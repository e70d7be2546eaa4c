"""`fit`'s default: pool a few layers, and learn a linear map from them to a small template."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import asdict
from itertools import compress

import numpy as np
from torch import Tensor

from earsweep.core.errors import EarsweepError
from earsweep.core.norms import HANDCRAFTED
from earsweep.core.timing import Stopwatch
from earsweep.data.samples import Samples
from earsweep.encoder import whitening
from earsweep.encoder.folder import linear
from earsweep.encoder.graph import Branch
from earsweep.encoder.heads import PooledHead, pooling
from earsweep.encoder.projection import FeatureReader, Fitted, Projection, people_of_subjects
from earsweep.encoder.whitening import SampleBasis, Statistics, weight_and_bias
from earsweep.evaluation.fusion import FOLDS, person_folds
from earsweep.features.capture import TracedNetwork
from earsweep.features.convnext import short_convnext
from earsweep.features.layer import Layer, map_shape, select_layers
from earsweep.features.models import load_network
from earsweep.features.pawvit import Embedder
from earsweep.pipeline.exclusions import people_with
from earsweep.settings.encoding import FitSettings
from earsweep.settings.shared import BACKBONE, SQUARE_ALIGNMENTS

log = logging.getLogger(__name__)

EAR_SIZE, SQUARE_SIZE = (144, 96), 128  # of the default model
CHOSEN_LAYERS = {  # by cross-validation on ears
    BACKBONE: ("stages.1", "stages.2.blocks.4.mlp.act", "stages.2.blocks.5.mlp.act", "stages.2.blocks.8"),
    "resnet50.a1_in1k": ("layer2.3", "layer3.0", "layer3.3"),
}
DEPTHS = (0.4, 0.55, 0.75)  # of other models' default layers, as shares of their operations
GRID = 5  # cells along each side of a layer's map, at most
MAX_FEATURES = 2**17  # per image, before the projection
TUNED_DEPTHS = (0.55, 0.65, 0.77, 0.88)  # of a fine-tuned one; its last block suits only the training people
MIN_TUNED_LAYERS = 2  # a small network keeps only the deepest, and so a finer grid
TUNED_SHARE = 0.5  # of a fine-tuned network's parameters, the most that the projection adds
MIN_TUNED_VALUES = 256  # the template length that the grid of a fine-tuned network leaves room for
TURN = 12  # degrees each way, for a checkpoint with a mirror sum
PEOPLE_PER_FOLD = 8  # at least, among the few that a training held out


def _is_fine_tuned(model: TracedNetwork) -> bool:
    return isinstance(model.network.module, Embedder) and bool(model.network.training.images)


def default_layers(model: TracedNetwork) -> list[str]:
    """Name the layers to pool where `--layers` gives none for this model."""
    if chosen := CHOSEN_LAYERS.get(model.name.removeprefix("timm/")):
        return [*chosen]
    if short := short_convnext(model.network):
        return [*short.layers]
    listed = [layer for layer in model.layers if layer.listed]
    if listed[-1].name == "embedding" and not _is_fine_tuned(model):
        return ["embedding"]
    sums = [layer for layer in listed if layer.kind == "Add"] or listed
    targets = [share * listed[-1].operations for share in (TUNED_DEPTHS if _is_fine_tuned(model) else DEPTHS)]
    return [min(sums, key=lambda layer: abs(layer.operations - target)).name for target in targets]


def _projection_budget(model: TracedNetwork) -> int | None:
    """Return the most weights that a projection may add to this network, or None if there is no limit."""
    if not _is_fine_tuned(model):
        return None
    if short := short_convnext(model.network):
        return short.max_parameters and short.max_parameters - model.layer(short.layers[-1]).learnables
    return int(TUNED_SHARE * model.layers[-1].learnables)


def _asked_layers(models: Sequence[TracedNetwork], patterns: Sequence[str]) -> list[list[Layer]]:
    """Select each model's layers. Each pattern must match a layer of at least one model."""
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


def pooled_head(model: TracedNetwork, layer: Layer, grid: int) -> PooledHead:
    weights = pooling(layer, grid, map_shape(layer, model.layers, model.size))
    return PooledHead(layer, {"kind": "pooled"}, {"pooling": weights})


def _folds(samples: Samples, seen: Collection[str], seed: int) -> tuple[np.ndarray, int]:
    """Return each subject's fold, and how many folds can validate.

    The people with an image among those `seen` in a training would flatter any setting and threshold. They
    form one further fold, which is only fitted on.
    """
    persons = np.array(samples.persons)
    is_unseen = ~np.isin(persons, [*people_with(samples, seen)])
    unseen = len(set(persons[is_unseen]))
    own = person_folds(persons[is_unseen], seed)
    if unseen <= len(set(persons)) / 2 and unseen < FOLDS * PEOPLE_PER_FOLD:
        own[:] = 0
    validated = int(own.max(initial=-1)) + 1
    folds = np.full(samples.subjects.max() + 1, validated)
    folds[samples.subjects[is_unseen]] = own
    return folds, validated


def require_variation(basis: SampleBasis, samples: Samples) -> None:
    if not basis.of_sample.numel():
        raise EarsweepError(
            f"{samples.source}: all images give the same features, so there is nothing to learn."
        )


class LearnedProjection(Projection):
    """Pools a few layers, and learns a whitening projection whose settings are cross-validated by person."""

    measured_on = "held-out people"

    def __init__(self, settings: FitSettings, seen: frozenset[str] = frozenset()) -> None:
        """People with an image among the digests `seen` are not held out, as if a network had seen them."""
        self._values, self._seed, self._seen = settings.values, settings.seed, seen
        if handcrafted := [name for name in settings.model if str(name).lower() in HANDCRAFTED]:
            raise EarsweepError(f"--model {handcrafted[0]}: an encoder is made of networks. Choose one.")
        if settings.weights and len(settings.model) != 1:
            raise EarsweepError(f"--weights {settings.weights}: needs one --model, its architecture.")
        default_size = SQUARE_SIZE if settings.align in SQUARE_ALIGNMENTS else EAR_SIZE
        size = settings.size or (None if settings.model else default_size)
        names = settings.model or [BACKBONE]
        models = [
            TracedNetwork(load_network(name, size, settings.random_weights, settings.weights))
            for name in names
        ]
        chosen = _asked_layers(models, settings.layers or ())
        for model, layers in zip(models, chosen, strict=True):
            if not layers:
                layers += _asked_layers([model], default_layers(model))[0]
        # A network that was trained to be small must not get a projection several times its size.
        self._max_weights = MAX_FEATURES * settings.values
        candidates = [(chosen, grid) for grid in range(GRID, 0, -1)]  # the largest first
        budgets = [budget for model in models if (budget := _projection_budget(model))]
        if not settings.layers and len(budgets) == len(models):
            self._max_weights = sum(budgets)
            deepest = [layers[-MIN_TUNED_LAYERS:] for layers in chosen]
            candidates = [candidates[0], *((deepest, grid) for _, grid in candidates)]
        for chosen, grid in candidates:
            heads = [
                [pooled_head(model, layer, grid) for layer in layers]
                for model, layers in zip(models, chosen, strict=True)
            ]
            width = sum(head.width for layers in heads for head in layers)
            is_small = width * min(settings.values, MIN_TUNED_VALUES) <= self._max_weights
            if width <= MAX_FEATURES and (is_small or grid == 1):
                break
        else:
            raise EarsweepError(
                f"These layers have more than {MAX_FEATURES:,} channels together. Choose fewer --layers."
            )
        sums = [model.network.training.mirror_sum for model in models]
        turns = [TURN * summed if settings.turn is None else settings.turn for summed in sums]
        self.branches = list(map(Branch, models, heads, sums, turns))
        self.preprocessing = next(filter(None, (model.network.preprocessing for model in models)), None)

    def _finished_sample(self, features: FeatureReader) -> tuple[list[int], Tensor, list[int]]:
        """Fit the heads on a sample. Returns its rows, its finished features, and the rows outside it."""
        rows, sample, rest = features.sample()
        for head, part in zip(features.graph.heads, sample.split(features.widths, 1), strict=True):
            head.fit(part)
        # Only a plain crop has a border of background, and a fine-tuned network has learned to ignore it.
        if features.preprocessor.identity.align == "resize":
            for branch in (each for each in self.branches if not _is_fine_tuned(each.model)):
                for head in branch.heads:
                    assert isinstance(head, PooledHead)
                    head.favour_centre(map_shape(head.layer, branch.model.layers, branch.model.size))
        return rows, features.finish(sample), rest

    def _max_length(self, width: int) -> int:
        """Return the most values that a template made from `width` features may have."""
        return min(self._values, max(MIN_TUNED_VALUES, self._max_weights // width))

    def fit(self, features: FeatureReader, watch: Stopwatch) -> Fitted:
        samples, graph = features.samples, features.graph
        with watch.stage("features"):
            rows, sample, rest = self._finished_sample(features)
            basis = SampleBasis(sample)
            require_variation(basis, samples)
            folds, validated = _folds(samples, self.trained_on | self._seen, self._seed)
            statistics = Statistics(samples.subjects, folds, validated, basis.of_sample.shape[1])
            statistics.add(rows, basis.of_sample.numpy())
            for usable, values in features.read(rest, "Reading the rest") if rest else ():
                statistics.add(usable, basis(features.finish(values)).numpy())
        if not statistics.can_fit():
            raise EarsweepError(
                f"{samples.source}: `fit` needs usable images of two subjects, and two of one of them."
            )
        task = features.progress.task("Choosing settings", statistics.rounds)
        with watch.stage("projection"), task as advance:
            length = self._max_length(sample.shape[1])
            choice, held_out = whitening.choose(statistics, people_of_subjects(samples), length, advance)
            # A single fold of unseen people stays unseen, so that its thresholds are this very encoder's.
            without = 0 if validated == 1 and held_out else -1
            graph.projection = linear(*weight_and_bias(statistics, basis, choice, without))
        if not held_out:
            which = "subjects that the network was not trained on" if self.trained_on else "subjects"
            text = "There are too few %s to hold any out, so the encoder has no metrics and no thresholds."
            log.warning(text, which)
        learned = frozenset(compress(samples.digests.values(), folds[samples.subjects] != without))
        return Fitted(held_out, graph.project(sample), {"projection": asdict(choice)}, learned)
