"""Groups of settings that several commands take."""

from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size
from earsweep.settings import parse
from earsweep.settings.base import Settings, argument, setting, switch
from earsweep.settings.parse import choice

FANS = ("fan", "axis-fan")
SQUARE_ALIGNMENTS = (*FANS, "eye")
BACKBONE = "convnext_tiny.fb_in22k"  # the default of `fit` and `train`
STUDENT = "convnext_atto.d2_in1k"  # the default of `train --teacher`
ALIGNMENTS = ("resize", "eye", "mask", *FANS)
OUT = "The folder to write to. Running the same command again resumes there."
MODEL = "A timm name, a hub id (OWNER/REPO, hf-hub:REPO or hf:REPO), a checkpoint, lbp, hog or sift."
DATA = (
    "A folder, tar or zip with one folder per subject, or a manifest CSV with the columns path and subject."
)
SIZE = "The model's input in pixels: one side, or height x width."
WEIGHTS = "Weights for a timm architecture, in place of the pretrained ones: .pth, .pt, .bin or .safetensors."
ORIENT = "Mirror images so that all ears face one way: none, labels (by the `side` column) or auto."
ALIGN = f"How to align each image: {', '.join(ALIGNMENTS)}."
MEAN = "Normalisation mean, for pixels in 0..1. Default: the model's."
STD = "Normalisation standard deviation. Default: the model's."
DRY_RUN = "Print the plan with its time, memory and disk space, and write nothing."
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
MAPS = ("segmentation", "landmark", "union", "intersection")


class OverwriteSettings(Settings):
    overwrite: bool = switch("Replace what an earlier command left in --out.")


class FolderSettings(OverwriteSettings):
    out: Path = setting(parse.path, "FOLDER", OUT, required=True)


class DryRunSettings(OverwriteSettings, topic="Output"):
    out: Path | None = setting(parse.path, "FOLDER", OUT)
    dry_run: bool = switch(DRY_RUN)

    def __post_init__(self) -> None:
        if self.out is None and not self.dry_run:
            raise EarsweepError("--out is missing. Name the folder to write to.")


class GroupSettings(Settings, topic="Output"):
    by: tuple[str, ...] = setting(parse.many_columns, "COLUMN,...", "Measure each group of this column.", ())
    fmr: float | None = setting(parse.rate, "X", "The FMR of the groups' one threshold. Default: 1e-3.")


class PageSettings(GroupSettings, topic="Output"):
    no_pictures: bool = switch("Write no pictures.html, which shows the hardest pairs.")


class DataSettings(Settings, topic="Data"):
    data: Path = argument(parse.path, "DATA", DATA)
    where: tuple[tuple[str, str], ...] = setting(
        parse.conditions,
        "COLUMN=VALUE",
        "Keep only these samples. May be repeated: values of one column are alternatives.",
        (),
    )
    min_sessions: int | None = setting(parse.count, "N", "Keep only subjects with this many sessions.")
    one_per: tuple[str, ...] | None = setting(
        parse.columns, "COLUMN,...", "Keep the first sample of each combination of these columns."
    )
    expect: tuple[tuple[str, str], ...] = setting(
        parse.conditions,
        "COUNT=N",
        "Warn unless the filters leave images=N or subjects=N, counted before decoding.",
        (),
    )
    boxes: Path | None = setting(
        parse.path,
        "FILE|FOLDER",
        "Crop each image to its boxes in a COCO file, or in a folder of LabelMe or YOLO files. Default: the "
        "manifest's columns left, top, right and bottom.",
    )
    box_label: tuple[str, ...] | None = setting(
        parse.names, "A,B", "The labels to take from --boxes. Default: the only one, or those of ears."
    )
    strict: bool = switch("Stop at the first unusable file, instead of listing it.")
    bit_depth: int | None = setting(
        parse.count, "N", "The bits in use in 16-bit images. Default: 16, and an error if they seem fewer."
    )
    subject_pattern: str | None = setting(
        parse.pattern,
        "REGEX",
        "Take the subject from this pattern's first group in each relative path. Named groups become "
        "columns. Default: the layout's rule.",
    )


class SkipSettings(Settings, topic="Data"):
    max_skipped: float = setting(
        parse.fraction,
        "F",
        "Give no figure if more than this share of the images, and over 5, are unusable.",
        0.05,
    )


class MeasureSettings(SkipSettings, topic="Data"):
    include_training: bool = switch(
        "Also measure the people that the model learned from, and mark the result."
    )


class LabelSettings(Settings, topic="Data"):
    labels: Path | None = setting(
        parse.path, "CSV", "A manifest or a list of paths for the templates. Default: the file's own labels."
    )
    templates: Any = setting(parse.array, "FILE", "The templates, one per row. From Python, an array.")
    subjects: Any = setting(parse.array, "FILE", "One subject per line, or a .npy. From Python, a sequence.")


class ProtocolSettings(Settings, topic="Data"):
    protocol: str = setting(
        str,
        "NAME|FILE",
        "The pairs: all-pairs, first-second, or a list of pairs. `evaluate` also has uerc2023.",
        "all-pairs",
    )
    same: tuple[str, ...] = setting(
        parse.many_columns, "COLUMN", "Keep only pairs that agree in this column. May be repeated.", ()
    )
    different: tuple[str, ...] = setting(
        parse.many_columns, "COLUMN", "Keep only pairs that differ in this column. May be repeated.", ()
    )


