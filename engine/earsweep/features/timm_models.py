"""timm's networks: by name or from the hub, with their own weights or with those of `--weights`."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from earsweep.core.errors import EarsweepError, first_line, suggest
from earsweep.core.size import Size, as_size, format_size, stored_size
from earsweep.features.hub import cached_revision, hub_config, unavailable
from earsweep.features.network import Blueprint, Network
from earsweep.features.stated import stated_size, training_arguments
from earsweep.features.weights import load_weights, split_weights, state_dict_of

log = logging.getLogger(__name__)

_LOADING_OPTIONS = ("pretrained", "checkpoint", "cache")  # options that begin so can name a file or a URL


class _LeftOut(nn.Identity):
    def forward(self, input: Tensor, *_: Any, **__: Any) -> Tensor:
        return input


def is_timm_name(name: str) -> bool:
    """Return whether timm knows this architecture, and its tag if it has one."""
    import timm

    bare = name.removeprefix("timm/")
    return ":" not in bare and timm.is_model(bare) and ("." not in bare or bare in timm.list_pretrained())


def leave_out(module: nn.Module, names: Iterable[str]) -> None:
    """Replace these submodules by ones that pass their input on."""
    for name in names:
        module.set_submodule(name, _LeftOut())


def timm_module(blueprint: Blueprint) -> Any:
    """Build a timm model with random weights. `without` names the submodules to leave out."""
    import timm

    options = dict(blueprint.get("options", {}))
    if ":" in blueprint["name"] or not timm.is_model(blueprint["name"]):
        raise LookupError(f"this timm has no model {blueprint['name']}")
    if refused := [key for key in options if key.startswith(_LOADING_OPTIONS)]:
        raise LookupError(f"the option {refused[0]} is not allowed")
    if "img_size" in options:
        options["img_size"] = stored_size(options["img_size"])
    module = timm.create_model(blueprint["name"], **options)
    leave_out(module, blueprint.get("without", ()))
    return module


def _registered(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the architecture, the options and the pretrained config of a model in timm's registry."""
    import timm

    bare = name.removeprefix("timm/")
    try:
        if not timm.is_model(bare):
            raise LookupError(bare)
        config = timm.models.get_pretrained_cfg(bare)
    except (LookupError, RuntimeError) as error:
        known = timm.list_pretrained() if "." in bare else timm.list_models()
        remedy = "Give a timm name, or a hub id as OWNER/REPO."
        raise EarsweepError(f"Unknown model `{name}`.{suggest(bare, known)} {remedy}") from error
    return bare, {}, config.to_dict() if config else {}


