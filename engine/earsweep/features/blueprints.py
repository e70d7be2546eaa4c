"""Build a network again from JSON and tensors. Neither can name code to run, or anything to download."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from earsweep.core.errors import EarsweepError, first_line, missing_extra
from earsweep.features.network import Blueprint, Network, Preprocessing

_CODE_KEYS = ("auto_map", "implementation", "quantization")  # by which a transformers config fetches code


def safe_config(value: Any) -> Any:
    """A transformers config without the keys that name code, and without a classifier's labels."""
    if not isinstance(value, Mapping):
        return value
    dropped = (*_CODE_KEYS, "id2label", "label2id", "_name_or_path")
    return {
        key: safe_config(item) for key, item in value.items() if not any(word in str(key) for word in dropped)
    }


def _transformers_module(blueprint: Blueprint) -> nn.Module:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise missing_extra("transformers", "hf") from error
    config = transformers.AutoConfig.for_model(**safe_config(blueprint["config"]))
    module = transformers.AutoModel.from_config(config, trust_remote_code=False)
    if not blueprint["pooler"]:
        module.pooler = None
    return getattr(module, "vision_model", module)


def build(blueprint: Blueprint) -> nn.Module:
    """With random weights."""
    import timm

    from earsweep.features import pawvit

    library, options = blueprint["library"], blueprint.get("options", {})
    if library == "timm":
        if ":" in blueprint["name"] or not timm.is_model(blueprint["name"]):
            raise LookupError(f"this timm has no model {blueprint['name']}")
        return timm.create_model(
            blueprint["name"], **{"img_size": int(options["img_size"])} if options else {}
        )
    if library == "transformers":
        return _transformers_module(blueprint)
    if library == "embedder":
        return pawvit.Embedder(build(blueprint["backbone"]), **options)
    return {"vit": pawvit.Vit, "iresnet": pawvit.IResNet}[library](**options)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: Path) -> None:
    """Refuses weights that do not fit, and names the first that does not."""
    own = module.state_dict()
    for name in (*own, *weights):
        expected, found = (
            f"has the shape {[*each[name].shape]}" if name in each else "is absent" for each in (own, weights)
        )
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
    """The inverse of `Network.described`. `module` stands in where there is no blueprint."""
    try:
        module = module or build(config["blueprint"])
        given: dict[str, Any] = {
            **config,
            "mean": tuple(config["mean"]),
            "std": tuple(config["std"]),
        }
        network = Network(module=module.eval().requires_grad_(False), preprocessing=preprocessing, **given)
    except (LookupError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise EarsweepError(f"{origin}: its network cannot be built ({first_line(error)}).") from error
    load_weights(module, weights, origin)
    return network
