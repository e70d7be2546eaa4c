"""Run the locator over a set, and keep what it finds so that the job can resume."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from earsweep.core.batches import split_rows
from earsweep.data.samples import Samples
from earsweep.imaging.boxes import Corners, box_corners, size_of
from earsweep.imaging.decoder import Batch
from earsweep.imaging.pixels import Reader
from earsweep.imaging.readers import View
from earsweep.locating.locator import DECODED_SIZE, Detection, Locator
from earsweep.store.folder import Record
from earsweep.store.locations import LocationFolder

PART = 16  # photographs that are decoded, and saved, at once


@dataclass(frozen=True)
class Searched:
    """What one photograph holds. All is in the pixels of the whole file, even if a box was searched."""

    frame: Corners
    detections: list[Detection]


def _part(batch: Batch, samples: Samples, locator: Locator) -> Record:
    frames = [*map(box_corners, map(samples.box, batch.usable), batch.sizes)]
    found = locator(batch.pixels[View(DECODED_SIZE)], [*map(size_of, frames)]) if frames else []
    photographs = [
        (row, frame, [each._replace(x=each.x + frame[0], y=each.y + frame[1]) for each in own])
        for row, frame, own in zip(batch.usable, frames, found, strict=True)
    ]
    return {"photographs": photographs, "unusable": [*batch.unusable.items()]}


def search(
    samples: Samples, locator: Locator, reader: Reader, folder: LocationFolder
) -> tuple[Mapping[int, Searched], dict[int, str], int]:
    """Return each usable row's detections, why the others are unusable, and how many rows were reused."""
    shares = split_rows(np.arange(len(samples)), PART)
    parts = [folder.find_part(number) for number in range(len(shares))]
    missing = [row for rows, part in zip(shares, parts, strict=True) if part is None for row in rows]
    with reader.progress.task("Locating", len(missing)) as advance:
        for batch in reader.stream(samples, missing, [View(DECODED_SIZE)]) if missing else ():
            number = batch.rows[0] // PART
            parts[number] = part = _part(batch, samples, locator)
            folder.save_part(number, part)
            advance(len(batch.rows))
    found = {
        row: Searched(tuple(frame), [*map(Detection._make, own)])
        for part in filter(None, parts)
        for row, frame, own in part["photographs"]
    }
    unusable = {row: reason for part in filter(None, parts) for row, reason in part["unusable"]}
    reader.check(samples, unusable)
    return found, unusable, len(samples) - len(missing)
