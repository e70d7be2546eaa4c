"""The folders of `train` and `table`."""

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


class TableFolder(OutputFolder):
    """The output of `table`. Each training run inside it is a separate output folder."""

    format = "earsweep table"
    contents = REPORT

    def migrated(self, record: Record) -> Record:
        """Give each cell its `epochs`, which an older table has in its settings alone."""
        for cell in record.get("cells", ()):
            cell.setdefault("epochs", record["settings"]["epochs"])
        return record
