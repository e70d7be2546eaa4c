"""Builds the network that `--arch` names. It ends in `embedding`, ready to be trained."""

from dataclasses import replace
from typing import Any

import torch

from earsweep.core.errors import EarsweepError
from earsweep.core.size import format_size, height_width
from earsweep.features import pawvit
from earsweep.features.blueprints import build
from earsweep.features.checkpoint import HALF
from earsweep.features.convnext import SHORT_CONVNEXTS, shortened
from earsweep.features.models import load_network
from earsweep.features.network import Network
from earsweep.settings.training import TrainSettings
from earsweep.store.training import FINE_TUNE


def from_scratch(arch: str) -> bool:
    return arch.lower().replace("_", "-") in pawvit.VARIANTS


def tunes_default_network(settings: TrainSettings) -> bool:
    """Tell whether the default network or the default student is fine-tuned from its published weights."""
    is_published = not (settings.weights or settings.random_weights)
    is_default = settings.arch.removeprefix("timm/") in SHORT_CONVNEXTS
    return is_default and is_published and settings.recipe == FINE_TUNE


def initial_network(settings: TrainSettings) -> Network:
    """A PaW-ViT with random weights, a checkpoint as it is, or a pretrained model under a new head."""
    arch = settings.arch
    torch.manual_seed(settings.seed)
    if from_scratch(arch):
        size = settings.size or pawvit.SIZE
        if any(side % pawvit.PATCH for side in height_width(size)):
            cause = f"{arch} needs a multiple of its patch, {pawvit.PATCH} px"
            raise EarsweepError(f"--size {format_size(size)}: {cause}.")
        if settings.weights:
            raise EarsweepError(
                f"--weights: is for a timm architecture. Give a {arch}'s checkpoint as --arch."
            )
        width, depth, drop_path = pawvit.VARIANTS[arch.lower().replace("_", "-")]
        options: dict[str, Any] = {"width": width, "depth": depth, "drop_path": drop_path, "size": size}
        blueprint: dict[str, Any] = {"library": "vit", "options": options}
        return Network(arch, build(blueprint), size, HALF, HALF, blueprint=blueprint)

    backbone = load_network(arch, settings.size, settings.random_weights, settings.weights)
    if isinstance(backbone.module, pawvit.Vit | pawvit.IResNet | pawvit.Embedder):
        return backbone
    if tunes_default_network(settings):
        backbone = shortened(backbone)
    if hasattr(backbone.module, "reset_classifier"):
        backbone.module.reset_classifier(0)  # type: ignore[operator]
    with torch.no_grad():
        output = backbone.module(torch.zeros(2, 3, *height_width(backbone.size)), **backbone.arguments)
    width = pawvit.pooled(output).shape[1]
    arguments = dict(backbone.arguments)
    module = pawvit.Embedder(backbone.module, width, arguments)
    options = {"width": width, "arguments": arguments}
    blueprint = {"library": "embedder", "backbone": backbone.blueprint, "options": options}
    return replace(backbone, module=module, arguments={}, random_weights=False, blueprint=blueprint)
