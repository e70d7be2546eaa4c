"""Checkpoint files: those of `train`, and those of insightface's `arcface_torch`."""

import re
from collections.abc import Mapping
from math import isqrt
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from earsweep.core.errors import EarsweepError
from earsweep.features.blueprints import rebuild
from earsweep.features.network import Blueprint, Network, Preprocessing
from earsweep.store.atomic import atomic_write
from earsweep.store.folder import require_readable

FORMAT, VERSION = "earsweep checkpoint", 1
HALF = (0.5, 0.5, 0.5)  # as mean and deviation, it scales pixels to [-1, 1]
_ARCFACE_EMBEDDING = {"vit": "feature.3.", "iresnet": "features."}


def save_checkpoint(path: Path, network: Network, **more: Any) -> None:
    """Save a network. The weights of a ViT or an IResNet get the names that `arcface_torch` uses."""
    library = (network.blueprint or {}).get("library", "")
    prefix = _ARCFACE_EMBEDDING.get(library, "embedding.")
    state = network.module.state_dict()
    weights = {re.sub(r"^embedding\.", prefix, name): tensor.detach().cpu() for name, tensor in state.items()}
    if library == "vit":
        weights["mask_token"] = torch.zeros_like(weights["pos_embed"][:, :1])
    content = {"format": FORMAT, "format_version": VERSION, "network": network.config}
    content |= {"preparation": vars(network.preprocessing or Preprocessing()), "state_dict_backbone": weights}
    with atomic_write(path) as file:
        torch.save(content | more, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint's tensors and plain values, without running any code from it."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(content, Mapping):
            raise TypeError
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # torch raises many kinds, and its advice is to allow code
        raise EarsweepError(
            f"{path}: is damaged, or holds more than tensors and plain values. Only such files are loaded, "
            "since others can run code. Save the model's `state_dict()` alone."
        ) from error
    if content.get("format") == FORMAT:
        require_readable(path, content["format_version"], VERSION)
    return dict(content)


def _blueprint_of(weights: Mapping[str, Tensor], path: Path) -> Blueprint:
    """Infer the architecture of an `arcface_torch` checkpoint from its weights' names and shapes."""

    def count(prefix: str) -> int:
        return 1 + max(int(found[1]) for name in weights if (found := re.match(rf"{prefix}\.(\d+)\.", name)))

    try:
        if "patch_embed.proj.weight" in weights:
            width, _, patch, _ = weights["patch_embed.proj.weight"].shape
            tokens = weights["pos_embed"].shape[1]
            size = 112 if 112 // patch == isqrt(tokens) else patch * isqrt(tokens)
            options = {"width": width, "depth": count("blocks"), "size": size, "patch": patch}
            return {"library": "vit", "options": options | {"embedding": len(weights["feature.2.weight"])}}
        blocks = [count(f"layer{stage}") for stage in range(1, 5)]
        return {"library": "iresnet", "options": {"blocks": blocks, "embedding": len(weights["fc.weight"])}}
    except (LookupError, ValueError) as error:
        raise EarsweepError(
            f"{path}: is no checkpoint of earsweep's, nor a ViT or an IResNet of arcface_torch's. "
            "Load it yourself, and pass the module from Python."
        ) from error


def checkpoint_network(content: Mapping[str, Any], path: Path) -> Network:
    """Build the network from the result of `read_checkpoint`."""
    stored = content.get("state_dict_backbone", content)
    tensors = {str(name): value for name, value in stored.items() if isinstance(value, Tensor)}
    weights = {name.removeprefix("module."): value for name, value in tensors.items()}
    if content.get("format") == FORMAT:
        config = content["network"]
        preprocessing = Preprocessing(**content["preparation"])
    else:
        blueprint = _blueprint_of(weights, path)
        size = blueprint["options"].get("size", 112)
        config = {"size": size, "mean": HALF, "std": HALF, "blueprint": blueprint}
        preprocessing = None
    if prefix := _ARCFACE_EMBEDDING.get(config["blueprint"]["library"]):
        weights.pop("mask_token", None)  # token masking is for training, and is off
        pattern = f"^{re.escape(prefix)}"
        weights = {re.sub(pattern, "embedding.", name): value for name, value in weights.items()}
    return rebuild({**config, "name": path.as_posix()}, weights, path, preprocessing)
