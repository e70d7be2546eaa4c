"""Rebuild a network from JSON and tensors. Neither can name code to run, or anything to download."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from earsweep.core.errors import EarsweepError, first_line
from earsweep.core.size import stored_size
from earsweep.features.network import Blueprint, Network
from earsweep.features.timm_models import timm_module
from earsweep.features.transformers_storage import (
    from_saved_names,
    name_origins,
    to_saved_names,
    transformers_module,
)
from earsweep.features.weights import first_mismatch, load_weights, split_weights


def build(blueprint: Blueprint) -> nn.Module:
    """Build the module that a blueprint describes, with random weights."""
    from earsweep.features import pawvit

    library = blueprint["library"]
    options = blueprint.get("options", {})
    if library == "timm":
        return timm_module(blueprint)
    if library == "transformers":
        return transformers_module(blueprint)
    if library == "embedder":
        return pawvit.Embedder(build(blueprint["backbone"]), **options)
    return {"vit": pawvit.Vit, "iresnet": pawvit.IResNet}[library](**options)


def _backbone(blueprint: Blueprint | None) -> tuple[Blueprint, str]:
    """Return the blueprint of the network below any embedding head, and the prefix of its tensors."""
    if blueprint and blueprint["library"] == "embedder":
        return blueprint["backbone"], "backbone."
    return blueprint or {"library": None}, ""


def uses_transformers(network: Network) -> bool:
    return _backbone(network.blueprint)[0]["library"] == "transformers"


def stored_weights(network: Network) -> dict[str, Tensor]:
    """Return a network's weights on the CPU, under the names that `rebuild` takes."""
    weights = {name: tensor.detach().cpu() for name, tensor in network.module.state_dict().items()}
    if not uses_transformers(network):
        return weights
    backbone, prefix = _backbone(network.blueprint)
    inside, head = split_weights(weights, prefix)
    return {prefix + name: tensor for name, tensor in to_saved_names(backbone, inside).items()} | head


def _current_weights(
    blueprint: Blueprint | None, module: nn.Module, weights: Mapping[str, Tensor]
) -> tuple[Mapping[str, Tensor], dict[str, str]]:
    """Return stored weights under the module's names, and `Network.stored_names`."""
    backbone, prefix = _backbone(blueprint)
    if backbone["library"] != "transformers":
        return weights, {}
    if not first_mismatch(module, weights):
        return weights, {name: name for name in weights}
    inside, head = split_weights(weights, prefix)
    current = {prefix + name: tensor for name, tensor in from_saved_names(backbone, inside).items()}
    origins = {prefix + new: prefix + old for new, old in name_origins(backbone, inside).items()}
    origins |= {name: name for name in head}
    rank = {name: position for position, name in enumerate(weights)}
    # Tables of indices follow from the config, and only some versions save them.
    tables = {name: value for name, value in module.state_dict().items() if not value.is_floating_point()}
    return tables | current | head, dict(sorted(origins.items(), key=lambda pair: rank.get(pair[1], 0)))


def rebuild(
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    origin: Path,
    module: nn.Module | None = None,
    remedy: str = "Use the model and the library versions that it was made with.",
) -> Network:
    """Rebuild a network from its `Network.config` and weights. Pass `module` if there is no blueprint."""
    try:
        module = (module or build(config["blueprint"])).eval().requires_grad_(False)
        weights, names = _current_weights(config["blueprint"], module, weights)
        given: dict[str, Any] = {**config, "mean": tuple(config["mean"]), "std": tuple(config["std"])}
        given["size"] = stored_size(config["size"])
        network = Network(module=module, stored_names=names, **given)
    except EarsweepError:
        raise
    except Exception as error:  # timm and transformers raise many kinds
        cause = f"its network cannot be built ({first_line(error)})"
        raise EarsweepError(f"{origin}: {cause}. {remedy}") from error
    load_weights(module, weights, origin, remedy)
    return network
