"""The run folder that `sweep` writes: one file per finished row, and the tables made from them."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError, first_line, suggest
from earsweep.store.atomic import atomic_write, read_arrays, write_arrays
from earsweep.store.folder import REPORT, OutputFolder, Record
from earsweep.store.identity import RunIdentity
from earsweep.store.rows import Row, best_rows

log = logging.getLogger(__name__)

TOP_ROWS = 5  # that get intervals, and that a report shows first
_STANDARD_COLUMNS = ("path", "subject", "person")


@dataclass(frozen=True)
class RowScores:
    """The ROC, trial scores and CMC that are stored with a row's metrics."""

    fmr: np.ndarray  # [points], falling
    fnmr: np.ndarray  # [points], rising
    thresholds: np.ndarray  # [points]
    trial_scores: np.ndarray  # [trials], in the order of trials.npz
    cmc: np.ndarray = field(default_factory=lambda: np.empty(0))  # [ranks]


@dataclass(frozen=True)
class TrialTable:
    """The contents of `trials.npz`: the trial list and the columns of its samples."""

    pairs: np.ndarray  # [T, 2] samples
    genuine: np.ndarray  # [T] bool; the genuine pairs come first
    columns: Mapping[str, np.ndarray]  # [N] text each; always `path`, `subject` and `person`

    @classmethod
    def of(
        cls,
        pairs: np.ndarray,
        genuine: np.ndarray,
        columns: Mapping[str, Sequence[str]],
        persons: Sequence[str],
    ) -> "TrialTable":
        table = {**columns, "person": persons}
        return cls(pairs, genuine, {name: np.array(cells) for name, cells in table.items()})

    @property
    def people(self) -> np.ndarray:  # [T, 2] person numbers
        return np.unique(self.columns["person"], return_inverse=True)[1][self.pairs]


def find_row(rows: list[Row], name: str | None, owner: Path) -> int:
    """Return the index of the best row that `name`, which is LAYER or LAYER:NORM, matches."""
    matching = [row for row in rows if name in (None, row.layer, f"{row.layer}:{row.norm}", row.label)]
    if not matching:
        hint = suggest(str(name), [f"{row.layer}:{row.norm}" for row in rows])
        raise EarsweepError(f"{owner}: has no row `{name}`.{hint}")
    return rows.index(best_rows(matching, 1)[0])


