"""Settings of the commands that make and use templates."""

from pathlib import Path
from typing import Any

from earsweep.core.size import Size
from earsweep.settings import parse, shared
from earsweep.settings.base import setting
from earsweep.settings.parse import choice
from earsweep.settings.shared import ORIENT, SIZE

_OWN_MODULE = "From Python only: the modules that the encoder was fitted on."


class FitSettings(shared.FolderSettings, shared.ImageSettings, topic="Model"):
    """Learn an encoder of small templates from labelled images.

    Example: earsweep fit ears --out encoder
    """

    orient: str | None = setting(choice("none", "labels", "auto"), "HOW", f"{ORIENT} Default: auto.", None)
    model: tuple[Any, ...] = setting(
        parse.models, "MODEL", "A network; may be repeated. Default: resnet50.a1_in1k at 160 px.", ()
    )
    weights: Path | None = setting(parse.path, "FILE", shared.WEIGHTS, None)
    size: Size | None = setting(parse.image_size, "N|HxW", f"{SIZE} Default: each model's own.", None)
    layers: tuple[str, ...] | None = setting(parse.names, "A,B,GLOB*", "Default: three middle layers.", None)
    values: int = setting(parse.size, "N", "Maximum template length.", 512)
    from_: Path | None = setting(parse.path, "RUN", "Reproduce the scores of this sweep or fusion.", None)
    best: int = setting(parse.count, "N", "With --from a sweep: average the scores of its best N rows.", 1)
    seed: int = setting(parse.whole, "N", "Seed of the cross-validation folds.", 0)


class EmbedSettings(shared.ClusterSettings, shared.ImageSettings, topic="Encoder"):
    """Write one template per image.

    Example: earsweep embed ears --encoder encoder --out gallery.npz
    """

    data: Path = setting(parse.path, "DATA", "A folder, a manifest CSV or one image.", positional=True)
    encoder: Path = setting(parse.path, "ENCODER", "The folder that `fit` wrote.")
    out: Path = setting(parse.path, "FILE", "A name that ends in .npz, .zarr, .parquet or .mat.")
    dtype: str = setting(choice("fp16", "fp32", "int8"), "TYPE", "Store as fp16, fp32 or int8.", "fp16")
    model: tuple[Any, ...] = setting(parse.models, "MODULE", _OWN_MODULE, ())


class MatchSettings(shared.OverwriteSettings, shared.DeviceSettings, topic="Decision"):
    """Find the best gallery entries for each probe, and decide who it is.

    Example: earsweep match gallery.npz probes.npz --fmr 1e-3 --out matches.csv
    """

    gallery: Path = setting(parse.path, "GALLERY", "A template file.", positional=True)
    probes: Path = setting(parse.path, "PROBES", "A template file of the same encoder.", positional=True)
    top: int = setting(parse.count, "K", "Candidates to list per probe.", 5)
    fmr: float | None = setting(parse.ratio, "X", "Decide at an FMR of 1e-2, 1e-3 (default) or 1e-4.", None)
    threshold: float | None = setting(parse.number, "X", "Decide at this score instead.", None)
    out: Path | None = setting(parse.path, "FILE", "Also write the matches to this CSV.", None)


class ExportSettings(shared.OverwriteSettings, topic="Encoder"):
    """Write an encoder or a checkpoint as ONNX, from resized 8-bit pixels to the template.

    Example: earsweep export encoder --out encoder.onnx
    """

    encoder: Path = setting(parse.path, "ENCODER", "An encoder folder or a checkpoint.", positional=True)
    out: Path = setting(parse.path, "FILE", "The .onnx file to write.")
    model: tuple[Any, ...] = setting(parse.models, "MODULE", _OWN_MODULE, ())
