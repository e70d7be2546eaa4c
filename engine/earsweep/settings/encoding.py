"""Settings of the commands that make and use templates."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size
from earsweep.settings import parse, shared
from earsweep.settings.base import Settings, argument, setting, switch
from earsweep.settings.parse import choice
from earsweep.settings.shared import BACKBONE, ORIENT, SIZE

_LABELS = "A manifest that gives the templates their subjects, persons and sides."
_MODEL = (
    "A network to use as it is, in place of an encoder. Its pooled output is the template. "
    "With an encoder, from Python only: the modules that it was fitted on."
)


class FitSettings(shared.FolderSettings, shared.SkipSettings, shared.ImageSettings, topic="Model"):
    """Learn an encoder of 1 KB templates from images, with or without subjects.

    Example: earsweep fit ears --out encoder
    """

    orient: str | None = setting(choice("none", "labels", "auto"), "HOW", f"{ORIENT} Default: auto.")
    model: tuple[Any, ...] = setting(
        parse.models,
        "MODEL",
        f"A network; may be repeated. Default: {BACKBONE} at 144x96, or 128 for fans and eyes.",
        (),
    )
    weights: Path | None = setting(parse.path, "FILE", shared.WEIGHTS)
    size: Size | None = setting(parse.image_size, "N|HxW", f"{SIZE} Default: each model's own.")
    layers: tuple[str, ...] | None = setting(
        parse.names,
        "A,B,GLOB*",
        "Each name applies to the models that have it. Default: three or four in the middle; for a "
        "fine-tuned checkpoint, up to four before its last block; for another checkpoint, its embedding.",
    )
    values: int = setting(parse.size, "N", "Maximum template length. Few images give fewer.", 512)
    from_: Path | None = setting(parse.path, "RUN", "Reproduce the scores of this sweep or fusion.")
    best: int = setting(parse.count, "N", "With --from a sweep: average the scores of its best N rows.", 1)
    seed: int = setting(parse.whole, "N", "Seed of the folds, or of the augmented views.", 0)
    turn: float | None = setting(
        parse.degrees,
        "DEGREES",
        "Average each image turned this far each way, at twice the operations. Default: 12 for a checkpoint "
        "that was trained with mirror images, or else 0.",
    )


class EncoderSettings(shared.WeightsSettings, topic="Encoder"):
    """Where templates come from: an encoder's folder, or a model."""

    if TYPE_CHECKING:  # it is a flag of one command, and the argument of the other
        encoder: Path | None = None
    model: tuple[Any, ...] = setting(parse.models, "MODEL", _MODEL, ())
    weights: Path | None = setting(parse.path, "FILE", shared.WEIGHTS)
    size: Size | None = setting(parse.image_size, "N|HxW", f"{SIZE} Default: the model's own.")
    layers: tuple[str, ...] | None = setting(
        parse.names, "LAYER", "Take this layer of --model, as a sweep's row does."
    )
    norms: tuple[str, ...] | None = setting(parse.norms, "NORM", "That row's norm. Default: channel.")
    mean: tuple[float, ...] | None = setting(parse.colour, "R,G,B", shared.MEAN)
    std: tuple[float, ...] | None = setting(parse.deviation, "R,G,B", shared.STD)

    def __post_init__(self) -> None:
        if self.encoder is None and len(self.model) != 1:
            raise EarsweepError("Give an encoder that `fit` wrote, or one --model such as resnet18.a1_in1k.")
        names = ("weights", "size", "layers", "norms", "mean", "std")
        given = [name for name in names if getattr(self, name)]
        given += ["model" for each in self.model if isinstance(each, str)]
        if self.encoder and given:
            raise EarsweepError(f"{self.encoder}: an encoder brings its own model. Leave out --{given[0]}.")
        if self.norms and (len(self.norms) > 1 or not self.layers):
            raise EarsweepError("--norms names one row of a sweep here. Give one norm, and one of --layers.")


