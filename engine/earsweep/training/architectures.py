"""Builds the network that `--arch` names. It ends in `embedding`, ready to be trained."""

from dataclasses import replace
from typing import Any

import torch

from earsweep.core.errors import EarsweepError
from earsweep.features import pawvit
from earsweep.features.blueprints import build
from earsweep.features.checkpoint import HALF
from earsweep.features.models import load_network
from earsweep.features.network import Network


def from_scratch(arch: str) -> bool:
    return arch.lower().replace("_", "-") in pawvit.VARIANTS


def initial_network(arch: str, size: int | None, random_weights: bool, seed: int) -> Network:
    """A PaW-ViT with random weights, a checkpoint as it is, or a pretrained model under a new head."""
    torch.manual_seed(seed)
    if from_scratch(arch):
        size = size or pawvit.SIZE
        if size % pawvit.PATCH:
            raise EarsweepError(f"--size {size}: {arch} needs a multiple of its patch, {pawvit.PATCH} px.")
        width, depth, drop_path = pawvit.VARIANTS[arch.lower().replace("_", "-")]
        options: dict[str, Any] = {"width": width, "depth": depth, "drop_path": drop_path, "size": size}
        blueprint: dict[str, Any] = {"library": "vit", "options": options}
        return Network(arch, build(blueprint), size, HALF, HALF, blueprint=blueprint)

    is_file = arch.lower().endswith((".pt", ".pth"))
    backbone = load_network(arch, size or (None if is_file else pawvit.SIZE), random_weights)
    if isinstance(backbone.module, pawvit.Vit | pawvit.IResNet | pawvit.Embedder):
        return backbone
    if hasattr(backbone.module, "reset_classifier"):
        backbone.module.reset_classifier(0)  # type: ignore[operator]
    with torch.no_grad():
        output = backbone.module(torch.zeros(2, 3, backbone.size, backbone.size), **backbone.arguments)
    width = pawvit.pooled(output).shape[1]
    arguments = dict(backbone.arguments)
    module = pawvit.Embedder(backbone.module, width, arguments)
    options = {"width": width, "arguments": arguments}
    blueprint = {"library": "embedder", "backbone": backbone.blueprint, "options": options}
    return replace(backbone, module=module, arguments={}, random_weights=False, blueprint=blueprint)
