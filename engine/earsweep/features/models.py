"""Load the network that a MODEL argument names: from timm, transformers, a checkpoint or a module."""

import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size, as_size
from earsweep.features.checkpoint import FORMAT, checkpoint_network, read_checkpoint
from earsweep.features.hub import is_timm_repo
from earsweep.features.network import DEFAULT_SIZE, IMAGENET_MEAN, IMAGENET_STD, Network
from earsweep.features.stated import Colours, stated_normalisation
from earsweep.features.timm_models import is_timm_name, timm_network
from earsweep.features.transformers_models import transformers_network
from earsweep.features.weights import read_tensors

_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")


def model_source(model: str | nn.Module) -> str:
    """Tell where a model comes from: `module`, `checkpoint`, `timm`, `hf-hub` (timm's) or `transformers`."""
    if isinstance(model, nn.Module):
        return "module"
    if model.startswith(("hf:", "hf-hub:")):
        return "transformers" if model.startswith("hf:") else "hf-hub"
    if Path(model).is_file() or Path(model).suffix.lower() in _FILE_SUFFIXES:
        return "checkpoint"
    if "/" not in model or is_timm_name(model):
        return "timm"
    return "hf-hub" if is_timm_repo(model) else "transformers"


def load_network(
    model: str | nn.Module,
    size: Size | None,
    random_weights: bool,
    weights: Path | None = None,
    mean: Colours | None = None,
    std: Colours | None = None,
) -> Network:
    """Load a network in fp32 on the CPU, in eval mode.

    `weights` is a file for a timm architecture, and wins over `random_weights`. Random weights are the same
    on every call. `mean` and `std` win over those that a file names, and those over the architecture's.
    """
    source = model_source(model)
    if weights and source not in ("timm", "hf-hub"):
        raise EarsweepError(
            f"--weights {weights}: needs a timm architecture as --model, and a {source} model brings its "
            "own weights. Leave out --weights, or name the architecture."
        )
    file = Path(str(model)) if source == "checkpoint" else weights
    content = {} if file is None else read_tensors(file) if weights else read_checkpoint(file)
    if file and content.get("format") != FORMAT and not (mean and std):
        stated = stated_normalisation(content, file)
        mean, std = mean or stated[0], std or stated[1]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if isinstance(model, nn.Module):
            network = _from_module(model, size, random_weights)
        elif source == "transformers":
            network = transformers_network(
                model, size, random_weights, may_guess=bool(random_weights or (mean and std))
            )
        elif source == "checkpoint":
            network = checkpoint_network(content, Path(model), size)
        else:
            network = timm_network(model, size, random_weights, weights, content, on_hub=source == "hf-hub")
    network.module.eval().requires_grad_(False).to("cpu", torch.float32)
    return replace(network, mean=mean or network.mean, std=std or network.std)


def _from_module(module: nn.Module, size: Size | None, random_weights: bool) -> Network:
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise EarsweepError("TorchScript modules take no hooks. Pass the module as it was before scripting.")
    module = getattr(module, "_orig_mod", module)  # hooks need the module under `torch.compile`
    config = getattr(module, "pretrained_cfg", {})
    return Network(
        name=type(module).__name__,
        module=copy.deepcopy(module),  # the caller's module keeps its mode, device and precision
        size=size or as_size(*config.get("input_size", [DEFAULT_SIZE] * 2)[-2:]),
        mean=tuple(config.get("mean", IMAGENET_MEAN)),
        std=tuple(config.get("std", IMAGENET_STD)),
        random_weights=random_weights,
    )
