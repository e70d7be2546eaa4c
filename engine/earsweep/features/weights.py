"""Read files of weights without running code from them, and check that weights fit a module."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from earsweep.core.errors import EarsweepError, require_regular
from earsweep.features.unpickling import unpickle

log = logging.getLogger(__name__)

STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")  # timm's order


def read_tensors(path: Path) -> dict[str, Any]:
    """Load the tensors and plain values of a `.safetensors` file, or of one that `torch.save` wrote."""
    require_regular(path)
    path.open("rb").close()  # for the system's own error, which names the file
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return {"metadata": file.metadata(), **safetensors.torch.load_file(path)}
        return dict(unpickle(path).items())
    except Exception as error:  # torch raises many kinds, and its advice is to allow code
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"holds a `{named[1]}`" if named else "is damaged, or holds more than tensors and plain values"
        )
        raise EarsweepError(
            f"{path}: {cause}. Only files of tensors and plain values are loaded, since others can run code. "
            "Save the model's `state_dict()` alone."
        ) from error


def tensors_of(state: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Return a state dict's tensors, without the prefixes of `DataParallel` and `torch.compile`."""
    tensors = {str(name): value for name, value in state.items() if isinstance(value, Tensor)}
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", name): value for name, value in tensors.items()}


def split_weights(weights: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the tensors under a prefix, without it, and the others."""
    inside = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    return inside, {name: value for name, value in weights.items() if not name.startswith(prefix)}


def state_dict_of(content: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """Return the weights in a file's content, and log which entry they are."""
    found = [key for key in STATE_KEYS if isinstance(content.get(key), Mapping)]
    if not (weights := tensors_of(content[found[0]] if found else content)):
        raise EarsweepError(
            f"{path}: holds no tensors, bare or under {', '.join(STATE_KEYS)}. "
            "Save the model's `state_dict()`."
        )
    if found:
        others = "".join(f", not `{key}`" for key in found[1:])
        log.log(logging.WARNING if others else logging.INFO, "%s: using `%s`%s.", path, found[0], others)
    return weights


def first_mismatch(module: nn.Module, weights: Mapping[str, Tensor]) -> str | None:
    """Describe the first tensor in which weights and module differ, or return None if they fit."""
    own = module.state_dict()
    for name in (*own, *weights):
        expected = f"has the shape {[*own[name].shape]}" if name in own else "is absent"
        found = f"has the shape {[*weights[name].shape]}" if name in weights else "is absent"
        if expected != found and not name.endswith("num_batches_tracked"):
            return f"`{name}` {found} in the file, and {expected} in the network"
    return None


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: Path, remedy: str) -> None:
    """Load weights into the module, or raise an error that names the first tensor that does not fit."""
    if cause := first_mismatch(module, weights):
        raise EarsweepError(f"{origin}: {cause}. {remedy}")
    module.load_state_dict(weights, strict=False)
