"""Each command as a function. Keywords are the flags' names, and bad input raises `EarsweepError`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earsweep.core.errors import EarsweepError, explained_os_errors
from earsweep.core.progress import Progress
from earsweep.settings import COMMANDS
from earsweep.settings.base import Settings

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import nn

    from earsweep.jobs import results

Location = str | PathLike[str]


def perform(command: str, given: Mapping[str, Any], progress: Progress | None = None) -> Any:
    """Run a command by its name."""
    return _perform(command, COMMANDS[command].parse(given), progress)


def _perform(command: str, settings: Settings, progress: Progress | None) -> Any:
    job = getattr(import_module(f"earsweep.jobs.{command}"), command)  # only now is torch imported
    with explained_os_errors(getattr(settings, "out", None)):
        return job(settings, progress or Progress())


def sweep(
    data: Location, *, progress: Progress | None = None, **settings: Any
) -> results.SweepResult | results.Estimate:
    """The exact EER and AUC of each layer, from images or a store. `dry_run=True` gives an `Estimate`."""
    return perform("sweep", {"data": data, **settings}, progress)


def extract(
    data: Location, *, progress: Progress | None = None, **settings: Any
) -> results.ExtractResult | results.Estimate:
    """Write raw activations to a Zarr store. `dry_run=True` gives an `Estimate`."""
    return perform("extract", {"data": data, **settings}, progress)


def fuse(
    runs: Location | Sequence[Location], *more: Location, progress: Progress | None = None, **settings: Any
) -> results.FusionResult:
    """Fuse one row from each run, or two rows of one run. `--with` is the keyword `with_`."""
    first = [runs] if isinstance(runs, str | PathLike) else runs
    return perform("fuse", {"runs": [*first, *more], **settings}, progress)


def study(data: Location, *, progress: Progress | None = None, **settings: Any) -> Path:
    """Run the layer-sweep paper's whole experiment, and return the path of its report."""
    return perform("study", {"data": data, **settings}, progress)


def evaluate(scores: Location | None = None, **settings: Any) -> results.Evaluation:
    """The figures of a score file, or of the two lists `genuine` and `impostor`."""
    return perform("evaluate", {"scores": scores, **settings})


def eer(genuine: ArrayLike, impostor: ArrayLike) -> float:
    """The exact EER of similarity scores, as `evaluate` gives it, but alone and therefore much sooner."""
    from earsweep.evaluation.eer import checked_eer

    return checked_eer(genuine, impostor)


def scores(run: Location, *, progress: Progress | None = None, **settings: Any) -> Path:
    """Write all scores of one row of a run to `out`."""
    return perform("scores", {"run": run, **settings}, progress)


def fit(data: Location, *, progress: Progress | None = None, **settings: Any) -> results.FitResult:
    """Learn an encoder of small templates. `--from` is the keyword `from_`."""
    return perform("fit", {"data": data, **settings}, progress)


def embed(data: Location, *, progress: Progress | None = None, **settings: Any) -> results.EmbedResult:
    """Write one template per image."""
    return perform("embed", {"data": data, **settings}, progress)


def match(
    gallery: Location, probes: Location, *, progress: Progress | None = None, **settings: Any
) -> list[results.Match]:
    """The best gallery entries for each probe, and a decision."""
    return perform("match", {"gallery": gallery, "probes": probes, **settings}, progress)


def export(encoder: Location, **settings: Any) -> results.ExportResult:
    """Write an encoder or a checkpoint as ONNX."""
    return perform("export", {"encoder": encoder, **settings})


def train(data: Location, *, progress: Progress | None = None, **settings: Any) -> results.TrainResult:
    """Train or fine-tune a network with CosFace. Under `torchrun`, only the first process gets a result."""
    return perform("train", {"data": data, **settings}, progress)


def table(data: Location, *, progress: Progress | None = None, **settings: Any) -> Path:
    """Train and test every cell of PaW-ViT's table, and return the path of its report."""
    return perform("table", {"data": data, **settings}, progress)


def segment(data: Location, *, progress: Progress | None = None, **settings: Any) -> results.PictureResult:
    """Write one model-labelled ear mask per image."""
    return perform("segment", {"data": data, **settings}, progress)


def warp(data: Location, *, progress: Progress | None = None, **settings: Any) -> results.PictureResult:
    """Write one fan canvas per image."""
    return perform("warp", {"data": data, **settings}, progress)


def inspect(data: Location, *, progress: Progress | None = None, **settings: Any) -> results.Inspection:
    """Count a set's images, subjects and pairs, and list unusable and duplicate files."""
    return perform("inspect", {"data": data, **settings}, progress)


def layers(model: str | nn.Module, **settings: Any) -> list[results.LayerInfo]:
    """A model's layers, in execution order."""
    return perform("layers", {"model": model, **settings})


def report(run: Location, **settings: Any) -> Path:
    """Write a run's report.html again, and return its path."""
    return perform("report", {"run": run, **settings})


def demo(*, progress: Progress | None = None, **settings: Any) -> results.SweepResult:
    """Sweep ResNet-18 over built-in synthetic ears."""
    return perform("demo", settings, progress)


def doctor(**settings: Any) -> results.Diagnosis:
    """Check each back end against its twin on this hardware."""
    return perform("doctor", settings)


def bench(
    data: Location | None = None, *, progress: Progress | None = None, **settings: Any
) -> results.Benchmark:
    """Measure the speed of each stage."""
    return perform("bench", {"data": data, **settings}, progress)


def run(config: Location, /, *, progress: Progress | None = None, **overrides: Any) -> Any:
    """Run the command that a YAML file describes. Keywords replace the file's values."""
    from earsweep.jobs.run import read_config

    with explained_os_errors():
        command, given = read_config(Path(config))
    given.pop("json", None)  # it concerns printing alone
    try:
        settings = COMMANDS[command].parse(given | overrides)
    except EarsweepError as error:
        raise EarsweepError(f"{config}: {error}") from error
    return _perform(command, settings, progress)
