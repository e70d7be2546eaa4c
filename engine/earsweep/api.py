"""Every command as a function. Keywords are the flags' names, and bad input raises `EarsweepError`.

The keywords' types come from `settings.keywords`. `_spell_out` adds them to each signature and docstring.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields
from importlib import import_module
from inspect import Parameter, signature
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from earsweep.core.caller import caller_independent
from earsweep.core.errors import EarsweepError, explained_os_errors
from earsweep.core.progress import Progress
from earsweep.jobs import results
from earsweep.settings import COMMANDS
from earsweep.settings import keywords as kw
from earsweep.settings.base import Settings, help_text
from earsweep.settings.keywords import Location

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def perform(command: str, given: Mapping[str, Any] | Settings, progress: Progress | None = None) -> Any:
    """Run a command by its name. `given` is its settings, or its keywords, which may include `progress`."""
    if not isinstance(given, Settings):
        keywords = dict(given)
        progress = keywords.pop("progress", progress)
        given = COMMANDS[command].parse(keywords)
    from earsweep.pipeline.guard import guarded

    with explained_os_errors(getattr(given, "out", None)), guarded(given), caller_independent(fork_rng=True):
        job = getattr(import_module(f"earsweep.jobs.{command}"), command)  # only now is torch imported
        return job(given, progress or Progress())


def _spell_out(function: Callable[..., Any]) -> None:
    """Put a command's keywords into its signature and docstring, for `help()` and notebooks."""
    own = signature(function)
    entries = {entry.name: entry for entry in fields(COMMANDS[function.__name__])}
    *parameters, _ = own.parameters.values()
    for name, kind in getattr(kw, f"{function.__name__.title()}Keywords").__annotations__.items():
        default = entries[name].default if name in entries else None
        keyword = Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind.__forward_arg__)
        parameters.append(keyword if default is MISSING else keyword.replace(default=default))
    lines = "".join(f"\n    {name}: {help_text(entry)}" for name, entry in entries.items())
    function.__doc__ = f"{function.__doc__}\n\nArgs:{lines}\n    progress: Follows the work, to draw a bar."
    function.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]


@overload
def sweep(
    data: Location | ArrayLike | None = ...,
    *,
    dry_run: Literal[False] = ...,
    **settings: Unpack[kw.SweepKeywords],
) -> results.SweepResult: ...
@overload
def sweep(
    data: Location | ArrayLike | None = ..., *, dry_run: Literal[True], **settings: Unpack[kw.SweepKeywords]
) -> results.Estimate: ...
@overload
def sweep(
    data: Location | ArrayLike | None = ..., *, dry_run: bool, **settings: Unpack[kw.SweepKeywords]
) -> results.SweepResult | results.Estimate: ...
def sweep(
    data: Location | ArrayLike | None = None, *, dry_run: bool = False, **settings: Unpack[kw.SweepKeywords]
) -> results.SweepResult | results.Estimate:
    """Measure the exact EER and AUC of each layer. Returns the rows, or with `dry_run` an estimate.

    Templates in memory go in `data` or `templates`, as an [N, D] array, with `subjects` or `labels`.
    """
    return perform("sweep", {"data": data, "dry_run": dry_run, **settings})


@overload
def extract(
    data: Location, *, dry_run: Literal[False] = ..., **settings: Unpack[kw.ExtractKeywords]
) -> results.ExtractResult: ...
@overload
def extract(
    data: Location, *, dry_run: Literal[True], **settings: Unpack[kw.ExtractKeywords]
) -> results.Estimate: ...
@overload
def extract(
    data: Location, *, dry_run: bool, **settings: Unpack[kw.ExtractKeywords]
) -> results.ExtractResult | results.Estimate: ...
def extract(
    data: Location, *, dry_run: bool = False, **settings: Unpack[kw.ExtractKeywords]
) -> results.ExtractResult | results.Estimate:
    """Write raw activations to a Zarr store. Returns its contents, or with `dry_run` an estimate."""
    return perform("extract", {"data": data, "dry_run": dry_run, **settings})


def fuse(
    runs: Location | Sequence[Location], *more: Location, **settings: Unpack[kw.FuseKeywords]
) -> results.FusionResult:
    """Fuse one row from each run, or two rows of one run. Returns the best fusions and the nested EER."""
    first = [runs] if isinstance(runs, str | PathLike) else runs
    return perform("fuse", {"runs": [*first, *more], **settings})


