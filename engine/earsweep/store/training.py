"""The folders of `train` and `table`."""

from earsweep.store.folder import REPORT, OutputFolder

BEST, LAST = "model.pt", "last.pt"
ENCODER = "encoder"  # the folder of `train --fit`


class TrainingFolder(OutputFolder):
    format = "earsweep training"
    contents = (BEST, LAST, "skipped.csv", "fallbacks.csv", *REPORT)


class TableFolder(OutputFolder):
    """The output of `table`. Each training run inside it is a separate output folder."""

    format = "earsweep table"
    contents = REPORT