class DeviceSettings(Settings, topic="Hardware"):
    device: str = setting(parse.device, "DEVICE", "Where to compute: auto, cpu, cuda or cuda:N.", "auto")


class ClusterSettings(DeviceSettings, topic="Hardware"):
    workers: int | None = setting(parse.count, "N", "Start N local Dask workers, one per GPU.")
    scheduler: str | None = setting(str, "ADDRESS", "Use the workers of this Dask scheduler.")


class WeightsSettings(Settings, topic="Model"):
    random_weights: bool = switch("Use seeded random weights, which need no download. The results say so.")


class DecodeSettings(WeightsSettings, DeviceSettings, topic="Hardware"):
    decoder: str = setting(
        choice("auto", "dali", "pillow"), "NAME", "Decode with auto, dali or pillow.", "auto"
    )


class SegmenterSettings(DecodeSettings, topic="Masks and landmarks"):
    segmenter: str = setting(
        str,
        "MODEL",
        "hf:REPO of SAM 2, or a TorchScript, ONNX or distilled file.",
        "hf:facebook/sam2.1-hiera-tiny",
    )
    distil: int | None = setting(
        parse.count, "N", "Segment N images, and distil a fast network for the rest."
    )
    input_size: int | None = setting(parse.size, "N", "Input side of a segmenter or landmark model (256).")
    no_crop_check: bool = switch(
        "Go on even if ear crops are needed, and most images seem to be photographs."
    )


class MapSettings(SegmenterSettings, topic="Masks and landmarks"):
    map: str | None = setting(
        choice(*MAPS),
        "KIND",
        f"The ear's outline: {', '.join(MAPS)}. Default: what is given; with both, union for a fan and "
        "segmentation for mask.",
    )
    masks: Path | None = setting(
        parse.path,
        "FOLDER",
        "One mask per image. Default: the manifest's `mask` column, or else run `segment`.",
    )
    landmarks: Path | None = setting(
        parse.path,
        "FOLDER|MODEL",
        "One .txt or .pts file per image, a network of `train --task landmarks`, or a TorchScript or ONNX "
        "model. Default: the manifest's `landmarks` column.",
    )
    landmark_range: tuple[float, float] | None = setting(
        parse.levels, "BLACK,WHITE", "The values that a landmark model takes, such as -1,1. Default: 0,1."
    )
    landmark_padding: float | None = setting(
        parse.padding,
        "X",
        "Give a landmark model a square of X times the image's longer side. Default: stretch the image.",
    )


class AlignSettings(MapSettings, topic="Alignment"):
    align: str | None = setting(choice(*ALIGNMENTS), "HOW", f"{ALIGN} Default: resize.")
    orient: str | None = setting(
        choice("none", "labels", "auto"),
        "HOW",
        f"{ORIENT} Default: a trained model's own; else labels if every image has a side, or auto. "
        "`embed` mirrors nothing for other models.",
    )
    eye_ratio: float = setting(parse.ratio, "X", "The eye's radius over the distance of its corners.", 0.2)


class ImageSettings(AlignSettings, DataSettings, OverwriteSettings):
    """Everything that decides the aligned pixels."""


class BatchSettings(DecodeSettings, topic="Hardware"):
    batch: int | None = setting(
        parse.count,
        "N",
        "Images per forward pass. It is halved if memory runs out. Default: for `embed`, 256 on a GPU and 8 "
        "on a CPU; otherwise by --memory.",
    )


class RunningSettings(BatchSettings, topic="Model"):
    size: Size | None = setting(parse.image_size, "N|HxW", f"{SIZE} Default: the model's own.")
    precision: str | None = setting(
        choice(*PRECISIONS), "|".join(PRECISIONS), "Precision of network and store. Default: fp32."
    )
    mean: tuple[float, ...] | None = setting(parse.colour, "R,G,B", MEAN)
    std: tuple[float, ...] | None = setting(parse.deviation, "R,G,B", STD)
    memory: int | None = setting(
        parse.byte_count,
        "SIZE",
        "Budget for activations and scores on the device, as 4GB. Default: 60% of a host's free memory, or "
        "85% of a GPU's.",
    )


class NetworkSettings(RunningSettings, topic="Model"):
    model: Any = setting(parse.model, "MODEL", MODEL)
    weights: Path | None = setting(parse.path, "FILE", WEIGHTS)
    layers: tuple[str, ...] | None = setting(
        parse.names, "A,B,GLOB*", "Layers to take. `*` crosses dots. Default: all."
    )


class HandcraftedSettings(Settings, topic="HOG and SIFT"):
    hog_block: int = setting(parse.count, "N", "Cells along a HOG block's side.", 2)
    hog_overlap: int = setting(parse.whole, "N", "Cells that neighbouring HOG blocks share.", 1)
    sift_keypoints: int = setting(parse.size, "N", "Maximum number of SIFT keypoints per image.", 200)
