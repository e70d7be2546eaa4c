"""The folders of `train` and `table`."""

from earsweep.store.folder import REPORT, OutputFolder

BEST, LAST = "model.pt", "last.pt"


class TrainingFolder(OutputFolder):
    format = "earsweep training"
    version = 1
    marker = "run.json"
    contents = (BEST, LAST, "skipped.csv", "fallbacks.csv", *REPORT)


class TableFolder(OutputFolder):
    """The trainings below it are folders of their own, which look after themselves."""

    format = "earsweep table"
    version = 1
    marker = "run.json"
    contents = REPORT
