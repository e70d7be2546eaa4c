"""The folders of `train` and `table`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.special import stdtrit

from earsweep.store.folder import REPORT, OutputFolder, Record

BEST, LAST = "model.pt", "last.pt"
ENCODER = "encoder"  # the folder of `train --fit`
FINE_TUNE, PAW_VIT = "fine-tune", "paw-vit"  # the recipes


class TrainingFolder(OutputFolder):
    """The output of `train` for one seed."""

    format = "earsweep training"
    version = 2
    contents = (BEST, LAST, "skipped.csv", "fallbacks.csv", *REPORT)

    def migrated(self, record: Record) -> Record:
        """Fill in the settings that version 1 leaves out, or stores as None."""
        if identity := record.get("identity"):
            implied = {"recipe": PAW_VIT, "mirror_classes": False, "part_share": 0}
            identity |= {name: value for name, value in implied.items() if identity.get(name) is None}
        return record | {"format_version": self.version}


class LandmarkFolder(OutputFolder):
    """The output of `train --task landmarks`."""

    format = "earsweep landmark training"
    contents = (BEST, LAST, "skipped.csv")


class TableFolder(OutputFolder):
    """The output of `table`. Each training run inside it is a separate output folder."""

    format = "earsweep table"
    contents = REPORT

    def migrated(self, record: Record) -> Record:
        """Give each cell its `epochs`, which an older table has in its settings alone."""
        for cell in record.get("cells", ()):
            cell.setdefault("epochs", record["settings"]["epochs"])
        return record

    def means(self) -> list[Record]:
        """Return the AUC over the seeds, for each model, row and test set in that order."""
        record, aucs = self.record(), defaultdict(list)
        for cell in record["cells"]:
            aucs[cell["model"], cell["row"], cell["test"]].append(cell["auc"])
        tests = dict.fromkeys(test for _, _, test in aucs)
        means = []
        for model, row, test in product(record["settings"]["archs"], record["settings"]["rows"], tests):
            mean, margin = mean_and_margin(aucs[model, row, test])
            means.append({"model": model, "row": row, "test": test, "auc": mean, "margin": margin})
        return means


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean, and half the width of its 95% Student interval, which is None for one value."""
    count = len(values)
    margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5) if count > 1 else None
    return float(np.mean(values)), margin
