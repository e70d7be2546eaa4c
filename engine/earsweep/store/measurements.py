"""The output folders of `evaluate`, `compare` and `audit`, which keep what their reports are drawn from."""

import json
from pathlib import Path
from typing import ClassVar

from earsweep.core.errors import EarsweepError, first_line, require_regular
from earsweep.store.atomic import write_json
from earsweep.store.folder import REPORT, OutputFolder, Record, require_readable

REPORT_DATA = "report-data.json"


class MeasurementFolder(OutputFolder):
    """A folder with a file for the curves and examples that its report shows and its record lacks."""

    command: ClassVar[str]

    def save_report_data(self, data: Record) -> None:
        """Write that file, with the identity of the work that it belongs to."""
        header = {"format": f"{self.format} report", "format_version": self.version}
        write_json(self.path / REPORT_DATA, header | {"identity": self.record()["identity"]} | data)

    def report_data(self) -> Record:
        """Read that file. Raise if it is damaged or stale, or missing as it is from older folders."""
        require_regular(file := self.path / REPORT_DATA)
        try:
            data: Record = json.loads(file.read_bytes())
            require_readable(file, data["format_version"], self.version)
            if data["identity"] == self.record()["identity"]:
                return data
            fault = "belongs to other results"
        except FileNotFoundError:
            fault = "is missing"
        except (ValueError, KeyError, TypeError) as error:
            fault = f"is damaged ({first_line(error)})"
        cause = f"{fault}, and the report's curves are drawn from it"
        raise EarsweepError(f"{file}: {cause}. Run the same `{self.command}` command again, which writes it.")

    def image_path(self, image: Path) -> str:
        """Return an image's path from this folder. An image that is a link keeps its own name."""
        return Path(self.relative(image.parent), image.name).as_posix()


class EvaluationFolder(MeasurementFolder):
    format = "earsweep evaluation"
    command = "evaluate"
    contents = ("skipped.csv", REPORT_DATA, *REPORT)

    def save_skipped(self) -> None:
        """List the record's skipped templates in `skipped.csv`, if there are any."""
        if skipped := self.record()["figures"]["skipped"]:
            self.save_list("skipped", skipped)


class ComparisonFolder(MeasurementFolder):
    format = "earsweep comparison"
    command = "compare"
    contents = ("systems.csv", "differences.csv", REPORT_DATA, *REPORT)


class AuditFolder(MeasurementFolder):
    format = "earsweep audit"
    command = "audit"
    contents = (
        *(f"{name}.csv" for name in ("duplicates", "mislabelled", "same_person", "overlap", "cleaned")),
        "audit-data.npz",
        "audit-against.npz",
        REPORT_DATA,
        *REPORT,
    )