class EmbedSettings(
    EncoderSettings,
    shared.BatchSettings,
    shared.ClusterSettings,
    shared.ImageSettings,
    topic="Templates",
):
    """Write one template per image, with its quality. With --model it needs no encoder.

    Example: earsweep embed ears --model resnet18.a1_in1k --out templates.npz
    """

    data: Any = argument(
        parse.path_or_url,
        "DATA",
        "A folder, a manifest CSV, one image, a tar or zip file, a folder of tar shards, or a URL.",
    )
    encoder: Path | None = setting(parse.path, "ENCODER", "The folder that `fit` wrote.")
    out: Path | None = setting(parse.path, "FILE", "A name that ends in .npz, .zarr, .parquet or .mat.")
    dry_run: bool = switch(shared.DRY_RUN)
    update: bool = switch(
        "Embed only what is new or changed, and drop what is gone. The file keeps its --dtype and "
        "--shard-rows; give the other flags again."
    )
    shard_rows: int | None = setting(
        parse.count, "N", "Write a folder of Parquet files of N rows each, as it goes."
    )
    dtype: str | None = setting(
        choice("fp16", "fp32", "int8"),
        "TYPE",
        "Store as fp16, fp32 or int8. Default: fp16, or fp32 for a sweep's uncentred row of up to 16,384 "
        "values.",
    )
    min_quality: float | None = setting(parse.number, "Q", "Skip and list images of lower quality.")
    precision: str | None = setting(
        choice(*shared.PRECISIONS),
        "|".join(shared.PRECISIONS),
        "What the network computes in. Default: on a GPU the fastest that agrees with fp32, or else fp32.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out is None and not self.dry_run:
            raise EarsweepError("--out is missing. Name the template file to write, such as templates.npz.")
        if self.update and self.overwrite:
            raise EarsweepError("--update keeps what is there, and --overwrite does not. Leave one out.")
        if self.shard_rows and self.out and self.out.suffix.lower() != ".parquet":
            raise EarsweepError(f"{self.out}: --shard-rows writes Parquet files. End the name in .parquet.")


class CalibrateSettings(
    shared.MeasureSettings, shared.OverwriteSettings, shared.DeviceSettings, topic="Calibration"
):
    """Measure thresholds on your own site's labelled templates, for `match --calibration`.

    Example: earsweep calibrate site.npz --out site.json
    """

    templates: Path = argument(parse.path, "TEMPLATES", "A template file with subjects.")
    labels: Path | None = setting(parse.path, "CSV", _LABELS)
    fmr: float | None = setting(parse.ratio, "X", "Show the threshold for this FMR.")
    fpir: float | None = setting(parse.ratio, "X", "Show the threshold for this FPIR.")
    gallery_size: int | None = setting(parse.count, "N", "Show it for a gallery of N subjects.")
    out: Path = setting(
        parse.path, "FILE", "The .json file to write. It holds every rate and size.", required=True
    )


class EnrolSettings(Settings, topic="Gallery"):
    """Add templates to a gallery, pool them, or remove a subject.

    Example: earsweep enrol newcomers.npz --gallery gallery.npz
    """

    outputs = ("gallery",)
    templates: Path | None = argument(parse.path, "TEMPLATES", "The templates to add.", None)
    gallery: Path = setting(
        parse.path, "FILE", "The template file to change. It is made if it is absent.", required=True
    )
    pool: bool = switch("From now on, keep one mean template per subject and side.")
    remove: tuple[str, ...] = setting(
        parse.texts, "SUBJECT", "Remove this subject, or with TEMPLATES replace it. May be repeated.", ()
    )
    subject: str | None = setting(str, "NAME", "Enrol all the templates as this subject.")
    labels: Path | None = setting(parse.path, "CSV", _LABELS)

    def __post_init__(self) -> None:
        if self.templates is None and (
            self.subject is not None or self.labels or not (self.remove or self.pool)
        ):
            raise EarsweepError(
                "TEMPLATES is missing. Name the file to add, or give --remove or --pool alone."
            )
        if self.subject is not None and not self.subject.strip():
            raise EarsweepError("--subject is empty. Give a name.")


class MatchSettings(shared.OverwriteSettings, shared.DeviceSettings, topic="Decision"):
    """Find the best gallery entries for each probe, and decide who it is.

    Example: earsweep match gallery.npz probes.npz --calibration site.json --fpir 0.01 --out matches.csv
    """

    gallery: Path = argument(parse.path, "GALLERY", "A template file.")
    probes: Path = argument(parse.path, "PROBES", "A template file of the same encoder.")
    top: int = setting(parse.count, "K", "Candidates to list per probe.", 5)
    calibration: Path | None = setting(parse.path, "FILE", "Decide with what `calibrate` wrote.")
    fmr: float | None = setting(
        parse.ratio,
        "X",
        "Decide at this FMR per comparison. Without --calibration, it is the encoder's threshold for 1e-2, "
        "1e-3 or 1e-4.",
    )
    fpir: float | None = setting(
        parse.ratio, "X", "With --calibration: accept this share of strangers. Default: 0.01."
    )
    threshold: float | None = setting(parse.number, "X", "Decide at this cosine similarity instead.")
    out: Path | None = setting(parse.path, "FILE", "Also write the matches to this CSV.")

    def __post_init__(self) -> None:
        if self.fpir and not self.calibration:
            raise EarsweepError("--fpir needs --calibration. Run `earsweep calibrate` on your own templates.")
        if self.fpir and self.fmr:
            raise EarsweepError("--fmr and --fpir each set the threshold. Leave one out.")
        if self.calibration and self.threshold is not None:
            raise EarsweepError("--calibration and --threshold each set the threshold. Leave one out.")


class ExportSettings(EncoderSettings, shared.OverwriteSettings, topic="Encoder"):
    """Write an encoder, a checkpoint or a model as ONNX, for systems without PyTorch.

    Example: earsweep export encoder --out encoder.onnx
    """

    encoder: Path | None = argument(parse.path, "ENCODER", "An encoder folder or a checkpoint.", None)
    out: Path = setting(parse.path, "FILE", "The .onnx file to write.", required=True)


class SubmissionSettings(shared.OverwriteSettings, topic="Templates"):
    """Write templates as the features file that UERC 2026 takes.

    Example: earsweep submission sequestered.npz --out sequestered_features.npy
    """

    templates: Path = argument(parse.path, "TEMPLATES", "The anonymised images' template file.")
    out: Path = setting(parse.path, "FILE", "The .npy file to write.", required=True)
