"""Find a stored layer again, after another version of transformers has renamed the model's modules."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from earsweep.core.size import height_width
from earsweep.features.capture import TracedNetwork
from earsweep.features.layer import Layer

PROJECTIONS = 8
TOLERANCE = 1e-3  # of a signature's length

Signature = Mapping[str, Any]  # JSON: a layer's `shape`, and some `projections` of its output for one image


def _through_input(projection: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return projection.get_submodule("input")(*inputs)


def expose_attention(root: nn.Module) -> None:
    """Make the input of each attention's output projection a layer. Earlier versions had a module for it."""
    for path, module in list(root.named_modules()):
        if path.endswith(".o_proj"):
            module.add_module("input", nn.Identity())
            module.register_forward_pre_hook(_through_input)


def signatures(model: TracedNetwork, layers: Sequence[Layer]) -> dict[str, Signature]:
    """Describe layers by what they compute for a fixed image of noise, which no name changes."""
    random = np.random.RandomState(0)  # unlike NumPy's newer generators, its numbers never change
    pixels = torch.from_numpy(random.randint(256, size=(1, *height_width(model.size), 3)).astype(np.uint8))
    directions = random.randint(2, size=(max(layer.values for layer in layers), PROJECTIONS)) - 0.5
    found: dict[str, Signature] = {}

    def keep(layer: Layer, _: int, activations: Tensor) -> None:
        projections = activations.cpu().numpy().ravel() @ directions[: layer.values]
        found[layer.name] = {"shape": [*layer.shape], "projections": projections.tolist()}

    device = next(model.network.module.parameters()).device
    model.source(pixels, device, "fp32").feed(layers, np.arange(1), 0, keep)
    return found


def layer_by_signature(model: TracedNetwork, name: str, signature: Signature) -> Layer | None:
    """Return the layer that computes what the stored one did, preferring the one of its name."""
    alike = [layer for layer in model.layers if [*layer.shape] == signature["shape"]]
    stored = np.array(signature["projections"])
    for layers in ([layer for layer in alike if layer.name == name], alike):
        if layers:
            found = signatures(model, layers)
            gaps = [np.linalg.norm(found[layer.name]["projections"] - stored) for layer in layers]
            if min(gaps) <= TOLERANCE * np.linalg.norm(stored):
                return layers[np.argmin(gaps)]
    return None


def _common_module(tensors: Iterable[str]) -> list[str]:
    """Return the parts of the path of the innermost module that holds all these tensors."""
    levels = zip(*(name.split(".")[:-1] for name in tensors), strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]


def _moved(path: str, origins: Mapping[str, str]) -> str | None:
    """Return the path of the module that now holds just the tensors that the one at `path` held."""
    held = {new: old for new, old in origins.items() if old.startswith(f"{path}.")}
    if not held:
        return None
    new, old = (_common_module(names) for names in (held, held.values()))
    levels = len(old) - len(path.split("."))  # of containers around the tensors' own module
    moved = ".".join(new[: len(new) - levels])
    return moved if {name for name in origins if name.startswith(f"{moved}.")} == held.keys() else None


def layer_by_tensors(model: TracedNetwork, name: str) -> Layer | None:
    """Return the layer that had this name when the weights were stored, by where its tensors went.

    This is for encoders of format version 1, which hold no signatures.
    """
    origins = model.network.stored_names
    layers = {layer.name: layer for layer in model.layers}
    if all(new == old for new, old in origins.items()):
        return layers.get(name)
    parts = re.fullmatch(r"(.*?)((?:\.add)?(?:#\d+)?)", name)
    assert parts
    path, suffix = parts.groups()
    if moved := _moved(path, origins):
        return layers.get(moved + suffix)

    parent, _, child = path.rpartition(".")
    if child in ("attention", "self") and (projection := _moved(f"{parent}.output.dense", origins)):
        return None if suffix else layers.get(f"{projection}.input")  # see `expose_attention`
    # A BERT-style block's `intermediate` (dense, activation) and `output` (dense, sum) became one MLP.
    path = parent if child == "intermediate_act_fn" else path
    if dense := layers.get(_moved(f"{path}.dense", origins) or ""):
        later = [layer for layer in model.layers if layer.listed and layer.tensor > dense.tensor]
        if path.endswith(".intermediate") and not suffix:
            return later[0]
        if path.endswith(".output") and suffix == ".add":
            return next((layer for layer in later if layer.kind == "Add"), None)
    if any(old.startswith(f"{path}.") for old in origins.values()):
        return None

    # A module without tensors, such as an activation, stays in its parent.
    if not parent:
        return layers.get(name)
    moved = _moved(parent, origins)
    return layers.get(f"{moved}.{child}{suffix}") or layers.get(f"{moved}.{child}_fn{suffix}")
