"""Which networks and layers `fit` takes: the defaults, the flags, or those of a sweep or a fusion."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from earsweep.core.errors import EarsweepError, first_line
from earsweep.encoder.graph import Branch
from earsweep.encoder.heads import CosineHead, PooledHead, pooling
from earsweep.features.capture import TracedNetwork
from earsweep.features.layer import Layer, select_layers
from earsweep.features.models import load_network
from earsweep.features.network import Preprocessing
from earsweep.pipeline.inputs import chosen_network
from earsweep.scoring.norms import HANDCRAFTED, NORMS
from earsweep.settings.encoding import FitSettings
from earsweep.store.run import Row, RunFolder, best_rows
from earsweep.store.summaries import FusionFolder
from earsweep.sweeping.rescore import run_settings

MODEL, SIZE, LAYERS = "resnet50.a1_in1k", 160, ("layer2.3", "layer3.0", "layer3.3")
DEPTHS = (0.4, 0.55, 0.75)  # of other models' default layers, as shares of their operations
GRID = 5  # cells along each side of a layer's map, at most
MAX_FEATURES = 2**17  # per image, before the projection


@dataclass(frozen=True)
class Recipe:
    branches: list[Branch]
    preprocessing: Preprocessing | None  # where no flag says otherwise
    calibration: dict[str, float] | None = None  # of a fusion: log likelihood ratio = scale * score + offset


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


def learned_recipe(settings: FitSettings) -> Recipe:
    """Its heads are not yet fitted."""
    if odd := [name for name in settings.model if str(name).lower() in HANDCRAFTED]:
        raise EarsweepError(f"--model {odd[0]}: an encoder is made of networks. Choose one.")
    size = settings.size or (None if settings.model else SIZE)
    models = [
        TracedNetwork(load_network(name, size, settings.random_weights)) for name in settings.model or [MODEL]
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
            carried = next((each for model in models if (each := model.network.preprocessing)), None)
            return Recipe([*map(Branch, models, heads)], carried)
    raise EarsweepError(
        f"These layers have more than {MAX_FEATURES:,} channels together. Choose fewer --layers."
    )


def _weighted_rows(settings: FitSettings) -> tuple[list[tuple[RunFolder, Row, float]], float | None]:
    """The rows with their runs and weights, and a fusion's offset."""
    assert settings.from_
    if FusionFolder(settings.from_).find_record() is None:
        run = RunFolder(settings.from_)
        return [(run, row, 1.0) for row in best_rows([row for row, _ in run.all_rows()], settings.best)], None
    try:
        saved = json.loads((settings.from_ / "weights.json").read_bytes())
        runs = [RunFolder(settings.from_ / part["run"]) for part in saved["rows"]]
        rows = [
            next(r for r, _ in run.all_rows() if r.label == p["row"])
            for run, p in zip(runs, saved["rows"], strict=True)
        ]
        return list(zip(runs, rows, (part["weight"] for part in saved["rows"]), strict=True)), saved["offset"]
    except (ValueError, KeyError, StopIteration) as error:
        raise EarsweepError(
            f"{settings.from_}: no longer fits its runs ({first_line(error)}). Run `fuse` again."
        ) from error


def copied_recipe(settings: FitSettings) -> Recipe:
    """The inner product of its templates is the weighted mean of the rows' scores."""
    if settings.size or settings.layers:
        raise EarsweepError("--from brings its own layers and sizes. Leave out --layers and --size.")
    parts, offset = _weighted_rows(settings)
    for _, row, weight in parts:
        if row.norm not in NORMS or weight < 0:
            cause = "has a negative weight" if row.norm in NORMS else "is not scored by cosine"
            raise EarsweepError(
                f"{settings.from_}: {row.label} {cause}, so no inner product of templates gives its scores."
            )
    total, modules = (
        sum(weight for *_, weight in parts) or 1.0,
        [m for m in settings.model if not isinstance(m, str)],
    )
    branches, preprocessings = [], []
    for run in {run.path.resolve(): run for run, _, _ in parts}.values():
        made = run.record()["identity"]
        own: Any = next((module for module in modules if type(module).__name__ == made["model"]), None)
        model = TracedNetwork(network := chosen_network(run_settings(run, {"model": own})))
        if network.fingerprint() != made["weights_fingerprint"]:
            raise EarsweepError(
                f"{run.path}: the weights of {network.name} have changed since. Sweep it again."
            )
        heads = [
            CosineHead(
                model.layer(row.layer),
                {"kind": "normed", "norm": row.norm, "share": weight / total, "centred": row.centre},
                {},
            )
            for other, row, weight in parts
            if other.path.resolve() == run.path.resolve()
        ]
        branches.append(Branch(model, heads))
        named = {name: made[name] for name in Preprocessing().named if name in made}
        preprocessings.append(replace(network.preprocessing or Preprocessing(), **named))
    if any(each.named != preprocessings[0].named for each in preprocessings):
        raise EarsweepError(
            f"{settings.from_}: its runs differ in --align or --orient, and an encoder has one of each."
        )
    return Recipe(branches, preprocessings[0], None if offset is None else {"scale": total, "offset": offset})
