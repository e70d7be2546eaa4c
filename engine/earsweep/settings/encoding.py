"""The commands that make and use templates."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earsweep.settings.base import Settings, setting
from earsweep.settings.parse import (
    as_count,
    as_models,
    as_names,
    as_number,
    as_path,
    as_ratio,
    as_size,
    as_whole,
    choice,
    switch,
)
from earsweep.settings.shared import OVERWRITE, ClusterSettings, DeviceSettings, ImageSettings

_OWN_MODULE = "From Python: the modules that the encoder was fitted on."


@dataclass(frozen=True, kw_only=True)
class FitSettings(ImageSettings):
    """Learn an encoder of small templates from labelled images."""

    out: Path = setting(as_path, "FOLDER", "Where to write the encoder.")
    orient: str | None = setting(
        choice("none", "labels", "auto"), "HOW", "none, labels or auto. Default: auto.", None
    )
    model: tuple[Any, ...] = setting(
        as_models, "MODEL", "May be repeated. Default: resnet50.a1_in1k at 160 px.", ()
    )
    size: int | None = setting(as_size, "N", "Side of the models' input. Default: each model's own.", None)
    layers: tuple[str, ...] | None = setting(
        as_names, "A,B,GLOB*", "Default: three from the middle of each model.", None
    )
    values: int = setting(as_size, "N", "The most values in a template.", 512)
    from_: Path | None = setting(
        as_path, "RUN", "Learn no projection: give the scores of a sweep or a fusion.", None
    )
    best: int = setting(as_count, "N", "With --from a sweep: the mean score of its best N rows.", 1)
    seed: int = setting(as_whole, "N", "Of the folds of people.", 0)


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(ClusterSettings, ImageSettings):
    """Write one template per image."""

    data: Path = setting(as_path, "DATA", "A folder of images, a manifest CSV or one image.", positional=True)
    encoder: Path = setting(as_path, "ENCODER", "The folder that `fit` wrote.")
    out: Path = setting(as_path, "FILE", "A name that ends in .npz, .zarr, .parquet or .mat.")
    dtype: str = setting(choice("fp16", "fp32", "int8"), "TYPE", "fp16, fp32 or int8.", "fp16")
    model: tuple[Any, ...] = setting(as_models, "MODULE", _OWN_MODULE, ())


@dataclass(frozen=True, kw_only=True)
class MatchSettings(DeviceSettings):
    """Find the best gallery entries for each probe, and decide who it is."""

    gallery: Path = setting(as_path, "GALLERY", "A template file.", positional=True)
    probes: Path = setting(as_path, "PROBES", "A template file of the same encoder.", positional=True)
    top: int = setting(as_count, "K", "Entries per probe.", 5)
    fmr: float | None = setting(as_ratio, "X", "Decide at this FMR: 1e-2, 1e-3 or 1e-4. Default: 1e-3.", None)
    threshold: float | None = setting(as_number, "X", "Decide at this score instead.", None)
    out: Path | None = setting(as_path, "FILE", "Also write the matches to this CSV.", None)
    overwrite: bool = setting(switch, "", OVERWRITE, False)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Write an encoder or a checkpoint as ONNX, from resized 8-bit pixels to the template."""

    encoder: Path = setting(
        as_path, "ENCODER", "The folder that `fit` wrote, or a checkpoint.", positional=True
    )
    out: Path = setting(as_path, "FILE", "The .onnx file.")
    overwrite: bool = setting(switch, "", OVERWRITE, False)
    model: tuple[Any, ...] = setting(as_models, "MODULE", _OWN_MODULE, ())
