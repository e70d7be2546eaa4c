"""Settings of the commands that train networks."""

from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size
from earsweep.settings import parse, shared
from earsweep.settings.base import option, setting, switch
from earsweep.settings.shared import BACKBONE, FANS, MAPS, SIZE, STUDENT, WEIGHTS

PAPER_ROWS = ("resize", "mask", *MAPS)
PAPER_ARCHS = ("vit-t", "vit-s", "vit-b", "vit-l")
AUGMENTATIONS = ("turn", "recolour", "degrade", "mirror", "shift", "colour", "erase")
_OF_IDENTITY = (
    *("arch", "weights", "teacher", "fit", "recipe", "size", "scale", "margin", "class_share", "part_share"),
    *("augment", "leave_out", "repeats", "align", "orient", "map", "masks", "segmenter", "distil"),
)


class RecipeSettings(shared.SkipSettings, shared.ImageSettings, topic="Training"):
    recipe: str | None = setting(
        parse.choice("fine-tune", "paw-vit"),
        "NAME",
        "fine-tune, which is the default for a pretrained model, or paw-vit, which is that of the ViTs.",
    )
    size: Size | None = setting(
        parse.image_size,
        "N|HxW",
        f"{SIZE} Default: a checkpoint's own; 112 for paw-vit, the ViTs, fans and eyes; 128x80 for the "
        "default networks; else 96x64.",
    )
    epochs: int | None = setting(
        parse.count, "N", "Number of epochs. Default: 16; a default network with a teacher: 40; paw-vit: 100."
    )
    batch: int | None = setting(
        parse.count,
        "N",
        "Batch size, over all processes. Default: 64; the default networks: 32; paw-vit: 128.",
    )
    learning_rate: float | None = setting(
        parse.positive,
        "X",
        "AdamW's peak rate. Default: 0.016 times the median weight matrix's root mean square; the "
        "default network: 7e-4; the default student: 2e-3; paw-vit: 3e-4; from random weights: 1e-3.",
    )
    weight_decay: float | None = setting(
        parse.share, "X", "AdamW's weight decay. Default: 0.05; paw-vit: 0.1."
    )
    scale: float | None = setting(parse.positive, "X", "CosFace's scale s. Default: 10; paw-vit: 64.")
    margin: float | None = setting(parse.share, "X", "CosFace's margin m. Default: 0.1; paw-vit: 0.4.")
    class_share: float | None = setting(
        parse.ratio,
        "X",
        "Fill a batch's classes up at random to this share of all. Default: 1; paw-vit: 0.3.",
    )
    part_share: float | None = setting(
        parse.share,
        "X",
        "Share of the loss that is taken on parts of a middle layer. Default: 0.5; 0 for paw-vit, the ViTs "
        "and an IResNet.",
    )
    augment: tuple[str, ...] | None = setting(
        parse.choices(*AUGMENTATIONS, "none"),
        "A,B",
        f"none, or any of {', '.join(AUGMENTATIONS)}. Default: the first four; paw-vit: none.",
    )
    validation: float = setting(parse.share, "X", "Share of the people who are held out.", 0.1)
    leave_out: str | None = setting(
        parse.number_range, "A-B", "Leave out the subjects whose names end in these numbers."
    )
    seed: int = setting(parse.whole, "N", "Seed of the first training.", 0)
    repeats: int = setting(
        parse.count, "N", "Number of trainings, each with the next seed, in seed-1/ and so on.", 1
    )


class TrainSettings(shared.FolderSettings, RecipeSettings, topic="Model"):
    """Fine-tune a pretrained model, or train a PaW-ViT, with CosFace. `torchrun` spreads it over GPUs.

    With --task landmarks it trains a small network that marks an ear's landmarks.

    Example: earsweep train ears --fit --out runs/ears
    """

    task: str = setting(
        parse.choice("identity", "landmarks"),
        "NAME",
        "What to learn: identity, or the points of --landmarks, which needs no subjects.",
        "identity",
    )
    arch: str = setting(
        str,
        "NAME",
        f"A MODEL to fine-tune, or vit-t, vit-s, vit-b or vit-l. Default: {BACKBONE}; with --teacher: "
        f"{STUDENT}; paw-vit: vit-t.",
        "",
    )
    weights: Path | None = setting(parse.path, "FILE", WEIGHTS)
    teacher: Path | None = setting(parse.path, "MODEL", "A checkpoint whose features to learn as well.")
    fit: bool = switch(
        "Then fit an encoder, in the folder `encoder`: on the untrained network if that does better."
    )

    def __post_init__(self) -> None:
        for name in _OF_IDENTITY if self.task == "landmarks" else ():
            if getattr(self, name) != getattr(TrainSettings, name):
                raise EarsweepError(f"{option(name)} has no use with --task landmarks. Leave it out.")


class TableSettings(shared.DryRunSettings, RecipeSettings, shared.MeasureSettings, topic="Table"):
    """Reproduce PaW-ViT's table: train each variant on each preprocessing, and test it on each set.

    Example: earsweep table ears --tests others --archs vit-t --rows resize,mask,fan --out runs/table
    """

    archs: tuple[str, ...] = setting(parse.names, "A,B", "The networks, as --arch of `train`.", PAPER_ARCHS)
    rows: tuple[str, ...] = setting(
        parse.choices(*PAPER_ROWS, *FANS),
        "A,B",
        "Preprocessings: resize, mask, fan, axis-fan, or a fan's map.",
        PAPER_ROWS,
    )
    tests: tuple[Path, ...] = setting(parse.paths, "DATA...", "The test sets.", required=True)
    test_masks: tuple[Path, ...] = setting(parse.paths, "FOLDER...", "Masks, one folder per test set.", ())
    test_landmarks: tuple[Path, ...] = setting(parse.paths, "FOLDER...", "Landmarks, likewise.", ())
    repeats: int = setting(parse.count, "N", "Trainings of each cell, each with the next seed.", 5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.align or self.map:
            raise EarsweepError("--rows takes the place of --align and --map here. Leave those out.")
