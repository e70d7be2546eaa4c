"""Groups of settings that several commands take."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earsweep.core.errors import EarsweepError
from earsweep.core.memory import parse_bytes
from earsweep.settings.base import Settings, setting
from earsweep.settings.parse import (
    as_colour,
    as_columns,
    as_count,
    as_deviation,
    as_device,
    as_model,
    as_names,
    as_path,
    as_pattern,
    as_ratio,
    as_size,
    as_whole,
    choice,
    conditions,
    switch,
)

if TYPE_CHECKING:
    from earsweep.data.samples import Samples

OUT = "Where to write. The same command resumes there."
OVERWRITE = "Replace what an earlier command left in --out."
MODEL = "A timm name, hf:REPO for a transformers vision model, a checkpoint, lbp, hog or sift."
DATA = "A folder with one folder per subject, or a manifest CSV with the columns path and subject."


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    data: Path = setting(as_path, "DATA", DATA, positional=True)
    where: tuple[tuple[str, str], ...] = setting(
        conditions, "COLUMN=VALUE", "Keep only these samples. May be repeated.", ()
    )
    min_sessions: int | None = setting(as_count, "N", "Keep only subjects with this many sessions.", None)
    strict: bool = setting(switch, "", "Stop at the first unusable file, instead of listing it.", False)
    subject_pattern: str | None = setting(
        as_pattern, "REGEX", "Its first group, found in a relative path, is the subject.", None
    )

    def samples(self, labelled: bool = True) -> "Samples":
        from earsweep.data.reading import read_samples

        return read_samples(self.data, labelled, self.subject_pattern).where(self.where, self.min_sessions)


@dataclass(frozen=True, kw_only=True)
class ProtocolSettings(Settings):
    protocol: str = setting(
        str, "NAME|CSV", "all-pairs, first-second, or a CSV of path_a, path_b.", "all-pairs"
    )


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    device: str = setting(as_device, "DEVICE", "auto, cpu, cuda or cuda:N.", "auto")


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(DeviceSettings):
    decoder: str = setting(choice("auto", "dali", "pillow"), "NAME", "auto, dali or pillow.", "auto")
    random_weights: bool = setting(switch, "", "Build the model without a download.", False)


@dataclass(frozen=True, kw_only=True)
class SegmenterSettings(DecodeSettings):
    segmenter: str = setting(
        str,
        "MODEL",
        "hf:REPO of a SAM 2, or a TorchScript, ONNX or distilled file.",
        "hf:facebook/sam2.1-hiera-tiny",
    )
    distil: int | None = setting(
        as_count, "N", "Segment N images, and the rest with a network taught by them.", None
    )
    input_size: int | None = setting(
        as_size, "N", "Side of a segmenter's or landmark model's input. Default: 256.", None
    )


ALIGN = choice("resize", "eye", "mask", "fan")


@dataclass(frozen=True, kw_only=True)
class AlignSettings(SegmenterSettings):
    align: str | None = setting(ALIGN, "HOW", "resize, eye, mask or fan. Default: resize.", None)
    orient: str | None = setting(
        choice("none", "labels", "auto"), "HOW", "none, labels or auto. Default: none; labels for eyes.", None
    )
    map: str | None = setting(
        choice("segmentation", "landmark", "union", "intersection"),
        "KIND",
        "segmentation, landmark, union or intersection. Default: what is given.",
        None,
    )
    masks: Path | None = setting(
        as_path, "FOLDER", "One PNG per image. Default: the manifest's, or segment.", None
    )
    landmarks: Path | None = setting(
        as_path, "FOLDER|MODEL", ".txt or .pts files, or a TorchScript or ONNX model.", None
    )
    eye_ratio: float = setting(as_ratio, "X", "The eye's radius over the distance of its corners.", 0.2)


@dataclass(frozen=True, kw_only=True)
class ImageSettings(AlignSettings, DataSettings):
    """All that aligned pixels are made from."""

    overwrite: bool = setting(switch, "", OVERWRITE, False)


@dataclass(frozen=True, kw_only=True)
class RunningSettings(DecodeSettings):
    size: int | None = setting(as_size, "N", "Side of the model's input. Default: the model's own.", None)
    precision: str | None = setting(
        choice("fp32", "tf32", "fp16"), "fp32|tf32|fp16", "Of network and store. Default: fp32.", None
    )
    mean: tuple[float, ...] | None = setting(
        as_colour, "R,G,B", "Of pixels in 0..1. Default: the model's.", None
    )
    std: tuple[float, ...] | None = setting(
        as_deviation, "R,G,B", "Of pixels in 0..1. Default: the model's.", None
    )
    memory: int | None = setting(
        parse_bytes,
        "SIZE",
        "Budget for activations and scores, such as 4GB. Default: from what is free.",
        None,
    )


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(RunningSettings):
    model: Any = setting(as_model, "MODEL", MODEL, None)
    layers: tuple[str, ...] | None = setting(as_names, "A,B,GLOB*", "Layers to take. Default: all.", None)


@dataclass(frozen=True, kw_only=True)
class HandcraftedSettings(Settings):
    hog_block: int = setting(as_count, "N", "Cells along a HOG block's side.", 2)
    hog_overlap: int = setting(as_whole, "N", "Cells that neighbouring HOG blocks share.", 1)
    sift_keypoints: int = setting(as_size, "N", "The most SIFT keypoints per image.", 200)


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(DeviceSettings):
    workers: int | None = setting(
        as_count, "N", "Start N Dask workers here: one per GPU, or sharing the cores.", None
    )
    scheduler: str | None = setting(str, "ADDRESS", "Use the workers of this Dask scheduler.", None)


@dataclass(frozen=True, kw_only=True)
class PageSettings(Settings):
    by: tuple[str, ...] = setting(as_columns, "COLUMN,...", "Break the best row's figures down.", ())
    no_pictures: bool = setting(switch, "", "Leave the hardest pairs' images out of the report.", False)


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    out: Path | None = setting(as_path, "FOLDER", OUT, None)
    overwrite: bool = setting(switch, "", OVERWRITE, False)
    dry_run: bool = setting(switch, "", "Print the plan with time, memory and disk estimates.", False)

    def __post_init__(self) -> None:
        if self.out is None and not self.dry_run:
            raise EarsweepError("--out is missing. Name the folder to write to.")
