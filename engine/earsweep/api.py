"""Every command as a function. Keywords are the flags' names, and bad input raises `EarsweepError`.

The keywords' types come from `settings.keywords`. `_command` adds them to each signature and docstring.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields
from importlib import import_module
from inspect import Parameter, cleandoc, signature
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from earsweep.core.errors import EarsweepError, explained_os_errors
from earsweep.core.progress import Progress
from earsweep.jobs import results
from earsweep.settings import COMMANDS
from earsweep.settings import keywords as kw
from earsweep.settings.base import Settings, help_text
from earsweep.settings.keywords import Location

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Function = TypeVar("Function", bound=Callable[..., Any])


def perform(command: str, given: Mapping[str, Any] | Settings, progress: Progress | None = None) -> Any:
    """Run a command by its name."""
    settings = given if isinstance(given, Settings) else COMMANDS[command].parse(given)
    job = getattr(import_module(f"earsweep.jobs.{command}"), command)  # only now is torch imported
    with explained_os_errors(getattr(settings, "out", None)):
        return job(settings, progress or Progress())


def _command(function: Function) -> Function:
    """Spell a command's keywords out for `help()`, `inspect.signature` and notebooks."""
    own, entries = signature(function), fields(COMMANDS[function.__name__])
    *parameters, rest = own.parameters.values()
    types = getattr(kw, f"{function.__name__.title()}Keywords").__annotations__
    for entry in (entry for entry in entries if entry.name not in own.parameters):
        default = Parameter.empty if entry.default is MISSING else entry.default
        kind = types[entry.name].__forward_arg__
        parameters.append(
            rest.replace(name=entry.name, kind=rest.KEYWORD_ONLY, default=default, annotation=kind)
        )
    lines = "".join(f"\n    {entry.name}: {help_text(entry)}" for entry in entries)
    function.__doc__ = f"{cleandoc(function.__doc__ or '')}\n\nArgs:{lines}"
    function.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


@overload
def sweep(
    data: Location,
    *,
    dry_run: Literal[False] = ...,
    progress: Progress | None = ...,
    **settings: Unpack[kw.SweepKeywords],
) -> results.SweepResult: ...
@overload
def sweep(
    data: Location,
    *,
    dry_run: Literal[True],
    progress: Progress | None = ...,
    **settings: Unpack[kw.SweepKeywords],
) -> results.Estimate: ...
@overload
def sweep(
    data: Location, *, dry_run: bool, progress: Progress | None = ..., **settings: Unpack[kw.SweepKeywords]
) -> results.SweepResult | results.Estimate: ...
@_command
def sweep(
    data: Location,
    *,
    dry_run: bool = False,
    progress: Progress | None = None,
    **settings: Unpack[kw.SweepKeywords],
) -> results.SweepResult | results.Estimate:
    """Measure the exact EER and AUC of each layer. Returns the rows, or with `dry_run` an estimate."""
    return perform("sweep", {"data": data, "dry_run": dry_run, **settings}, progress)


@overload
def extract(
    data: Location,
    *,
    dry_run: Literal[False] = ...,
    progress: Progress | None = ...,
    **settings: Unpack[kw.ExtractKeywords],
) -> results.ExtractResult: ...
@overload
def extract(
    data: Location,
    *,
    dry_run: Literal[True],
    progress: Progress | None = ...,
    **settings: Unpack[kw.ExtractKeywords],
) -> results.Estimate: ...
@overload
def extract(
    data: Location, *, dry_run: bool, progress: Progress | None = ..., **settings: Unpack[kw.ExtractKeywords]
) -> results.ExtractResult | results.Estimate: ...
@_command
def extract(
    data: Location,
    *,
    dry_run: bool = False,
    progress: Progress | None = None,
    **settings: Unpack[kw.ExtractKeywords],
) -> results.ExtractResult | results.Estimate:
    """Write raw activations to a Zarr store. Returns its contents, or with `dry_run` an estimate."""
    return perform("extract", {"data": data, "dry_run": dry_run, **settings}, progress)


@_command
def fuse(
    runs: Location | Sequence[Location],
    *more: Location,
    progress: Progress | None = None,
    **settings: Unpack[kw.FuseKeywords],
) -> results.FusionResult:
    """Fuse one row from each run, or two rows of one run. Returns the best fusions and the nested EER."""
    first = [runs] if isinstance(runs, str | PathLike) else runs
    return perform("fuse", {"runs": [*first, *more], **settings}, progress)


@_command
def study(data: Location, *, progress: Progress | None = None, **settings: Unpack[kw.StudyKeywords]) -> Path:
    """Run the layer-sweep paper's whole experiment. Returns the path of its report."""
    return perform("study", {"data": data, **settings}, progress)


@_command
def evaluate(scores: Location | None = None, **settings: Unpack[kw.EvaluateKeywords]) -> results.Evaluation:
    """Return the metrics of a score file, a template file, or the lists `genuine` and `impostor`."""
    return perform("evaluate", {"scores": scores, **settings})


