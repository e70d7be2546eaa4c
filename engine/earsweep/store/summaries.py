"""The output folders of `fuse`, `evaluate`, `compare`, `audit` and `study`."""

from typing import ClassVar

import numpy as np

from earsweep.core.errors import EarsweepError, first_line
from earsweep.store.atomic import read_arrays
from earsweep.store.folder import REPORT, OutputFolder


class FusionFolder(OutputFolder):
    """The output of `fuse`."""

    format = "earsweep fusion"
    contents = ("fusion.csv", "weights.json", "search.npz", *REPORT)

    def search(self) -> dict[str, np.ndarray]:
        """Read the arrays of `search.npz`."""
        try:
            return read_arrays(self.path / "search.npz")
        except Exception as error:  # zipfile and NumPy raise many kinds, depending on the damage
            cause = f"is unfinished or damaged ({first_line(error)})"
            raise EarsweepError(f"{self.path}: {cause}. Run `fuse` with --overwrite.") from error


class EvaluationFolder(OutputFolder):
    format = "earsweep evaluation"
    contents = ("skipped.csv", *REPORT)


class ComparisonFolder(OutputFolder):
    format = "earsweep comparison"
    contents = ("systems.csv", "differences.csv", *REPORT)


class AuditFolder(OutputFolder):
    format = "earsweep audit"
    contents: ClassVar[tuple[str, ...]] = (
        "duplicates.csv",
        "mislabelled.csv",
        "same_person.csv",
        "overlap.csv",
        "cleaned.csv",
    )
    contents += ("audit-data.npz", "audit-against.npz", *REPORT)


class StudyFolder(OutputFolder):
    """The output of `study`. Each sweep and fusion inside it is a separate output folder."""

    format = "earsweep study"
    contents = REPORT
