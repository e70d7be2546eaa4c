"""Settings of the commands that train networks."""

from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size
from earsweep.settings import parse
from earsweep.settings.base import setting
from earsweep.settings.shared import MAPS, SIZE, FolderSettings, ImageSettings

PAPER_ROWS = ("resize", "mask", *MAPS)
PAPER_ARCHS = ("vit-t", "vit-s", "vit-b", "vit-l")


class RecipeSettings(FolderSettings, ImageSettings, topic="Training"):
    size: Size | None = setting(parse.image_size, "N|HxW", f"{SIZE} Default: 112.", None)
    epochs: int = setting(parse.count, "N", "Number of epochs.", 100)
    batch: int = setting(parse.count, "N", "Batch size, over all processes.", 128)
    learning_rate: float | None = setting(parse.positive, "X", "Peak rate: 1e-3, or 3e-4 to fine-tune.", None)
    weight_decay: float = setting(parse.share, "X", "AdamW's weight decay.", 0.1)
    scale: float = setting(parse.positive, "X", "CosFace's scale s.", 64.0)
    margin: float = setting(parse.share, "X", "CosFace's margin m.", 0.4)
    class_share: float = setting(parse.ratio, "X", "Share of the classes in each step's softmax.", 0.3)
    augment: tuple[str, ...] = setting(
        parse.choices("shift", "colour", "erase", "none"), "A,B", "Any of shift, colour and erase.", ("none",)
    )
    validation: float = setting(parse.share, "X", "Share of the people who are held out.", 0.1)
    seed: int = setting(parse.whole, "N", "Seed of the first training.", 0)
    repeats: int = setting(parse.count, "N", "Number of trainings, each with the next seed.", 1)


class TrainSettings(RecipeSettings, topic="Model"):
    """Train a PaW-ViT, or fine-tune a pretrained model, with CosFace. `torchrun` spreads it over GPUs.

    Example: earsweep train ears --arch vit-t --align fan --orient auto --out runs/vit-t
    """

    arch: str = setting(str, "NAME", "vit-t, vit-s, vit-b, vit-l, or a MODEL to fine-tune.", "vit-t")


class TableSettings(RecipeSettings, topic="Table"):
    """Reproduce PaW-ViT's table: train each variant on each preprocessing, and test it on each set.

    Example: earsweep table ears --tests others --archs vit-t --rows resize,mask,fan --out runs/table
    """

    archs: tuple[str, ...] = setting(parse.names, "A,B", "The networks, as --arch of `train`.", PAPER_ARCHS)
    rows: tuple[str, ...] = setting(
        parse.choices(*PAPER_ROWS, "fan"),
        "A,B",
        "Preprocessings: resize, mask, fan, or a fan's map.",
        PAPER_ROWS,
    )
    tests: tuple[Path, ...] = setting(parse.paths, "DATA...", "The test sets.")
    test_masks: tuple[Path, ...] = setting(parse.paths, "FOLDER...", "Masks, one folder per test set.", ())
    test_landmarks: tuple[Path, ...] = setting(parse.paths, "FOLDER...", "Landmarks, likewise.", ())
    repeats: int = setting(parse.count, "N", "Trainings of each cell, each with the next seed.", 5)

    def __post_init__(self) -> None:
        if self.align or self.map:
            raise EarsweepError("--rows takes the place of --align and --map here. Leave those out.")
