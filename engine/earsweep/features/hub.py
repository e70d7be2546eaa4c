"""What timm's and transformers' models share on the Hugging Face hub."""

import json
from pathlib import Path

from earsweep.core.errors import EarsweepError, first_line


class WeightsUnavailable(EarsweepError):
    """The model exists, but its weights cannot be downloaded or loaded."""


def unavailable(name: str, error: Exception, remedy: str = "add --random-weights") -> WeightsUnavailable:
    """Build the error for weights that cannot be loaded."""
    return WeightsUnavailable(
        f"{name}: its weights cannot be loaded ({first_line(error)}). Check the name and the connection, "
        f"copy a filled Hugging Face cache to HF_HOME, or {remedy} to run without them."
    )


def hub_config(repo: str) -> dict:
    """Download the `config.json` of `OWNER/REPO`, or of `OWNER/REPO@REVISION` as timm writes it."""
    from huggingface_hub import hf_hub_download

    name, _, revision = repo.partition("@")
    try:
        file = hf_hub_download(name, "config.json", revision=revision or None)
        return dict(json.loads(Path(file).read_bytes()))
    except Exception as error:  # the hub's client raises many kinds
        raise EarsweepError(
            f"{repo}: is no file, and no config.json of that name can be read from the Hugging Face hub "
            f"({first_line(error)}). Check the name and the connection. A folder is given as hf:FOLDER."
        ) from error


def is_timm_repo(repo: str) -> bool:
    """Tell by its config whether a repository holds a model of timm's, or else of transformers'."""
    config = hub_config(repo)
    if "architecture" not in config and "model_type" not in config:
        remedy = "Load it yourself and pass the module."
        raise EarsweepError(f"{repo}: its config.json is neither timm's nor transformers'. {remedy}")
    return "model_type" not in config


def cached_revision(repo: str | None) -> str | None:
    """Return the commit of the weights in the Hugging Face cache, or None if they are not there."""
    from huggingface_hub import try_to_load_from_cache

    if not repo or Path(repo).exists():
        return None
    name, _, revision = repo.partition("@")
    file = try_to_load_from_cache(name, "model.safetensors", revision=revision or None)
    return Path(file).parent.name if isinstance(file, str) else None
