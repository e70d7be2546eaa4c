"""The calibration file: thresholds that were measured on one site's templates, as JSON."""

import json
from dataclasses import asdict, dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError, first_line
from earsweep.store.atomic import write_json
from earsweep.store.folder import require_readable
from earsweep.store.rows import Threshold

FORMAT, VERSION = "earsweep calibration", 1


@dataclass(frozen=True)
class GalleryThresholds:
    """The thresholds by FPIR for galleries of one size and kind."""

    subjects: int
    images: float  # per subject, on average
    pooled: bool  # whether a subject's images are averaged into one entry
    thresholds: list[Threshold]  # by falling rate


@dataclass(frozen=True)
class CalibrationFile:
    origin: dict[str, Any]  # of the templates: see `TemplateFile.origin`
    images: int
    subjects: int
    people: int
    fmr: list[Threshold]  # by falling rate
    fpir: list[GalleryThresholds]
    training_included: int = 0  # images of people whom the encoder learned from


def write_calibration(path: Path, calibration: CalibrationFile) -> None:
    content = asdict(calibration)
    write_json(path, {"format": FORMAT, "format_version": VERSION, **content.pop("origin"), **content})


def _thresholds(rows: list[dict[str, Any]]) -> list[Threshold]:
    found = [Threshold(**row) for row in rows]
    if not all(0 < row.rate <= 1 and isfinite(row.threshold + row.low + row.high) for row in found):
        raise ValueError("a rate or a threshold is out of range")
    return sorted(found, key=lambda row: -row.rate)


def _gallery_thresholds(stored: dict[str, Any]) -> GalleryThresholds:
    size = int(stored["subjects"]), float(stored["images"]), stored["pooled"]
    return GalleryThresholds(*size, _thresholds(stored["thresholds"]))


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Older calibrations do not count the images of people whom the encoder learned from."""
    return {"training_included": 0} | stored


def parse_calibration(text: str, path: Path) -> CalibrationFile:
    """Validate the text of a calibration file."""
    try:
        stored = _migrated(json.loads(text))
        if stored["format"] != FORMAT:
            raise ValueError(f"it is an {stored['format']}")
        require_readable(path, stored["format_version"], VERSION)
        steps = [name for name in ("align", "orient") if name in stored]
        origin = {name: stored[name] for name in ("encoder", "values", *steps)}
        counts = {name: int(stored[name]) for name in ("images", "subjects", "people", "training_included")}
        fpir = [_gallery_thresholds(each) for each in stored["fpir"]]
        return CalibrationFile(origin, fmr=_thresholds(stored["fmr"]), fpir=fpir, **counts)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"is no calibration ({type(error).__name__}: {first_line(error)})"
        raise EarsweepError(f"{path}: {cause}. Use the file as `calibrate` wrote it.") from error
