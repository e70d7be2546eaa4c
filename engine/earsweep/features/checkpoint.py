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
_THEIR_EMBEDDING = {"vit": "feature.3.", "iresnet": "features."}


def save_checkpoint(path: Path, network: Network, **more: Any) -> None:
    """A ViT's or an IResNet's weights are named as `arcface_torch` names them."""
    library = (network.blueprint or {}).get("library", "")
    weights = {
        re.sub(r"^embedding\.", _THEIR_EMBEDDING.get(library, "embedding."), name): tensor.detach().cpu()
        for name, tensor in network.module.state_dict().items()
    }
    if library == "vit":
        weights["mask_token"] = torch.zeros_like(weights["pos_embed"][:, :1])
    content = {"format": FORMAT, "format_version": VERSION, "network": network.config}
    content |= {"preparation": vars(network.preprocessing or Preprocessing()), "state_dict_backbone": weights}
    with atomic_write(path) as file:
        torch.save(content | more, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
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
    """The variant and the patch size, read from the shapes."""

    def count(prefix: str) -> int:
        return 1 + max(int(found[1]) for name in weights if (found := re.match(rf"{prefix}\.(\d+)\.", name)))

    try:
        if "patch_embed.proj.weight" in weights:
            (width, _, patch, _), tokens = (
                weights["patch_embed.proj.weight"].shape,
                weights["pos_embed"].shape[1],
            )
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
    stored = content.get("state_dict_backbone", content)
    weights = {
        str(name).removeprefix("module."): value
        for name, value in stored.items()
        if isinstance(value, Tensor)
    }
    if content.get("format") == FORMAT:
        config, preprocessing = content["network"], Preprocessing(**content["preparation"])
    else:
        blueprint, preprocessing = _blueprint_of(weights, path), None
        config = {
            "size": blueprint["options"].get("size", 112),
            "mean": HALF,
            "std": HALF,
            "blueprint": blueprint,
        }
    if theirs := _THEIR_EMBEDDING.get(config["blueprint"]["library"]):
        weights.pop("mask_token", None)  # token masking is for training, and is off
        weights = {
            re.sub(f"^{re.escape(theirs)}", "embedding.", name): value for name, value in weights.items()
        }
    return rebuild({**config, "name": path.as_posix()}, weights, path, preprocessing)
