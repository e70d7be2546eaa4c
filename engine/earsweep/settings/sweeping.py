"""The commands that take images to layers and to their figures."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.scoring.norms import NORMS
from earsweep.settings.base import Settings, setting
from earsweep.settings.parse import (
    as_count,
    as_model,
    as_norms,
    as_path,
    as_positive,
    as_ratio,
    as_size,
    switch,
)
from earsweep.settings.shared import (
    ALIGN,
    DATA,
    MODEL,
    OUT,
    OVERWRITE,
    ClusterSettings,
    DataSettings,
    DeviceSettings,
    HandcraftedSettings,
    ImageSettings,
    NetworkSettings,
    OutputSettings,
    PageSettings,
    ProtocolSettings,
    RunningSettings,
    SegmenterSettings,
)


@dataclass(frozen=True, kw_only=True)
class InspectSettings(ProtocolSettings, DataSettings):
    """Count a set's images, subjects and pairs, and list unusable and duplicate files."""

    sheet: Path | None = setting(
        as_path, "FILE", "Write a contact sheet, one subject per row, as .jpg or .png.", None
    )
    overwrite: bool = setting(switch, "", "Replace that file.", False)


@dataclass(frozen=True, kw_only=True)
class LayersSettings(Settings):
    """List a model's layers in execution order, with their shapes and learnables."""

    model: Any = setting(as_model, "MODEL", MODEL, positional=True)
    size: int | None = setting(as_size, "N", "Side of the model's input. Default: the model's own.", None)
    random_weights: bool = setting(switch, "", "Download no weights for hf: models either.", False)


@dataclass(frozen=True, kw_only=True)
class ExtractSettings(OutputSettings, ClusterSettings, HandcraftedSettings, NetworkSettings, ImageSettings):
    """Write the raw activations of the chosen layers to a Zarr store."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out and self.out.resolve() == self.data.resolve():
            raise EarsweepError(f"{self.out}: is DATA itself. Give --out a folder of its own, as x.zarr.")


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(
    ClusterSettings, PageSettings, HandcraftedSettings, ProtocolSettings, RunningSettings, ImageSettings
):
    norms: tuple[str, ...] = setting(
        as_norms, "A,B", f"{', '.join(NORMS)}, or all.", ("channel", "spatial-mean")
    )
    centre: bool = setting(switch, "", "Subtract the set's mean template, and renormalise.", False)
    sift_ratio: float = setting(as_ratio, "X", "SIFT's ratio test.", 0.8)
    sift_angle: float = setting(as_positive, "DEGREES", "How far a match's line may turn.", 4.0)
    sift_length: float = setting(as_ratio, "X", "How far its length may differ, over the side.", 0.15)


@dataclass(frozen=True, kw_only=True)
class SweepSettings(OutputSettings, NetworkSettings, ScoreSettings):
    """Measure the exact EER and AUC of each layer, from images or from a store."""

    data: Path = setting(
        as_path, "DATA", f"{DATA} Or a store from `extract`, or a template file.", positional=True
    )
    screen: bool = setting(
        switch, "", "Race the rows on samples, and score only the best on all pairs.", False
    )
    keep: int = setting(as_count, "N", "With --screen: finalists for each norm.", 3)


@dataclass(frozen=True, kw_only=True)
class PictureSettings(DataSettings):
    data: Path = setting(as_path, "DATA", "A folder of images, or a manifest CSV.", positional=True)
    out: Path = setting(as_path, "FOLDER", OUT)
    overwrite: bool = setting(switch, "", OVERWRITE, False)


@dataclass(frozen=True, kw_only=True)
class SegmentSettings(ClusterSettings, SegmenterSettings, PictureSettings):
    """Write one model-labelled ear mask per image, and a contact sheet."""


@dataclass(frozen=True, kw_only=True)
class WarpSettings(PictureSettings, ImageSettings):
    """Write one 112 x 112 fan canvas per image, and a contact sheet."""

    align: str = setting(ALIGN, "HOW", "resize, eye, mask or fan.", "fan")


@dataclass(frozen=True, kw_only=True)
class ReportSettings(PageSettings):
    """Write a run's report.html again, also for a run that is not finished."""

    run: Path = setting(as_path, "RUN", "A folder that holds a report.html.", positional=True)


@dataclass(frozen=True, kw_only=True)
class DemoSettings(DeviceSettings):
    """Sweep ResNet-18 over built-in synthetic ears."""

    out: Path = setting(as_path, "FOLDER", "Where to write.", Path("earsweep-demo"))
    random_weights: bool = setting(switch, "", "Do not try to download the weights.", False)


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(DeviceSettings):
    """Say which back ends are present, and check each against its twin on this hardware."""


@dataclass(frozen=True, kw_only=True)
class BenchSettings(NetworkSettings):
    """Measure the speed of each stage on this hardware."""

    data: Path | None = setting(as_path, "DATA", f"{DATA} Default: synthetic ears.", None, positional=True)
    model: Any = setting(as_model, "MODEL", f"{MODEL} It runs on random weights.", "resnet18")
    size: int | None = setting(as_size, "N", "Side of the model's input.", 112)
    images: int | None = setting(
        as_count, "N", "Templates to score. Default: 28412 on a GPU, else 4096.", None
    )
    values: int | None = setting(as_count, "N", "Per template. Default: 200704 on a GPU, else 8192.", None)
    dense: int | None = setting(
        as_count, "N", "Side of the plain product. Default: 8192 on a GPU, else 3072.", None
    )