@overload
def study(data: Location, *, dry_run: Literal[False] = ..., **settings: Unpack[kw.StudyKeywords]) -> Path: ...
@overload
def study(
    data: Location, *, dry_run: Literal[True], **settings: Unpack[kw.StudyKeywords]
) -> results.Estimate: ...
@overload
def study(
    data: Location, *, dry_run: bool, **settings: Unpack[kw.StudyKeywords]
) -> Path | results.Estimate: ...
def study(
    data: Location, *, dry_run: bool = False, **settings: Unpack[kw.StudyKeywords]
) -> Path | results.Estimate:
    """Run the layer-sweep paper's whole experiment. Returns its report, or with `dry_run` an estimate."""
    return perform("study", {"data": data, "dry_run": dry_run, **settings})


@overload
def evaluate(  # type: ignore[overload-overlap]
    scores: Location | ArrayLike | None = ..., *, protocol: Literal["uerc2023"], **settings: Any
) -> results.UercEvaluation: ...
@overload
def evaluate(
    scores: Location | ArrayLike | None = ..., *, gallery: None = ..., **settings: Unpack[kw.EvaluateKeywords]
) -> results.Evaluation: ...
@overload
def evaluate(*, gallery: Location, **settings: Unpack[kw.EvaluateKeywords]) -> results.Identification: ...
def evaluate(  # type: ignore[misc]
    scores: Location | ArrayLike | None = None,
    *,
    gallery: Location | None = None,
    **settings: Unpack[kw.EvaluateKeywords],
) -> results.Evaluation | results.Identification | results.UercEvaluation:
    """Return the metrics of a score file, of templates, or of the lists `genuine` and `impostor`.

    With `gallery` and `probes`, they are the metrics of identification, and with the protocol `uerc2023`
    that challenge's own.
    """
    return perform("evaluate", {"scores": scores, "gallery": gallery, **settings})


def eer(genuine: ArrayLike, impostor: ArrayLike) -> float:
    """Return the exact EER of genuine and impostor similarity scores. It is much faster than `evaluate`.

    Higher means more alike, so negate distances. NaN is a non-match.
    """
    from earsweep.evaluation.eer import checked_eer

    return checked_eer(genuine, impostor)


def compare(
    systems: Location | Sequence[Location], *more: Location, **settings: Unpack[kw.CompareKeywords]
) -> results.Comparison:
    """Compare runs, rows, fusions and template files on the same pairs. Returns their metrics and tests."""
    first = [systems] if isinstance(systems, str | PathLike) else systems
    return perform("compare", {"systems": [*first, *more], **settings})


def audit(data: Location, **settings: Unpack[kw.AuditKeywords]) -> results.Audit:
    """Find duplicates, wrong labels and overlap. Returns their counts, and the EER with and without them."""
    return perform("audit", {"data": data, **settings})


def submission(templates: Location, **settings: Unpack[kw.SubmissionKeywords]) -> Path:
    """Write templates as the features file of UERC 2026. Returns its path."""
    return perform("submission", {"templates": templates, **settings})


def scores(run: Location, **settings: Unpack[kw.ScoresKeywords]) -> Path:
    """Write all scores of one row of a run. Returns the file's path."""
    return perform("scores", {"run": run, **settings})


def fit(data: Location, **settings: Unpack[kw.FitKeywords]) -> results.FitResult:
    """Learn an encoder of small templates. Returns its metrics on held-out people, and its thresholds."""
    return perform("fit", {"data": data, **settings})


@overload
def embed(
    data: Location, *, dry_run: Literal[False] = ..., **settings: Unpack[kw.EmbedKeywords]
) -> results.EmbedResult: ...
@overload
def embed(
    data: Location, *, dry_run: Literal[True], **settings: Unpack[kw.EmbedKeywords]
) -> results.Estimate: ...
@overload
def embed(
    data: Location, *, dry_run: bool, **settings: Unpack[kw.EmbedKeywords]
) -> results.EmbedResult | results.Estimate: ...
def embed(
    data: Location, *, dry_run: bool = False, **settings: Unpack[kw.EmbedKeywords]
) -> results.EmbedResult | results.Estimate:
    """Write one template per image to a file. Returns the counts, or with `dry_run` an estimate."""
    return perform("embed", {"data": data, "dry_run": dry_run, **settings})


def calibrate(templates: Location, **settings: Unpack[kw.CalibrateKeywords]) -> results.Calibration:
    """Measure thresholds on a site's labelled templates, and write them. Returns a few of them."""
    return perform("calibrate", {"templates": templates, **settings})


def enrol(templates: Location | None = None, **settings: Unpack[kw.EnrolKeywords]) -> results.EnrolResult:
    """Add templates to a gallery file, pool them, or remove subjects. Returns what has changed."""
    return perform("enrol", {"templates": templates, **settings})


