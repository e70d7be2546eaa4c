"""Settings of the commands that take images to layers and metrics, and of those that check an install."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.core.norms import NORMS
from earsweep.core.size import Size
from earsweep.settings import parse, shared
from earsweep.settings.base import IN_MEMORY, Settings, argument, option, setting, switch
from earsweep.settings.shared import ALIGN, ALIGNMENTS, DATA, MODEL, SIZE


class InspectSettings(shared.ProtocolSettings, shared.DataSettings, shared.OverwriteSettings, topic="Output"):
    """Show a set's layout, counts and image sizes, and list unusable and duplicate files.

    Example: earsweep inspect ears --sheet sheet.jpg
    """

    sheet: Path | None = setting(parse.path, "FILE", "Write a contact sheet, as .jpg or .png.")


class LayersSettings(shared.WeightsSettings, topic="Model"):
    """List a model's layers in execution order, with shapes and learnables. Downloads no timm weights.

    Example: earsweep layers resnet18.a1_in1k --size 112
    """

    model: Any = argument(parse.model, "MODEL", MODEL)
    weights: Path | None = setting(parse.path, "FILE", shared.WEIGHTS)
    size: Size | None = setting(parse.image_size, "N|HxW", f"{SIZE} Default: the model's own.")


class FeatureSettings(shared.HandcraftedSettings, shared.ClusterSettings, shared.ImageSettings):
    """What `extract`, `sweep` and `study` share."""


class ExtractSettings(shared.DryRunSettings, shared.NetworkSettings, FeatureSettings):
    """Write the raw activations of the chosen layers to a Zarr store.

    Example: earsweep extract ears --model resnet18.a1_in1k --layers 'layer3.*' --out ears.zarr
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out and self.out.resolve() == self.data.resolve():
            raise EarsweepError(f"{self.out}: is DATA itself. Give --out a folder of its own, as x.zarr.")


class SiftSettings(Settings, topic="HOG and SIFT"):
    sift_ratio: float = setting(parse.ratio, "X", "Threshold of SIFT's ratio test.", 0.8)
    sift_angle: float = setting(parse.positive, "DEGREES", "Tolerance on the angle of a SIFT match.", 4.0)
    sift_length: float = setting(parse.ratio, "X", "Tolerance on its length, in image sides.", 0.15)


class ScoreSettings(
    SiftSettings,
    shared.PageSettings,
    shared.MeasureSettings,
    shared.ProtocolSettings,
    shared.RunningSettings,
    FeatureSettings,
    topic="Scoring",
):
    norms: tuple[str, ...] = setting(
        parse.norms,
        "A,B",
        f"How to normalise a layer: {', '.join(NORMS)}, or all.",
        ("channel", "spatial-mean"),
    )
    centre: bool = switch("Subtract the set's mean template, and renormalise.")


class SweepSettings(
    shared.DryRunSettings, shared.LabelSettings, shared.NetworkSettings, ScoreSettings, topic="Scoring"
):
    """Measure the exact EER and AUC of each layer, from images, a feature store or templates.

    Example: earsweep sweep ears --model resnet18.a1_in1k --size 112 --out runs/resnet18
    """

    data: Path = argument(
        parse.array,
        "DATA",
        f"{DATA} Or a feature store, which brings its own model and settings, a template file or a .npy.",
        None,
    )
    screen: bool = switch("Drop weak layers on samples, and score the rest on all pairs.")
    keep: int = setting(parse.count, "N", "With --screen: layers per norm to score on all pairs.", 3)

    def __post_init__(self) -> None:
        """Leave `data` as a path or as `IN_MEMORY`, and `templates` as None or as the array."""
        given = [value for value in (self.data, self.templates) if value is not None]
        given = [value for value in given if not isinstance(value, Path) or value != Path(IN_MEMORY)]
        if len(given) != 1:
            problem = "Give DATA or --templates, not both." if given else f"DATA is missing. {DATA}"
            raise EarsweepError(problem)
        super().__post_init__()
        is_path = isinstance(given[0], Path)
        object.__setattr__(self, "data", given[0] if is_path else Path(IN_MEMORY))
        object.__setattr__(self, "templates", None if is_path else given[0])

    def require_used(self, has_templates: bool) -> None:
        """Raise if a setting is given that has no use with this kind of input."""
        if has_templates:
            groups = shared.NetworkSettings, shared.AlignSettings, shared.HandcraftedSettings, SiftSettings
            names = {entry.name for group in groups for entry in fields(group)} - {"device", "memory"}
            names |= {"norms", "centre", "bit_depth"}
            cause = "templates are scored as they are"
        else:
            names = {"labels", "subjects"}
            cause = "is no template file or .npy array, and brings its own labels"
        values = ((entry, getattr(self, entry.name)) for entry in fields(self) if entry.name in names)
        unused = [
            option(entry.name)
            for entry, value in values
            if value is not None and (entry.default is None or value != entry.default)
        ]
        if unused:
            raise EarsweepError(f"{self.data}: {cause}. Leave out {', '.join(unused)}.")


class PictureSettings(shared.DataSettings, shared.FolderSettings):
    data: Path = argument(parse.path, "DATA", "A folder of images, or a manifest CSV.")


class LocateSettings(shared.DecodeSettings, PictureSettings, topic="Search"):
    """Find the ears or the eyes in photographs, and write a manifest that every command takes as DATA.

    Example: earsweep locate photos --find ears --out ears
    """

    find: str = setting(parse.choice("ears", "eyes"), "ears|eyes", "What to find.", "ears")
    min_confidence: float = setting(parse.rate, "X", "Keep what is found with at least this confidence.", 0.6)
    margin: float = setting(parse.fraction, "F", "Add this share of an ear's box on each of its sides.", 0.0)


