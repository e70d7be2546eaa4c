"""The recipes of `train`: the defaults that each gives to the settings that were left out."""

from dataclasses import replace
from typing import Any

import torch

from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size
from earsweep.features import pawvit
from earsweep.features.convnext import short_convnext
from earsweep.features.models import model_source
from earsweep.features.network import Network
from earsweep.settings.shared import BACKBONE, FANS, SQUARE_ALIGNMENTS, STUDENT
from earsweep.settings.training import TrainSettings
from earsweep.store.training import FINE_TUNE, PAW_VIT, TrainingFolder
from earsweep.training.architectures import from_scratch, initial_network, tunes_default_network

RECIPES: dict[str, dict[str, Any]] = {
    FINE_TUNE: {
        "epochs": 16,
        "batch": 64,
        "weight_decay": 0.05,
        "scale": 10.0,
        "margin": 0.1,
        "class_share": 1.0,
        "augment": ("turn", "recolour", "degrade", "mirror"),
    },
    PAW_VIT: {
        "epochs": 100,
        "batch": 128,
        "weight_decay": 0.1,
        "scale": 64.0,
        "margin": 0.4,
        "class_share": 0.3,
        "augment": ("none",),
    },
}
SHORTENED_BATCH = 32
STUDENT_EPOCHS = 40  # a teacher's maps, unlike labels, are not soon learned by heart
EAR_SIZE, SHORTENED_SIZE = (96, 64), (128, 80)
PART_SHARE = 0.5
RELATIVE_RATE = 0.016  # fine-tuning's peak step, as a share of a typical weight


def _recipe(settings: TrainSettings) -> str:
    """Choose the recipe. A training that was begun with paw-vit resumes with it, without the flag."""
    if settings.recipe:
        return settings.recipe
    record = None if settings.overwrite else TrainingFolder(settings.out).find_record()
    begun = record and record.get("identity") and record["identity"]["recipe"]
    return PAW_VIT if begun == PAW_VIT or from_scratch(settings.arch) else FINE_TUNE


def _size(settings: TrainSettings) -> Size | None:
    if from_scratch(settings.arch):
        return settings.size or pawvit.SIZE
    if settings.size or model_source(settings.arch) == "checkpoint":
        return settings.size
    if settings.recipe == PAW_VIT or settings.align in SQUARE_ALIGNMENTS:
        return pawvit.SIZE
    return SHORTENED_SIZE if tunes_default_network(settings) else EAR_SIZE


def _learning_rate(settings: TrainSettings, network: Network) -> float:
    if from_scratch(settings.arch):
        return 1e-3
    if settings.recipe == PAW_VIT:
        return 3e-4
    if short := short_convnext(network):
        return short.learning_rate
    # AdamW's steps have one size, and pretrained weights differ tenfold in theirs.
    sizes = [weights.square().mean().sqrt() for weights in network.module.parameters() if weights.ndim > 1]
    return float(f"{RELATIVE_RATE * torch.stack(sizes).median().item():.1g}")


def apply_recipe(settings: TrainSettings) -> tuple[TrainSettings, Network]:
    """Return the settings with their recipe's defaults filled in, and the network that they start from."""
    recipe = _recipe(settings)
    pretrained = STUDENT if settings.teacher else BACKBONE
    arch = settings.arch or ("vit-t" if recipe == PAW_VIT else pretrained)
    settings = replace(settings, recipe=recipe, arch=arch)
    settings = replace(settings, size=_size(settings))
    network = initial_network(settings)
    defaults: dict[str, Any] = RECIPES[recipe] | {"learning_rate": _learning_rate(settings, network)}
    if recipe == FINE_TUNE and short_convnext(network):
        defaults["batch"] = SHORTENED_BATCH
        if settings.teacher:
            defaults["epochs"] = STUDENT_EPOCHS
    has_backbone = isinstance(network.module, pawvit.Embedder)  # of the others, `fit` takes no middle layer
    defaults["part_share"] = PART_SHARE if recipe == FINE_TUNE and has_backbone else 0
    if (settings.align or (network.preprocessing and network.preprocessing.align)) in FANS:
        # A canvas that is turned or mirrored is not the canvas of any ear.
        defaults["augment"] = tuple(kind for kind in defaults["augment"] if kind not in ("turn", "mirror"))
        if "mirror" in (settings.augment or ()):
            raise EarsweepError("--augment mirror: a fan's canvas cannot be mirrored. Use --orient auto.")
    missing = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **missing), network