def eer(genuine: ArrayLike, impostor: ArrayLike) -> float:
    """Return the exact EER of genuine and impostor similarity scores. It is much faster than `evaluate`."""
    from earsweep.evaluation.eer import checked_eer

    return checked_eer(genuine, impostor)


@_command
def scores(run: Location, *, progress: Progress | None = None, **settings: Unpack[kw.ScoresKeywords]) -> Path:
    """Write all scores of one row of a run. Returns the file's path."""
    return perform("scores", {"run": run, **settings}, progress)


@_command
def fit(
    data: Location, *, progress: Progress | None = None, **settings: Unpack[kw.FitKeywords]
) -> results.FitResult:
    """Learn an encoder of small templates. Returns its metrics on held-out people, and its thresholds."""
    return perform("fit", {"data": data, **settings}, progress)


@_command
def embed(
    data: Location, *, progress: Progress | None = None, **settings: Unpack[kw.EmbedKeywords]
) -> results.EmbedResult:
    """Write one template per image to a file. Returns the counts, and the files that were skipped."""
    return perform("embed", {"data": data, **settings}, progress)


@_command
def match(
    gallery: Location,
    probes: Location,
    *,
    progress: Progress | None = None,
    **settings: Unpack[kw.MatchKeywords],
) -> list[results.Match]:
    """Return the best gallery entries and a decision for each probe."""
    return perform("match", {"gallery": gallery, "probes": probes, **settings}, progress)


@_command
def export(encoder: Location, **settings: Unpack[kw.ExportKeywords]) -> results.ExportResult:
    """Write an encoder or a checkpoint as ONNX. Returns its input sizes and its agreement with torch."""
    return perform("export", {"encoder": encoder, **settings})


@_command
def train(
    data: Location, *, progress: Progress | None = None, **settings: Unpack[kw.TrainKeywords]
) -> results.TrainResult:
    """Train or fine-tune a network with CosFace. Under `torchrun`, only the first process gets a result."""
    return perform("train", {"data": data, **settings}, progress)


@_command
def table(data: Location, *, progress: Progress | None = None, **settings: Unpack[kw.TableKeywords]) -> Path:
    """Train and test every cell of PaW-ViT's table. Returns the path of its report."""
    return perform("table", {"data": data, **settings}, progress)


@_command
def segment(
    data: Location, *, progress: Progress | None = None, **settings: Unpack[kw.SegmentKeywords]
) -> results.PictureResult:
    """Write one model-labelled ear mask per image. Returns the counts, skipped files and fallbacks."""
    return perform("segment", {"data": data, **settings}, progress)


@_command
def warp(
    data: Location, *, progress: Progress | None = None, **settings: Unpack[kw.WarpKeywords]
) -> results.PictureResult:
    """Write one aligned image per input. Returns the counts, skipped files and fallbacks."""
    return perform("warp", {"data": data, **settings}, progress)


@_command
def inspect(
    data: Location, *, progress: Progress | None = None, **settings: Unpack[kw.InspectKeywords]
) -> results.Inspection:
    """Return a set's numbers of images, subjects and pairs, and its unusable and duplicate files."""
    return perform("inspect", {"data": data, **settings}, progress)


@_command
def layers(model: kw.Model, **settings: Unpack[kw.LayersKeywords]) -> list[results.LayerInfo]:
    """Return a model's layers in execution order."""
    return perform("layers", {"model": model, **settings})


@_command
def report(run: Location, **settings: Unpack[kw.ReportKeywords]) -> Path:
    """Write a run's report.html again. Returns its path."""
    return perform("report", {"run": run, **settings})


@_command
def demo(*, progress: Progress | None = None, **settings: Unpack[kw.DemoKeywords]) -> results.SweepResult:
    """Sweep ResNet-18 over built-in synthetic ears. Returns the rows."""
    return perform("demo", settings, progress)


@_command
def doctor(**settings: Unpack[kw.DoctorKeywords]) -> results.Diagnosis:
    """Check each kernel against plain torch on this hardware. Returns every check's outcome."""
    return perform("doctor", settings)


@_command
def bench(
    data: Location | None = None, *, progress: Progress | None = None, **settings: Unpack[kw.BenchKeywords]
) -> results.Benchmark:
    """Return the measured speed of each stage on this hardware."""
    return perform("bench", {"data": data, **settings}, progress)


def run(config: Location, /, *, progress: Progress | None = None, **overrides: Any) -> Any:
    """Run the command that a YAML file describes, and return its result. Keywords replace file values."""
    from earsweep.data.config import read_config

    with explained_os_errors():
        command, given = read_config(Path(config))
    given.pop("json", None)  # it concerns printing alone
    try:
        settings = COMMANDS[command].parse(given | overrides)
    except EarsweepError as error:
        raise EarsweepError(f"{config}: {error}") from error
    return perform(command, settings, progress)
