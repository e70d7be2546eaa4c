"""Settings of the commands that make and use templates."""

from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size
from earsweep.settings import parse, shared
from earsweep.settings.base import Settings, setting
from earsweep.settings.parse import choice
from earsweep.settings.shared import ORIENT, SIZE

_LABELS = "A manifest that gives the templates their subjects, persons and sides."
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
    layers: tuple[str, ...] | None = setting(parse.names, "A,B,GLOB*", "Default: a few middle layers.", None)
    values: int = setting(parse.size, "N", "Maximum template length.", 512)
    from_: Path | None = setting(parse.path, "RUN", "Reproduce the scores of this sweep or fusion.", None)
    best: int = setting(parse.count, "N", "With --from a sweep: average the scores of its best N rows.", 1)
    seed: int = setting(parse.whole, "N", "Seed of the cross-validation folds.", 0)
    turn: float | None = setting(
        parse.degrees,
        "DEGREES",
        "Average each image turned this far each way, at twice the operations. Default: 12 for a checkpoint "
        "that was trained with mirror images, or else 0.",
        None,
    )


class EmbedSettings(shared.ClusterSettings, shared.ImageSettings, topic="Encoder"):
    """Write one template per image.

    Example: earsweep embed ears --encoder encoder --out gallery.npz
    """

    data: Path = setting(parse.path, "DATA", "A folder, a manifest CSV or one image.", positional=True)
    encoder: Path = setting(parse.path, "ENCODER", "The folder that `fit` wrote.")
    out: Path = setting(parse.path, "FILE", "A name that ends in .npz, .zarr, .parquet or .mat.")
    dtype: str = setting(choice("fp16", "fp32", "int8"), "TYPE", "Store as fp16, fp32 or int8.", "fp16")
    min_quality: float | None = setting(parse.number, "Q", "Skip and list images of lower quality.", None)
    model: tuple[Any, ...] = setting(parse.models, "MODULE", _OWN_MODULE, ())


class CalibrateSettings(shared.OverwriteSettings, shared.DeviceSettings, topic="Calibration"):
    """Measure thresholds on your own site's labelled templates, for `match --calibration`.

    Example: earsweep calibrate site.npz --out site.json
    """

    templates: Path = setting(parse.path, "TEMPLATES", "A template file with subjects.", positional=True)
    labels: Path | None = setting(parse.path, "CSV", _LABELS, None)
    fmr: float | None = setting(parse.ratio, "X", "Show the threshold for this FMR.", None)
    fpir: float | None = setting(parse.ratio, "X", "Show the threshold for this FPIR.", None)
    gallery_size: int | None = setting(parse.count, "N", "Show it for a gallery of N subjects.", None)
    out: Path = setting(parse.path, "FILE", "The .json file to write. It holds every rate and size.")


class EnrolSettings(Settings, topic="Gallery"):
    """Add templates to a gallery, pool them, or remove a subject.

    Example: earsweep enrol newcomers.npz --gallery gallery.npz
    """

    templates: Path | None = setting(parse.path, "TEMPLATES", "The templates to add.", None, positional=True)
    gallery: Path = setting(parse.path, "FILE", "The template file to change. It is made if it is absent.")
    pool: bool = setting(parse.switch, "", "From now on, keep one template per subject and side.", False)
    remove: tuple[str, ...] = setting(parse.texts, "SUBJECT", "Remove this subject. May be repeated.", ())
    subject: str | None = setting(str, "NAME", "Enrol all the templates as this subject.", None)
    labels: Path | None = setting(parse.path, "CSV", _LABELS, None)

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

    gallery: Path = setting(parse.path, "GALLERY", "A template file.", positional=True)
    probes: Path = setting(parse.path, "PROBES", "A template file of the same encoder.", positional=True)
    top: int = setting(parse.count, "K", "Candidates to list per probe.", 5)
    calibration: Path | None = setting(parse.path, "FILE", "Decide with what `calibrate` wrote.", None)
    fmr: float | None = setting(parse.ratio, "X", "Decide at this FMR per comparison. Default: 1e-3.", None)
    fpir: float | None = setting(
        parse.ratio, "X", "Accept this share of strangers. Needs --calibration.", None
    )
    threshold: float | None = setting(parse.number, "X", "Decide at this score instead.", None)
    out: Path | None = setting(parse.path, "FILE", "Also write the matches to this CSV.", None)

    def __post_init__(self) -> None:
        if self.fpir and not self.calibration:
            raise EarsweepError("--fpir needs --calibration. Run `earsweep calibrate` on your own templates.")
        if self.fpir and self.fmr:
            raise EarsweepError("--fmr and --fpir each set the threshold. Leave one out.")
        if self.calibration and self.threshold is not None:
            raise EarsweepError("--calibration and --threshold each set the threshold. Leave one out.")


class ExportSettings(shared.OverwriteSettings, topic="Encoder"):
    """Write an encoder or a checkpoint as ONNX, from resized 8-bit pixels to the template.

    Example: earsweep export encoder --out encoder.onnx
    """

    encoder: Path = setting(parse.path, "ENCODER", "An encoder folder or a checkpoint.", positional=True)
    out: Path = setting(parse.path, "FILE", "The .onnx file to write.")
    model: tuple[Any, ...] = setting(parse.models, "MODULE", _OWN_MODULE, ())


class SubmissionSettings(shared.OverwriteSettings, topic="Templates"):
    """Write templates as the features file that UERC 2026 takes.

    Example: earsweep submission sequestered.npz --out sequestered_features.npy
    """

    templates: Path = setting(
        parse.path, "TEMPLATES", "The anonymised images' template file.", positional=True
    )
    out: Path = setting(parse.path, "FILE", "The .npy file to write.")
