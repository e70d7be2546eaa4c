"""What `inspect` finds out about a set: copies, the spread of sizes, and a sheet of some subjects."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from earsweep.alignment.sheets import subject_sheet
from earsweep.core.progress import Progress
from earsweep.data.samples import Samples, evenly_spaced, split_tag
from earsweep.imaging.pixels import Reader
from earsweep.store.atomic import atomic_write

SHEET_SUBJECTS, SHEET_IMAGES, SHEET_SIZE = 20, 10, 80


def spread(values: Collection[int]) -> dict[str, int]:
    """Return the least, the median and the most of some counts, which are 0 if there are none."""
    ends = np.quantile([*values] or [0], [0, 0.5, 1], method="lower").tolist()
    return dict(zip(("least", "median", "most"), ends, strict=True))


def duplicates(samples: Samples, digests: Mapping[int, object]) -> tuple[list[list[str]], list[list[str]]]:
    """Group the paths of rows with one digest. Return all groups, and those that span several subjects."""
    by_digest = defaultdict(list)
    for row, digest in digests.items():
        by_digest[digest].append(row)
    photos = [split_tag(path)[0] for path in samples.paths]  # two eyes of one photo are no duplicates
    groups = [rows for rows in by_digest.values() if len({photos[row] for row in rows}) > 1]
    paths = [[samples.paths[row] for row in rows] for rows in groups]
    return paths, [own for own, rows in zip(paths, groups, strict=True) if np.ptp(samples.subjects[rows])]


def count_two_sided(samples: Samples) -> int:
    """Count the subjects that have both left and right images."""
    sides = defaultdict(set)
    for subject, side in zip(samples.columns["subject"], samples.columns.get("side", ()), strict=False):
        sides[subject].add(side[:1].lower())
    return sum({"l", "r"} <= own for own in sides.values())


def _sheet_rows(samples: Samples, reader: Reader) -> dict[str, np.ndarray]:
    if not samples.has_subjects:  # then any images fill the rows
        some = samples.take(evenly_spaced(len(samples), SHEET_SUBJECTS * SHEET_IMAGES))
        pixels = reader.decode(some, SHEET_SIZE)
        return {str(number + 1): row.numpy() for number, row in enumerate(pixels.values.split(SHEET_IMAGES))}
    rows = {}
    for subject in evenly_spaced(samples.subjects.max() + 1, SHEET_SUBJECTS):
        own = np.flatnonzero(samples.subjects == subject)
        some = samples.take(own[evenly_spaced(len(own), SHEET_IMAGES)].tolist())
        rows[some.columns["subject"][0]] = reader.decode(some, SHEET_SIZE).values.numpy()
    return rows


def write_sheet(path: Path, samples: Samples, reader: Reader) -> None:
    """Write a picture with a row of images for each of some subjects."""
    picture = subject_sheet(_sheet_rows(samples, replace(reader, strict=False, progress=Progress())))
    with atomic_write(path) as file:
        picture.save(file, "PNG" if path.suffix.lower() == ".png" else "JPEG", quality=90)
