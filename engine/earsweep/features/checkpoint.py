"""Checkpoint files: those of `train`, and those of insightface's `arcface_torch`."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from math import isqrt
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from earsweep.core.errors import EarsweepError, first_line
from earsweep.core.size import Size, format_size, height_width
from earsweep.features.blueprints import rebuild, stored_weights
from earsweep.features.network import DEFAULT_SIZE, Blueprint, Network, Preprocessing, TrainingFacts
from earsweep.features.weights import read_tensors, tensors_of
from earsweep.store.atomic import atomic_write
from earsweep.store.folder import require_readable

log = logging.getLogger(__name__)

FORMAT, VERSION = "earsweep checkpoint", 2
HALF = (0.5, 0.5, 0.5)  # as mean and deviation, it scales pixels to [-1, 1]
_ARCFACE_EMBEDDING = {"vit": "feature.3.", "iresnet": "features."}
_ARCFACE_SIZE = 112
_OTHER_WEIGHTS = "Give a timm network's weights as --model NAME --weights FILE, or pass a module from Python."


def save_checkpoint(path: Path, network: Network, **more: Any) -> None:
    """Save a network. The weights of a ViT or an IResNet get the names that `arcface_torch` uses."""
    library = (network.blueprint or {}).get("library", "")
    prefix = _ARCFACE_EMBEDDING.get(library, "embedding.")
    state = stored_weights(network)
    weights = {re.sub(r"^embedding\.", prefix, name): tensor for name, tensor in state.items()}
    if library == "vit":
        weights["mask_token"] = torch.zeros_like(weights["pos_embed"][:, :1])
    facts = network.training
    content = {"format": FORMAT, "format_version": VERSION, "network": network.config}
    content |= {"preparation": vars(network.preprocessing or Preprocessing()), "state_dict_backbone": weights}
    content |= {"trained_on": " ".join(sorted(facts.images)), "mirror_sum": facts.mirror_sum}
    with atomic_write(path) as file:
        torch.save(content | more, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint's tensors and plain values, without running any code from it."""
    content = read_tensors(path)
    return _migrated(content, path) if content.get("format") == FORMAT else content


def _migrated(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Fill in what an older checkpoint of `train` lacks. `Preprocessing` has a default for its `margin`."""
    require_readable(path, content.get("format_version", 1), VERSION)
    return {"trained_on": "", "mirror_sum": False} | content


def _overlap_stride(size: Size, patch: int, tokens: int) -> int | None:
    """Return the stride below `patch` at which that many patches cover an image exactly, if there is one."""
    down, across = (side - patch for side in height_width(size))
    strides = (stride for stride in range(1, patch) if down % stride == 0 == across % stride)
    return next((each for each in strides if (down // each + 1) * (across // each + 1) == tokens), None)


def _patch_layout(patch: int, tokens: int, given: Size | None, path: Path) -> dict[str, Any]:
    """Work out a ViT's input size, and its stride if its patches overlap. Its weights state neither."""
    span = patch * isqrt(tokens)  # the side that its patches cover if they do not overlap
    size = given or _ARCFACE_SIZE
    stride = _overlap_stride(size, patch, tokens)
    if not given and not stride and (span <= _ARCFACE_SIZE - patch or span == DEFAULT_SIZE):
        size = span
    height, width = height_width(size)
    if (height // patch) * (width // patch) == tokens:
        return {"size": size}
    found = f"{path}: its {tokens} patches of {patch} px"
    if not stride:
        raise EarsweepError(
            f"{found} do not cover {format_size(size)} px at any stride. Give the --size that it was trained "
            "at. If it pads its input, load it yourself and pass the module from Python."
        )
    if not given and span % 32 == 0:  # as likely a size
        remedy = (
            f"Give --size {size} if they overlap at a stride of {stride}, or --size {span} if they do not."
        )
        raise EarsweepError(f"{found} fit two input sizes. {remedy}")
    if not given:
        log.info("%s overlap at %d px, so its stride is %d.", found, size, stride)
    return {"size": size, "stride": stride}


def _blueprint_of(weights: Mapping[str, Tensor], path: Path, size: Size | None) -> Blueprint:
    """Infer the architecture of an `arcface_torch` checkpoint from its weights' names and shapes."""

    def count(prefix: str) -> int:
        return 1 + max(int(found[1]) for name in weights if (found := re.match(rf"{prefix}\.(\d+)\.", name)))

    try:
        if "patch_embed.proj.weight" in weights:
            width, _, patch, _ = weights["patch_embed.proj.weight"].shape
            options = {"width": width, "depth": count("blocks"), "patch": patch}
            options["embedding"] = len(weights["feature.2.weight"])
            layout = _patch_layout(patch, weights["pos_embed"].shape[1], size, path)
            return {"library": "vit", "options": options | layout}
        blocks = [count(f"layer{stage}") for stage in range(1, 5)]
        embedding = len(weights["features.running_mean"])
        return {"library": "iresnet", "options": {"blocks": blocks, "embedding": embedding}}
    except (LookupError, ValueError, TypeError) as error:
        cause = "is no checkpoint of earsweep's, nor a ViT or an IResNet of arcface_torch's"
        raise EarsweepError(f"{path}: {cause}. {_OTHER_WEIGHTS}") from error


def checkpoint_network(content: Mapping[str, Any], path: Path, size: Size | None = None) -> Network:
    """Build the network from the result of `read_checkpoint`. `size` must be the one it was trained at."""
    ours = content.get("format") == FORMAT
    try:
        weights = tensors_of(content.get("state_dict_backbone", content))
        if ours:
            config = content["network"]
            preprocessing = Preprocessing(**content["preparation"])
            facts = TrainingFacts(frozenset(content["trained_on"].split()), content["mirror_sum"] is True)
        else:
            blueprint = _blueprint_of(weights, path, size)
            trained = blueprint["options"].get("size", _ARCFACE_SIZE)
            config = {"size": trained, "mean": HALF, "std": HALF, "blueprint": blueprint}
            preprocessing, facts = None, TrainingFacts()
        prefix = _ARCFACE_EMBEDDING.get(config["blueprint"]["library"])
    except (LookupError, TypeError, AttributeError) as error:
        cause = f"is not a whole checkpoint ({first_line(error)})"
        raise EarsweepError(f"{path}: {cause}. Use the file as `train` wrote it.") from error
    if prefix:
        weights.pop("mask_token", None)  # token masking is for training, and is off
        pattern = f"^{re.escape(prefix)}"
        weights = {re.sub(pattern, "embedding.", name): value for name, value in weights.items()}
    remedy: dict[str, Any] = {} if ours else {"remedy": _OTHER_WEIGHTS}
    network = rebuild({**config, "name": path.as_posix()}, weights, path, **remedy)
    if size not in (None, network.size):
        raise EarsweepError(f"{path}: was trained at {format_size(network.size)} px. Leave out --size.")
    return replace(network, preprocessing=preprocessing, training=facts)
