"""Store a transformers model so that other versions of transformers load it.

transformers renames tensors between versions, and maps old names only inside `from_pretrained`. So a file
holds the names that `save_pretrained` would write, and is read through `from_pretrained`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from earsweep.core.errors import missing_extra
from earsweep.features.network import Blueprint
from earsweep.features.weights import split_weights

_CODE_KEYS = ("auto_map", "implementation", "quantization")  # config keys that load code


@contextmanager
def quiet_transformers(name: str = "transformers") -> Iterator[Any]:
    """Yield transformers with no progress bars, and no report of the weights that a backbone leaves unused.

    `name` is what the error calls it if it is not installed.
    """
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise missing_extra(name, "hf") from error
    verbosity = transformers.logging.get_verbosity()
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()


def safe_config(value: Any) -> Any:
    """Return a transformers config without the keys that name code, and without class labels."""
    if not isinstance(value, Mapping):
        return value
    dropped = (*_CODE_KEYS, "id2label", "label2id", "_name_or_path")
    keys = [key for key in value if not any(word in str(key) for word in dropped)]
    return {key: safe_config(value[key]) for key in keys}


def _whole_model(blueprint: Blueprint) -> Any:
    with quiet_transformers() as transformers:
        config = transformers.AutoConfig.for_model(**safe_config(blueprint["config"]))
        return transformers.AutoModel.from_config(config, trust_remote_code=False)


def _meta_model(blueprint: Blueprint) -> tuple[Any, str]:
    """Return the whole model without values, and the prefix of the image half if it has one."""
    with torch.device("meta"):
        model = _whole_model(blueprint)
    return model, "vision_model." if hasattr(model, "vision_model") else ""


def transformers_module(blueprint: Blueprint) -> nn.Module:
    """Build a transformers model in fp32, with random weights."""
    module = _whole_model(blueprint).float()
    if not blueprint["pooler"]:
        module.pooler = None
    return getattr(module, "vision_model", module)


def to_saved_names(blueprint: Blueprint, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert a module's state dict to what `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion

    model, prefix = _meta_model(blueprint)
    saved = revert_weight_conversion(model, {prefix + name: tensor for name, tensor in weights.items()})
    return {name.removeprefix(prefix): tensor for name, tensor in saved.items()}


def from_saved_names(blueprint: Blueprint, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert stored weights to this version's state dict. It holds nothing that the file did not."""
    empty, prefix = _meta_model(blueprint)
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict={prefix + name: tensor for name, tensor in weights.items()},
            dtype=torch.float32,
            output_loading_info=True,
        )
    if unknown := report["unexpected_keys"]:
        raise LookupError(f"this version of transformers has no place for `{min(unknown)}`")
    loaded = {name: value for name, value in model.state_dict().items() if name not in report["missing_keys"]}
    return split_weights(loaded, prefix)[0]


def name_origins(blueprint: Blueprint, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each name that `from_saved_names` gives to the stored name that it comes from.

    Each stored tensor is filled with its number and converted, since transformers does not report this.
    """
    names = list(weights)
    numbered = {name: torch.full_like(weights[name], k, dtype=torch.float32) for k, name in enumerate(names)}
    converted = from_saved_names(blueprint, numbered)
    return {name: names[int(value.max())] if value.numel() else name for name, value in converted.items()}
