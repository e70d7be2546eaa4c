"""A transformers model as a network: its bare backbone, with its image processor's normalisation."""

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from earsweep.core.errors import EarsweepError, require_regular_tree
from earsweep.core.size import Size, as_size, stored_size
from earsweep.features.hub import cached_revision, unavailable
from earsweep.features.image_processor import processor_normalisation
from earsweep.features.network import DEFAULT_SIZE, Network
from earsweep.features.transformers_storage import quiet_transformers, safe_config


def transformers_network(name: str, size: Size | None, random_weights: bool, may_guess: bool) -> Network:
    """Load the model of a hub repository or a folder, without running code from it.

    `may_guess` says that no result depends on its own normalisation.
    """
    repo = name.removeprefix("hf:")
    require_regular_tree(Path(repo))
    report: Mapping[str, Any] = {"missing_keys": (), "unexpected_keys": ()}
    with quiet_transformers() as transformers:
        try:
            config = transformers.AutoConfig.from_pretrained(repo, trust_remote_code=False)
            if random_weights:
                module = transformers.AutoModel.from_config(config, trust_remote_code=False)
            else:
                module, report = transformers.AutoModel.from_pretrained(
                    repo,
                    dtype=torch.float32,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # so that the report names them
                    trust_remote_code=False,
                )
        except Exception as error:
            raise unavailable(name, error) from error

    # transformers fills in absent weights at random. A classifier's checkpoint has no pooler: drop it.
    pooler = not any(key.startswith("pooler.") for key in report["missing_keys"])
    if not pooler:
        module.pooler = None
    _require_fit(name, module, report)
    module = getattr(module, "vision_model", module)  # the image half of CLIP and its like
    parameters = inspect.signature(module.forward).parameters
    if next(iter(parameters)) != "pixel_values":
        raise EarsweepError(f"{name}: is no vision model, since it takes no pixel_values. Choose another.")

    try:
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(repo)[0]
    except OSError:
        processor = {}
    with quiet_transformers():
        normalisation = processor_normalisation(transformers, repo, processor, may_guess)
    trained = stored_size(getattr(module.config, "image_size", None) or DEFAULT_SIZE)
    size = size or _processor_size(processor) or trained
    # transformers resamples position embeddings as if they were a square's, even to their own size.
    resamples = "interpolate_pos_encoding" in parameters and isinstance(trained, int)
    return Network(
        name=name,
        module=module,
        size=size,
        **normalisation._asdict(),
        random_weights=random_weights,
        arguments={"interpolate_pos_encoding": True} if resamples else {},
        blueprint={"library": "transformers", "config": safe_config(config.to_dict()), "pooler": pooler},
        revision=None if random_weights else cached_revision(repo),
    )


def _require_fit(name: str, module: Any, report: Mapping[str, Any]) -> None:
    """Raise if `from_pretrained` left a tensor at random, or left out blocks that the checkpoint has."""
    unused = [key.removeprefix(f"{module.base_model_prefix}.") for key in report["unexpected_keys"]]
    faults = {
        "lacks": [key for key in report["missing_keys"] if not key.startswith("pooler.")],
        "has another shape of": [entry[0] for entry in report.get("mismatched_keys", ())],
        "has more blocks, such as": _beyond_the_blocks(module, unused),
    }
    for fault, keys in faults.items():
        if keys:
            raise EarsweepError(
                f"{name}: the checkpoint does not fit its config.json, since it {fault} {min(keys)}. "
                "Mend the config, or load it yourself and pass the module."
            )


def _beyond_the_blocks(module: nn.Module, keys: Iterable[str]) -> list[str]:
    """Return the keys that belong to an entry past the end of one of the module's lists."""
    lists = (pair for pair in module.named_modules() if isinstance(pair[1], nn.ModuleList | nn.Sequential))
    ends = tuple(f"{path}.{len(list(blocks.children()))}." for path, blocks in lists)
    return [key for key in keys if key.startswith(ends)]


def _processor_size(processor: Mapping[str, Any]) -> Size | None:
    """Return the input size that the image processor's JSON states."""
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop or processor.get("size")
    if not isinstance(size, Mapping):
        return size and stored_size(size)
    if height := size.get("height"):
        return as_size(height, size.get("width") or height)
    return size.get("shortest_edge") or DEFAULT_SIZE