def _on_hub(repo: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Like `_registered`, for a repository. The options are all that builds the model without the hub."""
    import timm

    stored = hub_config(repo)
    architecture = str(stored.get("architecture"))
    if not timm.is_model(architecture) or ":" in architecture:
        raise EarsweepError(
            f"{repo}: its config.json names no architecture that this timm knows. Upgrade timm, or give a "
            f"transformers model as hf:{repo}."
        )
    config, _, arguments = timm.models.load_model_config_from_hf(repo)
    options = {"num_classes": config.get("num_classes", 1000)}
    if config.get("fixed_input_size") and "input_size" in config:
        options["img_size"] = as_size(*config["input_size"][-2:])
    return architecture, options | arguments, config


def timm_network(
    name: str,
    size: Size | None,
    random_weights: bool,
    weights: Path | None,
    content: Mapping[str, Any],
    on_hub: bool,
) -> Network:
    """Load a timm model. `content` is that of `weights`, for which at most a config is downloaded."""
    import timm

    repo = name.removeprefix("hf-hub:")
    architecture, options, config = _on_hub(repo) if on_hub else _registered(name)
    if weights:
        options |= _trained_options(content, architecture, weights)
        if "." in (tagged := _trained_model(content)) and not on_hub:  # its tag decides the normalisation
            architecture, _, config = _registered(tagged)
        trained = stated_size(content)
        if config.get("fixed_input_size") and isinstance(trained, tuple) and size not in (None, trained):
            cause = f"was trained at {format_size(trained)} px, and only a square's positions are resampled"
            raise EarsweepError(f"{weights}: {cause}. Leave out --size.")
        if trained and not size:
            size = trained
            log.info("%s: was trained at %s px.", weights, format_size(size))
    native = as_size(*config.get("input_size", (0, 0))[-2:])
    resized = {"img_size": size} if size and size != native and config.get("fixed_input_size") else {}
    blueprint = {"library": "timm", "name": architecture, "options": options | resized}
    pretrained = not (random_weights or weights)
    try:
        if pretrained:
            module = timm.create_model(f"hf-hub:{repo}" if on_hub else architecture, True, **resized)
        else:
            module = timm_module(blueprint)
    except Exception as error:  # the hub's client raises many kinds
        if pretrained and not isinstance(error, AssertionError | TypeError):
            raise unavailable(name, error) from error
        cause = f"cannot be built at {format_size(size or native)} px ({first_line(error)})"
        raise EarsweepError(f"{name} {cause}. Change --size.") from error
    own = {**module.pretrained_cfg, **(config if on_hub else {})}
    if weights:
        module, blueprint = _with_weights(module, blueprint, content, weights, resample=size is not None)
    return Network(
        name=name,
        module=module,
        size=size or as_size(*own["input_size"][-2:]),
        mean=tuple(own["mean"]),
        std=tuple(own["std"]),
        random_weights=random_weights and not weights,
        blueprint=blueprint,
        revision=cached_revision(own.get("hf_hub_id")) if pretrained else None,
    )


def _with_weights(
    module: Any, blueprint: Blueprint, content: Mapping[str, Any], path: Path, resample: bool
) -> tuple[Any, Any]:
    """Return the architecture with the weights of a file, and its blueprint.

    The file's head is kept if it is timm's own, with any number of classes. Otherwise the network ends
    before its classifier, or before its whole head if the file lacks other parts of that.
    """
    weights = _without_wrapper(state_dict_of(content, path), module, path)
    classifiers = module.pretrained_cfg.get("classifier") or ()
    classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
    heads = {name.split(".")[0] for name in classifiers}

    def in_head(name: str) -> bool:
        return name.split(".")[0] in heads

    stored = weights.get(f"{classifiers[0]}.weight") if classifiers else None
    classes = len(stored) if stored is not None and stored.ndim else 0
    for count, without in ((classes, []), (0, []), (0, sorted(heads))):
        blueprint = {**blueprint, "options": {**blueprint["options"], "num_classes": count}}
        blueprint = {**blueprint, "without": without} if without else blueprint
        module = timm_module(blueprint)
        own = module.state_dict()
        if all(name in weights and weights[name].shape == own[name].shape for name in filter(in_head, own)):
            break

    # Older timm saved buffers that it now computes. Any other tensor of a known part is a mismatch.
    computed = dict(module.named_buffers())
    extra = [name for name in weights if name not in own]
    foreign = [name for name in extra if in_head(name) or not hasattr(module, name.split(".")[0])]
    # The blocks see a register or a distillation token, but a mask token only in training.
    foreign = [name for name in foreign if name == "mask_token" or not name.endswith(("_token", "_tokens"))]
    unused = {*foreign, *(name for name in extra if name in computed)}
    used = {name: tensor for name, tensor in weights.items() if name not in unused}
    if resample:
        used |= _resampled_positions(used, module, path)
    remedy = f"Give the --model and the --size that it was trained with, if not {blueprint['name']}'s."
    load_weights(module, used, path, remedy)
    if foreign:
        parts = ", ".join(dict.fromkeys(name.rpartition(".")[0] or name for name in foreign))
        log.warning("%s: left out what %s has no place for: %s.", path, blueprint["name"], parts)
    return module, blueprint


def _without_wrapper(weights: dict[str, Tensor], module: nn.Module, path: Path) -> dict[str, Tensor]:
    """Remove the prefix, such as `backbone.`, of a network that was saved as part of a larger module."""
    own = module.state_dict().keys()
    if 2 * len(own & weights.keys()) > len(own):
        return weights
    counts: Counter[str] = Counter()
    for name in weights:
        starts = (place + 1 for place, letter in enumerate(name) if letter == ".")
        counts.update(name[:start] for start in starts if name[start:] in own)
    prefixes = [prefix for prefix, count in counts.items() if 2 * count > len(own)]
    if len(prefixes) > 1:
        copies = " and ".join(f"`{prefix}`" for prefix in prefixes)
        raise EarsweepError(f"{path}: holds the network under {copies}. Save the one to use alone.")
    if not prefixes:
        return weights
    log.warning("%s: using only what lies under `%s`.", path, prefixes[0])
    return split_weights(weights, prefixes[0])[0]


def _resampled_positions(weights: Mapping[str, Tensor], module: nn.Module, path: Path) -> dict[str, Tensor]:
    """Return the position embeddings that are of another input size, resampled as timm does it."""
    own = module.state_dict()
    names = [name for name in weights if "pos" in name and name in own]
    if names := [name for name in names if weights[name].shape != own[name].shape]:
        with suppress(Exception):  # the model has no such function, or it fails: the mismatch is reported
            adapted = sys.modules[type(module).__module__].checkpoint_filter_fn(dict(weights), module)
            if all(adapted[name].shape == own[name].shape for name in names):
                log.warning("%s: resampled `%s` to --size, taking it to be a square's.", path, names[0])
                return {name: adapted[name] for name in names}
    return {}


def _trained_model(content: Mapping[str, Any]) -> str:
    """Return the timm model that a training script's arguments name, or ""."""
    name = training_arguments(content).get("model")
    return name.removeprefix("timm/") if isinstance(name, str) and is_timm_name(name) else ""


def _trained_options(content: Mapping[str, Any], architecture: str, path: Path) -> dict[str, Any]:
    """Return the options with which timm's train.py built the network. The weights do not show them."""
    if (name := _trained_model(content)) and name.partition(".")[0] != architecture.partition(".")[0]:
        raise EarsweepError(f"{path}: was trained as {name}, not {architecture}. Give --model {name}.")
    arguments = training_arguments(content)
    try:
        pooling = {"global_pool": arguments["gp"]} if arguments.get("gp") else {}
        return json.loads(json.dumps({**pooling, **(arguments.get("model_kwargs") or {})}))
    except (TypeError, ValueError) as error:
        cause = "was trained with `model_kwargs` that are not plain values"
        raise EarsweepError(f"{path}: {cause}. Load it yourself and pass the module.") from error