def match(gallery: Location, probes: Location, **settings: Unpack[kw.MatchKeywords]) -> list[results.Match]:
    """Return the best gallery entries for each probe, and with a threshold or a calibration a decision."""
    return perform("match", {"gallery": gallery, "probes": probes, **settings})


def export(encoder: Location | None = None, **settings: Unpack[kw.ExportKeywords]) -> results.ExportResult:
    """Write an encoder or a model as ONNX. Returns its input sizes and its agreement with torch."""
    return perform("export", {"encoder": encoder, **settings})


@overload
def train(
    data: Location, *, task: Literal["identity"] = ..., **settings: Unpack[kw.TrainKeywords]
) -> results.TrainResult: ...
@overload
def train(
    data: Location, *, task: Literal["landmarks"], **settings: Unpack[kw.TrainKeywords]
) -> results.LandmarkResult: ...
def train(
    data: Location, *, task: str = "identity", **settings: Unpack[kw.TrainKeywords]
) -> results.TrainResult | results.LandmarkResult:
    """Train a network with CosFace, or on landmarks. Under `torchrun`, only the first process returns one."""
    return perform("train", {"data": data, "task": task, **settings})


@overload
def table(data: Location, *, dry_run: Literal[False] = ..., **settings: Unpack[kw.TableKeywords]) -> Path: ...
@overload
def table(
    data: Location, *, dry_run: Literal[True], **settings: Unpack[kw.TableKeywords]
) -> results.Estimate: ...
@overload
def table(
    data: Location, *, dry_run: bool, **settings: Unpack[kw.TableKeywords]
) -> Path | results.Estimate: ...
def table(
    data: Location, *, dry_run: bool = False, **settings: Unpack[kw.TableKeywords]
) -> Path | results.Estimate:
    """Train and test every cell of PaW-ViT's table. Returns its report, or with `dry_run` an estimate."""
    return perform("table", {"data": data, "dry_run": dry_run, **settings})


def locate(data: Location, **settings: Unpack[kw.LocateKeywords]) -> results.LocateResult:
    """Find the ears or the eyes in photographs. Returns the manifest's path, the counts and skipped files."""
    return perform("locate", {"data": data, **settings})


def segment(data: Location, **settings: Unpack[kw.SegmentKeywords]) -> results.PictureResult:
    """Write one model-labelled ear mask per image. Returns the counts, skipped files and fallbacks."""
    return perform("segment", {"data": data, **settings})


def warp(data: Location, **settings: Unpack[kw.WarpKeywords]) -> results.PictureResult:
    """Write one aligned image per input. Returns the counts, skipped files and fallbacks."""
    return perform("warp", {"data": data, **settings})


def inspect(data: Location, **settings: Unpack[kw.InspectKeywords]) -> results.Inspection:
    """Return a set's numbers of images, subjects and pairs, and its unusable and duplicate files."""
    return perform("inspect", {"data": data, **settings})


def layers(model: kw.Model, **settings: Unpack[kw.LayersKeywords]) -> list[results.LayerInfo]:
    """Return a model's layers in execution order."""
    return perform("layers", {"model": model, **settings})


def report(run: Location, **settings: Unpack[kw.ReportKeywords]) -> Path:
    """Write the report of any command again from its output folder. Returns its path."""
    return perform("report", {"run": run, **settings})


def demo(**settings: Unpack[kw.DemoKeywords]) -> results.SweepResult:
    """Sweep ResNet-18 over built-in synthetic ears. Returns the rows."""
    return perform("demo", settings)


def doctor(**settings: Unpack[kw.DoctorKeywords]) -> results.Diagnosis:
    """Check each kernel against plain torch on this hardware. Returns every check's outcome."""
    return perform("doctor", settings)


def bench(data: Location | None = None, **settings: Unpack[kw.BenchKeywords]) -> results.Benchmark:
    """Time `embed` under each combination of settings, and a sweep's stages. Returns the rates."""
    return perform("bench", {"data": data, **settings})


def run(config: Location, /, *, progress: Progress | None = None, **overrides: Any) -> Any:
    """Run the command that a YAML file describes, and return its result. Keywords replace file values."""
    from earsweep.data.config import read_config
    from earsweep.store.inputs import protected

    with explained_os_errors():
        command, given = read_config(Path(config))
    given.pop("json", None)  # it concerns printing alone
    try:
        settings = COMMANDS[command].parse(given | overrides)
    except EarsweepError as error:
        raise EarsweepError(f"{config}: {error}") from error
    with protected([Path(config)]):
        return perform(command, settings, progress)


for _name in COMMANDS:
    _spell_out(globals()[_name])
