"""The folders of `fuse`, `evaluate` and `study`. Each is made from other results, in one go."""

from collections.abc import Mapping

import numpy as np

from earsweep.core.errors import EarsweepError, first_line
from earsweep.store.atomic import atomic_write
from earsweep.store.folder import REPORT, OutputFolder


class FusionFolder(OutputFolder):
    format = "earsweep fusion"
    version = 1
    marker = "run.json"
    contents = ("fusion.csv", "weights.json", "search.npz", *REPORT)

    def save_search(self, arrays: Mapping[str, np.ndarray]) -> None:
        with atomic_write(self.path / "search.npz") as file:
            np.savez(file, allow_pickle=False, **arrays)

    def search(self) -> dict[str, np.ndarray]:
        try:
            with (self.path / "search.npz").open("rb") as file, np.load(file) as saved:
                return dict(saved)
        except Exception as error:  # zipfile and NumPy raise many kinds, by where the damage lies
            raise EarsweepError(
                f"{self.path}: is unfinished or damaged ({first_line(error)}). Run `fuse` with --overwrite."
            ) from error


class EvaluationFolder(OutputFolder):
    format = "earsweep evaluation"
    version = 1
    marker = "run.json"
    contents = REPORT


class StudyFolder(OutputFolder):
    """The sweeps and fusions below it are folders of their own, which look after themselves."""

    format = "earsweep study"
    version = 1
    marker = "run.json"
    contents = REPORT
