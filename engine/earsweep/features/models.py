"""Load the network that a MODEL argument names: from timm, transformers, a checkpoint or a module."""

import copy
import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from earsweep.core.errors import EarsweepError, first_line, suggest
from earsweep.core.size import Size, as_size, format_size
from earsweep.features.blueprints import import_transformers, safe_config
from earsweep.features.checkpoint import checkpoint_network, read_checkpoint
from earsweep.features.network import Network

log = logging.getLogger(__name__)

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DEFAULT_SIZE = 224


class WeightsUnavailable(EarsweepError):
    """The model exists, but its weights cannot be downloaded or loaded."""


def load_network(
    model: str | nn.Module, size: Size | None, random_weights: bool, weights: Path | None = None
) -> Network:
    """Load a network in fp32 on the CPU, in eval mode. Random weights are the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if isinstance(model, nn.Module):
            network = _from_module(model, size, random_weights)
        elif model.startswith("hf:"):
            network = _from_transformers(model, size, random_weights)
        elif Path(model).is_file() or Path(model).suffix.lower() in (".pt", ".pth"):
            network = _from_checkpoint(Path(model), size)
        else:
            network = _from_timm(model, size, random_weights)
    network.module.eval().requires_grad_(False).to("cpu", torch.float32)
    return network


def _from_checkpoint(path: Path, size: Size | None) -> Network:
    network = checkpoint_network(read_checkpoint(path), path)
    if size not in (None, network.size):
        raise EarsweepError(f"{path}: was trained at {format_size(network.size)} px. Leave out --size.")
    return network


def _revision(repo: str | None) -> str | None:
    """Return the commit of the weights in the Hugging Face cache, or None if they are not there."""
    from huggingface_hub import try_to_load_from_cache

    file = repo and not Path(repo).exists() and try_to_load_from_cache(repo, "model.safetensors")
    return Path(file).parent.name if isinstance(file, str) else None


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


def unavailable(name: str, error: Exception, remedy: str = "add --random-weights") -> WeightsUnavailable:
    """Build the error for weights that cannot be loaded."""
    return WeightsUnavailable(
        f"{name}: its weights cannot be loaded ({first_line(error)}). Check the name and the connection, "
        f"copy a filled Hugging Face cache to HF_HOME, or {remedy} to run without them."
    )


def _from_timm(name: str, size: Size | None, random_weights: bool) -> Network:
    import timm

    bare = name.removeprefix("timm/")
    try:
        if not timm.is_model(bare):
            raise LookupError(bare)
        config = timm.models.get_pretrained_cfg(bare)
    except (LookupError, RuntimeError) as error:
        known = timm.list_pretrained() if "." in bare else timm.list_models()
        remedy = "Give a timm name, or hf:REPO for transformers."
        raise EarsweepError(f"Unknown model `{name}`.{suggest(bare, known)} {remedy}") from error
    resized = {"img_size": size} if size and config and config.fixed_input_size else {}
    try:
        module = timm.create_model(bare, pretrained=not random_weights, **resized)
    except (AssertionError, TypeError) as error:
        cause = f"cannot be built at {size} px ({first_line(error)})"
        raise EarsweepError(f"{name} {cause}. Change --size.") from error
    except Exception as error:  # the hub's client raises many kinds
        raise unavailable(name, error) from error
    own = module.pretrained_cfg
    return Network(
        name=name,
        module=module,
        size=size or as_size(*own["input_size"][-2:]),
        mean=tuple(own["mean"]),
        std=tuple(own["std"]),
        random_weights=random_weights,
        blueprint={"library": "timm", "name": bare, "options": resized},
        revision=None if random_weights else _revision(own.get("hf_hub_id")),
    )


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


def _from_transformers(name: str, size: Size | None, random_weights: bool) -> Network:
    transformers = import_transformers()
    repo = name.removeprefix("hf:")
    missing = []
    try:
        with quiet(transformers):
            config = transformers.AutoConfig.from_pretrained(repo, trust_remote_code=False)
            if random_weights:
                module = transformers.AutoModel.from_config(config, trust_remote_code=False)
            else:
                module, report = transformers.AutoModel.from_pretrained(
                    repo, output_loading_info=True, trust_remote_code=False
                )
                missing = sorted(report["missing_keys"])
    except Exception as error:
        raise unavailable(name, error) from error

    # transformers fills in absent weights at random. A classifier's checkpoint has no pooler: drop it.
    pooler = not any(key.startswith("pooler.") for key in missing)
    if not pooler:
        module.pooler = None
    if missing := [key for key in missing if not key.startswith("pooler.")]:
        remedy = "Load it yourself and pass the module."
        raise EarsweepError(f"{name}: the checkpoint lacks {missing[0]}. {remedy}")
    module = getattr(module, "vision_model", module)  # the image half of CLIP and its like
    parameters = inspect.signature(module.forward).parameters
    if next(iter(parameters)) != "pixel_values":
        raise EarsweepError(f"{name}: is no vision model, since it takes no pixel_values. Choose another.")

    try:
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(repo)[0]
    except OSError:
        log.warning("%s names no image processor: using ImageNet's mean and deviation.", name)
        processor = {}
    normalises = processor.get("do_normalize", True)
    return Network(
        name=name,
        module=module,
        size=size or _native_size(processor, module.config),
        mean=tuple(processor.get("image_mean", IMAGENET_MEAN)) if normalises else (0.0,) * 3,
        std=tuple(processor.get("image_std", IMAGENET_STD)) if normalises else (1.0,) * 3,
        random_weights=random_weights,
        arguments={"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in parameters else {},
        blueprint={"library": "transformers", "config": safe_config(config.to_dict()), "pooler": pooler},
        revision=None if random_weights else _revision(repo),
    )


def _native_size(processor: Mapping[str, Any], config: Any) -> int:
    """Return the input size that the image processor, or else the model's config, specifies."""
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop or processor.get("size") or getattr(config, "image_size", DEFAULT_SIZE)
    if isinstance(size, Mapping):
        size = size.get("height") or size.get("shortest_edge") or DEFAULT_SIZE
    return size if isinstance(size, int) else size[0]
