"""The folders of `fuse`, `evaluate` and `study`. Each is made from other results, in one go."""

import numpy as np

from earsweep.core.errors import EarsweepError, first_line
from earsweep.store.atomic import read_arrays
from earsweep.store.folder import REPORT, OutputFolder


class FusionFolder(OutputFolder):
    format = "earsweep fusion"
    version = 1
    marker = "run.json"
    contents = ("fusion.csv", "weights.json", "search.npz", *REPORT)

    def search(self) -> dict[str, np.ndarray]:
        try:
            return read_arrays(self.path / "search.npz")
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
