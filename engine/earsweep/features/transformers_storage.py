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

_CODE_KEYS = ("auto_map", "implementation", "quantization")  # config keys that load code


def import_transformers() -> Any:
    """Import transformers, or raise an error that says how to install it."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise missing_extra("transformers", "hf") from error
    return transformers


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
    """Hide transformers' progress bars, and its report of the weights that a bare backbone leaves unused."""
    verbosity = transformers.logging.get_verbosity()
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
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
    transformers = import_transformers()
    with quiet(transformers):
        config = transformers.AutoConfig.for_model(**safe_config(blueprint["config"]))
        return transformers.AutoModel.from_config(config, trust_remote_code=False)


def _outline(blueprint: Blueprint) -> tuple[Any, str]:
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

    model, half = _outline(blueprint)
    saved = revert_weight_conversion(model, {half + name: tensor for name, tensor in weights.items()})
    return {name.removeprefix(half): tensor for name, tensor in saved.items()}


def from_saved_names(blueprint: Blueprint, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert stored weights to this version's state dict. It holds nothing that the file did not."""
    outline, half = _outline(blueprint)
    with quiet(import_transformers()), torch.random.fork_rng(devices=[]):
        model, report = type(outline).from_pretrained(
            None,
            config=outline.config,
            state_dict={half + name: tensor for name, tensor in weights.items()},
            dtype=torch.float32,
            output_loading_info=True,
        )
    if unknown := report["unexpected_keys"]:
        raise LookupError(f"this version of transformers has no place for `{min(unknown)}`")
    loaded = {name: value for name, value in model.state_dict().items() if name not in report["missing_keys"]}
    return {name.removeprefix(half): value for name, value in loaded.items() if name.startswith(half)}


def name_origins(blueprint: Blueprint, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each name that `from_saved_names` gives to the stored name that it comes from.

    Each stored tensor is filled with its number and converted, since transformers does not report this.
    """
    names = list(weights)
    numbered = {name: torch.full_like(weights[name], k, dtype=torch.float32) for k, name in enumerate(names)}
    converted = from_saved_names(blueprint, numbered)
    return {name: names[int(value.max())] if value.numel() else name for name, value in converted.items()}
