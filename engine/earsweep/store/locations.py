"""The folder of `locate`."""

import json

from earsweep.core.errors import require_regular
from earsweep.store.atomic import write_json
from earsweep.store.folder import OutputFolder, Record
from earsweep.store.pictures import SHEET

MANIFEST, OTHERS = "manifest.csv", "others.csv"
_PARTS = ".detections"


class LocationFolder(OutputFolder):
    """Holds the manifest, and every detection, so that another `--min-confidence` needs no new search."""

    format = "earsweep location folder"
    contents = (MANIFEST, OTHERS, "skipped.csv", SHEET, _PARTS)

    def find_part(self, number: int) -> Record | None:
        """Return a saved part, or None if it is missing or damaged."""
        require_regular(file := self.path / _PARTS / f"{number}.json")
        try:
            return json.loads(file.read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def save_part(self, number: int, part: Record) -> None:
        write_json(self.path / _PARTS / f"{number}.json", part)
