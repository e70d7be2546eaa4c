"""Rebuild a network from JSON and tensors. Neither can name code to run, or anything to download."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from earsweep.core.errors import EarsweepError, first_line, missing_extra
from earsweep.core.size import stored_size
from earsweep.features.network import Blueprint, Network, Preprocessing

_CODE_KEYS = ("auto_map", "implementation", "quantization")  # transformers config keys that load code


def safe_config(value: Any) -> Any:
    """Return a transformers config without the keys that name code, and without class labels."""
    if not isinstance(value, Mapping):
        return value
    dropped = (*_CODE_KEYS, "id2label", "label2id", "_name_or_path")
    keys = [key for key in value if not any(word in str(key) for word in dropped)]
    return {key: safe_config(value[key]) for key in keys}


def import_transformers() -> Any:
    """Import transformers, or raise an error that says how to install it."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise missing_extra("transformers", "hf") from error
    return transformers


def _transformers_module(blueprint: Blueprint) -> nn.Module:
    transformers = import_transformers()
    config = transformers.AutoConfig.for_model(**safe_config(blueprint["config"]))
    module = transformers.AutoModel.from_config(config, trust_remote_code=False)
    if not blueprint["pooler"]:
        module.pooler = None
    return getattr(module, "vision_model", module)


def build(blueprint: Blueprint) -> nn.Module:
    """Build the module that a blueprint describes, with random weights."""
    import timm

    from earsweep.features import pawvit

    library = blueprint["library"]
    options = blueprint.get("options", {})
    if library == "timm":
        if ":" in blueprint["name"] or not timm.is_model(blueprint["name"]):
            raise LookupError(f"this timm has no model {blueprint['name']}")
        resized: dict[str, Any] = {"img_size": stored_size(options["img_size"])} if options else {}
        return timm.create_model(blueprint["name"], **resized)
    if library == "transformers":
        return _transformers_module(blueprint)
    if library == "embedder":
        return pawvit.Embedder(build(blueprint["backbone"]), **options)
    return {"vit": pawvit.Vit, "iresnet": pawvit.IResNet}[library](**options)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: Path) -> None:
    """Load weights into the module, or raise an error that names the first tensor that does not fit."""
    own = module.state_dict()
    for name in (*own, *weights):
        expected = f"has the shape {[*own[name].shape]}" if name in own else "is absent"
        found = f"has the shape {[*weights[name].shape]}" if name in weights else "is absent"
        if expected != found and not name.endswith("num_batches_tracked"):
            raise EarsweepError(f"{origin}: `{name}` {found} in the file, and {expected} in the network.")
    module.load_state_dict(weights, strict=False)


def rebuild(
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    origin: Path,
    preprocessing: Preprocessing | None = None,
    module: nn.Module | None = None,
) -> Network:
    """Rebuild a network from its `Network.config` and weights. Pass `module` if there is no blueprint."""
    try:
        module = module or build(config["blueprint"])
        given: dict[str, Any] = {**config, "mean": tuple(config["mean"]), "std": tuple(config["std"])}
        given["size"] = stored_size(config["size"])
        network = Network(module=module.eval().requires_grad_(False), preprocessing=preprocessing, **given)
    except (LookupError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise EarsweepError(f"{origin}: its network cannot be built ({first_line(error)}).") from error
    load_weights(module, weights, origin)
    return network
