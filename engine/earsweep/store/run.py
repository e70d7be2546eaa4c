"""The run folder that `sweep` writes: one file per finished row, and the tables made from them."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError, first_line
from earsweep.store.atomic import atomic_write, read_arrays, write_arrays, write_csv
from earsweep.store.folder import REPORT, OutputFolder
from earsweep.store.identity import RunIdentity
from earsweep.store.rows import Row

log = logging.getLogger(__name__)

_NAMED = ("path", "subject", "person")


@dataclass(frozen=True)
class RowScores:
    """What a row keeps beside its figures."""

    fmr: np.ndarray  # [points], falling
    fnmr: np.ndarray  # [points], rising
    thresholds: np.ndarray  # [points]
    trial_scores: np.ndarray  # [trials], in the order of trials.npz
    cmc: np.ndarray = field(default_factory=lambda: np.empty(0))  # [ranks]


@dataclass(frozen=True)
class TrialTable:
    """`trials.npz`: the trial list and its samples."""

    pairs: np.ndarray  # [T, 2] samples
    genuine: np.ndarray  # [T] bool; the genuine pairs come first
    columns: Mapping[str, np.ndarray]  # [N] text each; always `path`, `subject` and `person`

    @property
    def people(self) -> np.ndarray:  # [T, 2] numbers
        return np.unique(self.columns["person"], return_inverse=True)[1][self.pairs]


class RunFolder(OutputFolder):
    """Row number i is line i of the finished `results.csv`, and lives in `rows/i.npz`."""

    format = "earsweep run"
    version = 1
    marker = "run.json"
    contents = ("rows", "trials.npz", "results.csv", "skipped.csv", "fallbacks.csv", *REPORT)

    def identity(self) -> RunIdentity:
        return RunIdentity.from_json(self.record()["identity"])

    def given_path(self, setting: str) -> Path:
        """Where a path among the run's settings is, from wherever this command was started."""
        record = self.record()
        start = self.path.resolve() / record["working_directory"] if "working_directory" in record else Path()
        return Path(os.path.normpath(start / record["settings"][setting]))

    def row_file(self, number: int) -> Path:
        return self.path / "rows" / f"{number:05d}.npz"

    def save_row(self, number: int, row: Row, scores: RowScores) -> None:
        write_arrays(self.row_file(number), row=json.dumps(asdict(row)), **vars(scores))

    def load_row(self, number: int) -> tuple[Row, RowScores] | None:
        """None for a row that is missing or fails its checksum."""
        path = self.row_file(number)
        if not path.exists():
            return None
        try:
            saved = read_arrays(path)
            return Row(**json.loads(saved.pop("row").item())), RowScores(**saved)
        except Exception as error:  # zipfile and NumPy raise many kinds, by where the damage lies
            log.warning("%s is damaged and counts as not computed (%s).", path, error)
            return None

    def finished_rows(self, count: int) -> dict[int, Row]:
        return {number: found[0] for number in range(count) if (found := self.load_row(number))}

    def all_rows(self) -> list[tuple[Row, RowScores]]:
        """Of a finished run."""
        rows = [self.load_row(number) for number in range(self.record().get("rows", 1))]
        if not all(rows):
            raise EarsweepError(f"{self.path}: the run is unfinished. Run its `sweep` command again.")
        return [row for row in rows if row]

    def save_trials(self, trials: TrialTable) -> None:
        columns = {
            name if name in _NAMED else f"column:{name}": cells for name, cells in trials.columns.items()
        }
        with atomic_write(self.path / "trials.npz") as file:
            pairs = trials.pairs.astype(np.int32)
            np.savez_compressed(file, allow_pickle=False, pairs=pairs, genuine=trials.genuine, **columns)

    def trials(self) -> TrialTable:
        try:
            saved = read_arrays(self.path / "trials.npz")
            columns = {
                name.removeprefix("column:"): saved[name]
                for name in saved
                if name not in ("pairs", "genuine")
            }
            return TrialTable(saved["pairs"], saved["genuine"], columns)
        except Exception as error:  # as for a row
            raise EarsweepError(
                f"{self.path / 'trials.npz'}: is damaged ({first_line(error)}). "
                f"Run its `sweep` command again."
            ) from error

    def save_results(self, rows: Sequence[Row]) -> None:
        write_csv(self.path / "results.csv", [entry.name for entry in fields(Row)], map(astuple, rows))
