"""The commands that train networks."""

from dataclasses import dataclass
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.settings.base import setting
from earsweep.settings.parse import (
    as_count,
    as_names,
    as_path,
    as_paths,
    as_positive,
    as_ratio,
    as_share,
    as_size,
    as_whole,
    choices,
)
from earsweep.settings.shared import OUT, ImageSettings

PAPER_ROWS = ("resize", "mask", "segmentation", "landmark", "union", "intersection")


@dataclass(frozen=True, kw_only=True)
class RecipeSettings(ImageSettings):
    out: Path = setting(as_path, "FOLDER", OUT)
    size: int | None = setting(as_size, "N", "Side of the model's input. Default: 112.", None)
    epochs: int = setting(as_count, "N", "Passes over the set.", 100)
    batch: int = setting(as_count, "N", "Images per step, over all processes.", 128)
    learning_rate: float | None = setting(
        as_positive, "X", "At its peak. Default: 1e-3, or 3e-4 to fine-tune.", None
    )
    weight_decay: float = setting(as_share, "X", "Of AdamW.", 0.1)
    scale: float = setting(as_positive, "X", "CosFace's s.", 64.0)
    margin: float = setting(as_share, "X", "CosFace's m.", 0.4)
    class_share: float = setting(as_ratio, "X", "Of all classes, in each step.", 0.3)
    augment: tuple[str, ...] = setting(
        choices("shift", "colour", "erase", "none"), "A,B", "shift, colour, erase, or none.", ("none",)
    )
    validation: float = setting(as_share, "X", "Share of the people who are held out.", 0.1)
    seed: int = setting(as_whole, "N", "Of the first training. Default: 0.", 0)
    repeats: int = setting(as_count, "N", "Trainings, each with the next seed.", 1)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(RecipeSettings):
    """Train a PaW-ViT, or fine-tune a pretrained model, with CosFace. `torchrun` spreads it over GPUs."""

    arch: str = setting(str, "NAME", "vit-t, vit-s, vit-b, vit-l, or a MODEL to fine-tune.", "vit-t")


@dataclass(frozen=True, kw_only=True)
class TableSettings(RecipeSettings):
    """PaW-ViT's table: train each variant on each preprocessing, and give its AUC on each test set."""

    archs: tuple[str, ...] = setting(
        as_names, "A,B", "As --arch of `train`.", ("vit-t", "vit-s", "vit-b", "vit-l")
    )
    rows: tuple[str, ...] = setting(
        choices(*PAPER_ROWS, "fan"), "A,B", "resize, mask, fan, or a fan's map.", PAPER_ROWS
    )
    tests: tuple[Path, ...] = setting(as_paths, "DATA...", "The test sets.")
    test_masks: tuple[Path, ...] = setting(as_paths, "FOLDER...", "One for each test set.", ())
    test_landmarks: tuple[Path, ...] = setting(as_paths, "FOLDER...", "One for each test set.", ())
    repeats: int = setting(as_count, "N", "Trainings of each cell, each with the next seed.", 5)

    def __post_init__(self) -> None:
        if self.align or self.map:
            raise EarsweepError("--rows takes the place of --align and --map here. Leave those out.")
