"""What every job runs under: its inputs are protected, and a killed writer's copies of them are removed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.settings.base import Settings
from earsweep.store.atomic import recover
from earsweep.store.inputs import protected
from earsweep.store.run import RunFolder
from earsweep.store.templates import SUFFIXES

_RUNS = ("run", "runs", "with_", "from_")  # the settings that may name a sweep
_SOURCES = (
    "data",
    "labels",
    "subjects",
    "protocol",
    "model",
    "weights",
    "masks",
    "landmarks",
    "segmenter",
    "boxes",
)


def _of_run(path: Path) -> list[Path]:
    """List the files of a sweep's folder, and those that it was made from and may be scored again from."""
    with suppress(EarsweepError, OSError, ValueError):  # the job says what is wrong with it
        if record := (run := RunFolder(path)).find_record():
            given = record.get("settings", {})
            sources = [run.setting_path(name) for name in _SOURCES if isinstance(given.get(name), str)]
            return [*run.own_paths(), *sources]
    return []


@contextmanager
def guarded(settings: Settings) -> Iterator[None]:
    """Run a job so that it cannot remove or replace anything that its settings name as an input."""
    named = list(settings.paths())
    outputs = [path for name, path in named if name in settings.outputs]
    inputs = [path for name, path in named if name not in settings.outputs]
    if outputs:  # `report` has none, and rewrites its run
        inputs += [own for name, path in named if name in _RUNS for own in _of_run(path)]
    for path in (*inputs, *outputs):
        if path.suffix.lower() in SUFFIXES:
            recover(path)
    with protected(inputs):
        yield
