"""What `--screen` keeps for the nested EER: the finalists of each fold, screened without its people."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.store.atomic import read_arrays, write_arrays
from earsweep.store.run import RunFolder


def _file(run: RunFolder) -> Path:
    return run.path / "rows" / "folds.npz"


@dataclass(frozen=True)
class FoldFinalists:
    """The contents of `rows/folds.npz`."""

    folds: np.ndarray  # [N] of each sample
    allowed: np.ndarray  # [folds, rows] bool: each fold's finalists
    numbers: np.ndarray  # [R] those of them that are no finalists of the whole set
    scores: np.ndarray  # [R, T] on the trial list, which their own files lack

    @property
    def extra(self) -> dict[int, np.ndarray]:
        return dict(zip(self.numbers.tolist(), self.scores, strict=True))

    def save(self, run: RunFolder) -> None:
        write_arrays(_file(run), **vars(self))


def _has_dropped_rows(run: RunFolder) -> bool:
    record = run.record()
    return "finalists" in record and len(record["finalists"]) < record["rows"]


def _load(run: RunFolder, folds: np.ndarray) -> FoldFinalists | None:
    with suppress(Exception):  # zipfile and NumPy raise many kinds, depending on the damage
        found = FoldFinalists(**read_arrays(_file(run)))
        return found if np.array_equal(found.folds, folds) else None
    return None


def lacks_fold_finalists(run: RunFolder, folds: np.ndarray) -> bool:
    """Return whether rows were dropped, and the file is missing, damaged or made for other folds."""
    return _has_dropped_rows(run) and not _load(run, folds)


def fold_finalists(run: RunFolder, folds: np.ndarray) -> FoldFinalists | None:
    """Read the folds' finalists, or return None if no row was dropped. Raise if they are lacking."""
    if not _has_dropped_rows(run):
        return None
    if (found := _load(run, folds)) is None:
        cause = "--screen chose its rows on all people, so no one is left to test them on"
        raise EarsweepError(f"{run.path}: {cause}. Run its `sweep` command again, to screen for each fold.")
    return found
