"""The output folders of `fuse` and `study`."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earsweep.core.errors import EarsweepError, first_line, require_regular
from earsweep.store.atomic import read_arrays, write_json
from earsweep.store.folder import REPORT, OutputFolder, Record


class WeightedRow(NamedTuple):
    """One term of a fusion, whose log likelihood ratio is an offset plus each `weight` times its score."""

    run: Path
    number: int  # of the row in that run
    row: str  # its label
    weight: float


class FusionFolder(OutputFolder):
    """The output of `fuse`."""

    format = "earsweep fusion"
    contents = ("fusion.csv", "weights.json", "search.npz", *REPORT)

    def migrated(self, record: Record) -> Record:
        """Older fusions were not compared with the best single row."""
        added = ("eer_nested_single", "nested_gain") if "folds" in record else ()
        return record | {key: record.get(key) for key in added}

    def _damaged(self, error: Exception) -> EarsweepError:
        cause = f"is unfinished or damaged ({first_line(error)})"
        return EarsweepError(f"{self.path}: {cause}. Run `fuse` with --overwrite.")

    def save_weights(self, rows: list[WeightedRow], offset: float) -> None:
        terms = [row._asdict() | {"run": self.relative(row.run)} for row in rows]
        header = {"format": "earsweep fusion weights", "format_version": 1}
        write_json(self.path / "weights.json", header | {"offset": offset, "rows": terms})

    def weights(self) -> tuple[list[WeightedRow], float]:
        """Read the best fusion's rows and its offset from `weights.json`."""
        require_regular(file := self.path / "weights.json")
        try:
            stored = json.loads(file.read_bytes())
            rows = [
                WeightedRow(self.path / term["run"], term["number"], term["row"], float(term["weight"]))
                for term in stored["rows"]
            ]
            return rows, float(stored["offset"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(error) from error

    def search(self) -> dict[str, np.ndarray]:
        """Read the arrays of `search.npz`."""
        try:
            return read_arrays(self.path / "search.npz")
        except Exception as error:  # zipfile and NumPy raise many kinds, depending on the damage
            raise self._damaged(error) from error


class StudyFolder(OutputFolder):
    """The output of `study`. Each sweep and fusion inside it is a separate output folder."""

    format = "earsweep study"
    contents = REPORT