class RunFolder(OutputFolder):
    """The output of `sweep`. Row number i is stored in `rows/i.npz`, and is line i of `results.csv`."""

    format = "earsweep run"
    contents = ("rows", "trials.npz", "results.csv", "skipped.csv", "fallbacks.csv", *REPORT)

    def migrated(self, record: Record) -> Record:
        """Give a run each setting that did not exist yet, with the value that describes how it was made."""
        if "settings" not in record:
            return record
        later = {"include_training": True, "max_skipped": 1, "by": [], "fmr": None, "no_pictures": False}
        return record | {"settings": record["settings"] | later | record["settings"]}  # in the stored order

    def pairs_fingerprint(self, current: str, of_list: Callable[[], str]) -> str:
        """Return `current`, or the stored one if an older `first-second` run hashed its pairs as a list."""
        with suppress(EarsweepError):  # `resumes` says what is wrong with the folder
            stored = self.record()["identity"]
            held = stored.get("pairs_fingerprint")
            if stored["protocol"] == "first-second" and held != current and held == of_list():
                return held
        return current

    def identity(self) -> RunIdentity:
        return RunIdentity.from_json(self.record()["identity"])

    def resolved(self, path: str) -> Path:
        """Resolve a path in the run's settings, whatever the current working directory is."""
        directory = self.record().get("working_directory")  # older runs lack it
        return Path(os.path.normpath((self.path.resolve() / directory if directory else Path()) / path))

    def setting_path(self, setting: str) -> Path:
        return self.resolved(self.record()["settings"][setting])

    def row_file(self, number: int) -> Path:
        return self.path / "rows" / f"{number:05d}.npz"

    def save_row(self, number: int, row: Row, scores: RowScores) -> None:
        write_arrays(self.row_file(number), row=json.dumps(asdict(row)), **vars(scores))
        self.unfinished_file(number).unlink(missing_ok=True)

    def unfinished_file(self, number: int) -> Path:
        return self.row_file(number).with_suffix(".unfinished")

    def save_unfinished(self, number: int, state: Mapping[str, np.ndarray]) -> None:
        """Save the counts of the tiles that a row has finished so far."""
        write_arrays(self.unfinished_file(number), **state)

    def load_unfinished(self, number: int) -> dict[str, np.ndarray] | None:
        """Return what `save_unfinished` wrote, or None if it is missing or fails its checksum."""
        with suppress(Exception):
            return read_arrays(self.unfinished_file(number))
        return None

    def load_row(self, number: int) -> tuple[Row, RowScores] | None:
        """Return a row and its scores, or None if its file is missing or damaged."""
        path = self.row_file(number)
        if not path.exists():
            return None
        try:
            saved = read_arrays(path)
            return Row(**json.loads(saved.pop("row").item())), RowScores(**saved)
        except Exception as error:  # zipfile and NumPy raise many kinds, depending on the damage
            log.warning("%s is damaged and counts as not computed (%s).", path, error)
            return None

    def finished_rows(self, count: int) -> dict[int, Row]:
        """Return the intact rows among the first `count`, by row number."""
        return {number: found[0] for number in range(count) if (found := self.load_row(number))}

    def top_rows(self, finished: Mapping[int, Row]) -> list[tuple[Row, RowScores]]:
        """Load the best of these rows, best first. Estimates have no trial scores, and are left out."""
        numbers = {row: number for number, row in sorted(finished.items())}
        loaded = (self.load_row(numbers[row]) for row in best_rows(numbers, TOP_ROWS))
        if not (scored := [each for each in loaded if each and len(each[1].trial_scores)]):
            raise EarsweepError(f"{self.path}: has no row on all pairs yet. Run its `sweep` command again.")
        return scored

    def all_rows(self) -> list[tuple[Row, RowScores]]:
        """Return every row with its scores. Raise if the run is unfinished."""
        rows = [self.load_row(number) for number in range(self.record().get("rows", 1))]
        if not all(rows):
            raise EarsweepError(f"{self.path}: the run is unfinished. Run its `sweep` command again.")
        return [row for row in rows if row]

    def has_labels(self, columns: Mapping[str, np.ndarray]) -> bool:
        """Return whether each column of the stored trial list is the same in `columns`."""
        with suppress(EarsweepError):
            return all(
                np.array_equal(columns.get(name, ()), old) for name, old in self.trials().columns.items()
            )
        return False

    def save_trials(self, trials: TrialTable) -> None:
        """Write the trial list. If a label has been corrected, the groups that rest on it are dropped."""
        if self.record().get("groups") and not self.has_labels(trials.columns):
            if self.has_own_groups():
                (self.path / "groups.csv").unlink()
            self.update(groups=None)
        keys = [name if name in _STANDARD_COLUMNS else f"column:{name}" for name in trials.columns]
        columns = dict(zip(keys, trials.columns.values(), strict=True))
        with atomic_write(self.path / "trials.npz") as file:
            pairs = trials.pairs.astype(np.int32)
            np.savez_compressed(file, allow_pickle=False, pairs=pairs, genuine=trials.genuine, **columns)

    def trials(self) -> TrialTable:
        path = self.path / "trials.npz"
        try:
            saved = read_arrays(path)
            pairs, genuine = saved.pop("pairs"), saved.pop("genuine")
        except Exception as error:  # many kinds, as in `load_row`
            cause = f"is damaged ({first_line(error)})"
            raise EarsweepError(f"{path}: {cause}. Run its `sweep` command again.") from error
        columns = {name.removeprefix("column:"): cells for name, cells in saved.items()}
        return TrialTable(pairs, genuine, columns)

    def save_results(self, rows: Sequence[Row]) -> None:
        self.save_lines("results", Row, rows)
