"""The run folder that `sweep` writes: one file per finished row, and the tables made from them."""

import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError, first_line
from earsweep.store.atomic import atomic_write, write_csv
from earsweep.store.folder import REPORT, OutputFolder

log = logging.getLogger(__name__)

_NAMED = ("path", "subject", "person")


@dataclass(frozen=True)
class Row:
    """The figures of one layer under one norm: a line of `results.csv`."""

    model: str
    layer: str
    norm: str
    eer: float
    auc: float
    genuine: int
    impostor: int
    depth: int
    kind: str
    learnables: int
    values: int  # per template
    flat: bool  # the scores differ by no more than rounding, so the figures mean nothing
    random_weights: bool
    align: str
    orient: str
    centre: bool  # the templates were centred on the mean of these same images
    exact: bool = True  # whether `genuine` and `impostor` are all the protocol's pairs, or a sample
    eer_rocch: float | None = None
    min_cllr: float | None = None
    d_prime: float | None = None
    fnmr_at_1e_2: float | None = None
    fnmr_at_1e_3: float | None = None
    fnmr_at_1e_4: float | None = None
    fnmr_at_1e_5: float | None = None
    rank1: float | None = None
    rank5: float | None = None

    @property
    def label(self) -> str:
        return f"{self.model}:{self.layer}:{self.norm}"


def best_rows(rows: Iterable[Row], count: int) -> list[Row]:
    """By EER, then AUC, then depth. Flat rows come after the others, and estimates last."""
    return sorted(rows, key=lambda row: (not row.exact, row.flat, row.eer, -row.auc, row.depth))[:count]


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

    def given_path(self, setting: str) -> Path:
        """Where a path among the run's settings is, from wherever this command was started."""
        record = self.record()
        start = self.path.resolve() / record["working_directory"] if "working_directory" in record else Path()
        return Path(os.path.normpath(start / record["settings"][setting]))

    def _row_file(self, number: int) -> Path:
        return self.path / "rows" / f"{number:05d}.npz"

    def save_row(self, number: int, row: Row, scores: RowScores) -> None:
        path = self._row_file(number)
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            np.savez(file, row=json.dumps(asdict(row)), **vars(scores))

    def load_row(self, number: int) -> tuple[Row, RowScores] | None:
        """None for a row that is missing or fails its checksum."""
        path = self._row_file(number)
        if not path.exists():
            return None
        try:
            with path.open("rb") as file, np.load(file) as saved:
                scores = RowScores(**{name: saved[name] for name in saved if name != "row"})
                return Row(**json.loads(saved["row"].item())), scores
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
            with (self.path / "trials.npz").open("rb") as file, np.load(file) as saved:
                columns = {
                    n.removeprefix("column:"): saved[n] for n in saved if n not in ("pairs", "genuine")
                }
                return TrialTable(saved["pairs"], saved["genuine"], columns)
        except Exception as error:  # as for a row
            raise EarsweepError(
                f"{self.path / 'trials.npz'}: is damaged ({first_line(error)}). "
                f"Run its `sweep` command again."
            ) from error

    def save_results(self, rows: Sequence[Row]) -> None:
        write_csv(self.path / "results.csv", [entry.name for entry in fields(Row)], map(astuple, rows))