class SegmentSettings(shared.ClusterSettings, shared.SegmenterSettings, PictureSettings):
    """Write one model-labelled ear mask per image, and a contact sheet.

    Example: earsweep segment ears --distil 400 --out masks
    """


class WarpSettings(PictureSettings, shared.ImageSettings):
    """Write one aligned 112 x 112 image per input, by default the fan warp, and a contact sheet.

    Example: earsweep warp ears --masks masks --out canvases
    """

    align: str = setting(parse.choice(*ALIGNMENTS), "HOW", ALIGN, "fan")


class ReportSettings(shared.PageSettings, shared.DeviceSettings):
    """Write the report of any command again from its output folder, also for an unfinished sweep.

    Pictures need the images; --by and --fmr need a sweep.

    Example: earsweep report runs/resnet18 --no-pictures
    """

    run: Path = argument(parse.path, "RUN", "The output folder of an earlier command.")


class DemoSettings(shared.WeightsSettings, shared.DeviceSettings):
    """Sweep ResNet-18 over built-in synthetic ears.

    Example: earsweep demo --out earsweep-demo
    """

    out: Path = setting(parse.path, "FOLDER", "The folder to write to.", Path("earsweep-demo"))


class DoctorSettings(shared.DeviceSettings):
    """Name the driver and the extra that fits it, and check each installed back end on this hardware.

    It exits with 1 if a check fails.

    Example: earsweep doctor --device cuda
    """


class BenchSettings(
    shared.WeightsSettings, shared.DeviceSettings, shared.OverwriteSettings, topic="Workload"
):
    """Time `embed` under every combination of settings, and name the fastest and its bottleneck.

    It also times a sweep's stages and its scoring.

    Example: earsweep bench ears --model resnet50 --size 224 --batch 64,256 --precision fp32,fp16 --out speed
    """

    data: Path | None = argument(parse.path, "DATA", f"{DATA} Default: synthetic ears.", None)
    model: tuple[Any, ...] = setting(
        parse.models,
        "MODEL",
        "A network; may be repeated. A named one gets random weights. Default: resnet18.",
        (),
    )
    encoder: Path | None = setting(parse.path, "ENCODER", "Time this folder that `fit` wrote.")
    batch: tuple[int, ...] | None = setting(
        parse.counts, "N,...", "Images per forward pass. Default: 256 on a GPU and 8 on a CPU."
    )
    precision: tuple[str, ...] | None = setting(
        parse.choices(*shared.PRECISIONS), "A,B", "Any of fp32, tf32, fp16 and bf16. Default: as for `embed`."
    )
    decoder: tuple[str, ...] = setting(
        parse.choices("auto", "dali", "pillow"), "A,B", "Any of auto, dali and pillow.", ("auto",)
    )
    size: Size | None = setting(parse.image_size, "N|HxW", f"{SIZE} Default: 112.")
    pretrained: bool = switch("Download the trained weights. They are as fast, but give another cosine.")
    weights: Path | None = setting(parse.path, "FILE", shared.WEIGHTS)
    mean: tuple[float, ...] | None = setting(parse.colour, "R,G,B", shared.MEAN)
    std: tuple[float, ...] | None = setting(parse.deviation, "R,G,B", shared.STD)
    masks: Path | None = setting(parse.path, "FOLDER", "The masks of DATA, for a model that aligns by them.")
    landmarks: Path | None = setting(parse.path, "FOLDER|MODEL", "Its landmarks, likewise.")
    repeats: int = setting(parse.count, "N", "How often each combination is timed, from 2 up.", 5)
    seconds: float | None = setting(
        parse.positive, "X", "The length of a repeat, which has two batches at least. Default: 1; GPU: 2."
    )
    against: Path | None = setting(parse.path, "FOLDER", "Compare each rate with this earlier --out's.")
    out: Path | None = setting(parse.path, "FOLDER", "Write bench.csv, run.json and report.html here.")
    memory: int | None = setting(
        parse.byte_count, "SIZE", "Budget for activations and scores, as 4GB. A larger batch is not tried."
    )
    layers: tuple[str, ...] | None = setting(
        parse.names, "A,B,GLOB*", "The first model's layers, for a sweep's stages. Default: all."
    )
    images: int | None = setting(parse.count, "N", "Templates to score: 28412 on a GPU, else 4096.")
    values: int | None = setting(parse.count, "N", "Template length: 200704 on a GPU, else 8192.")
    dense: int | None = setting(parse.count, "N", "Side of the dense product: 8192 on a GPU, else 3072.")

    def __post_init__(self) -> None:
        if self.images is not None and self.images < 4:
            raise EarsweepError(f"--images {self.images}: two subjects need at least 4.")
        if self.repeats < 2:
            raise EarsweepError("--repeats 1: one timing has no spread. Give 2 or more.")
        if self.pretrained and self.random_weights:
            raise EarsweepError("--pretrained and --random-weights contradict each other. Leave one out.")
        if self.weights and len(self.model) > 1:
            raise EarsweepError(f"--weights {self.weights}: fits one architecture. Give one --model.")
        given = [name for name in ("size", "weights", "mean", "std") if getattr(self, name)]
        if self.encoder and not self.model and given:
            raise EarsweepError(f"{self.encoder}: an encoder brings its own model. Leave out --{given[0]}.")
