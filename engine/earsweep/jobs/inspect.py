"""`inspect`: what a set holds."""

from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from earsweep.alignment.sheets import subject_sheet
from earsweep.core.progress import Progress
from earsweep.data.protocols import read_protocol
from earsweep.data.reading import read_data
from earsweep.data.samples import Samples, evenly_spaced, split_eye
from earsweep.imaging.pixels import Reader
from earsweep.jobs.results import Inspection
from earsweep.pipeline.preprocess import warn_of_problems
from earsweep.settings.sweeping import InspectSettings
from earsweep.store.atomic import atomic_write, claim_output

SHEET_SUBJECTS, SHEET_IMAGES, SHEET_SIZE = 20, 10, 80


def _spread(values: Collection[int]) -> dict[str, int]:
    ends = np.quantile([*values] or [0], [0, 0.5, 1], method="lower").tolist()
    return dict(zip(("least", "median", "most"), ends, strict=True))


def _sheet_rows(samples: Samples, reader: Reader) -> dict[str, np.ndarray]:
    if not samples.has_subjects:  # then any images fill the rows
        pixels = reader.decode(
            samples.take(evenly_spaced(len(samples), SHEET_SUBJECTS * SHEET_IMAGES)), SHEET_SIZE
        )
        return {str(number + 1): row.numpy() for number, row in enumerate(pixels.values.split(SHEET_IMAGES))}
    rows = {}
    for subject in evenly_spaced(samples.subjects.max() + 1, SHEET_SUBJECTS):
        own = np.flatnonzero(samples.subjects == subject)
        some = samples.take(own[evenly_spaced(len(own), SHEET_IMAGES)].tolist())
        rows[some.columns["subject"][0]] = reader.decode(some, SHEET_SIZE).values.numpy()
    return rows


def _count_two_sided(samples: Samples) -> int:
    """Count the subjects that have both left and right images."""
    sides = defaultdict(set)
    for subject, side in zip(samples.columns["subject"], samples.columns.get("side", ()), strict=False):
        sides[subject].add(side[:1].lower())
    return sum({"l", "r"} <= own for own in sides.values())


def inspect(settings: InspectSettings, progress: Progress) -> Inspection:
    """Read every image of a set, count its subjects and pairs, and find unusable and duplicate files."""
    sheet = settings.sheet
    with claim_output(sheet, settings.overwrite, ".jpg", ".png", ".jpeg") if sheet else nullcontext():
        return _inspect(settings, progress)


def _inspect(settings: InspectSettings, progress: Progress) -> Inspection:
    sheet = settings.sheet
    listed = read_data(settings, labelled=None)
    unusable: dict[int, str] = {}
    reader = Reader("pillow", torch.device("cpu"), settings.strict, progress, settings.bit_depth)
    found = reader.survey(listed, unusable)
    samples = listed.without(unusable)
    warn_of_problems(samples.skipped, ())
    by_digest = defaultdict(list)
    for row, image in found.items():
        by_digest[image.digest].append(row)
    photos = [split_eye(path)[0] for path in listed.paths]  # two eyes of one photo are no duplicates
    groups = [rows for rows in by_digest.values() if len({photos[row] for row in rows}) > 1]
    across = [rows for rows in groups if np.ptp(listed.subjects[rows])]
    if sheet and len(samples):
        with atomic_write(sheet) as file:
            picture = subject_sheet(_sheet_rows(samples, replace(reader, strict=False, progress=Progress())))
            picture.save(file, "PNG" if sheet.suffix.lower() == ".png" else "JPEG", quality=90)
    subjects, pairs = Counter(filter(None, samples.columns["subject"])), (0, 0)
    if listed.has_subjects:
        protocol = read_protocol(settings.protocol, samples, settings.same, settings.different)
        pairs = protocol.count(True), protocol.count(False)
    return Inspection(
        layout=samples.layout,
        images=len(samples),
        subjects=len(subjects),
        genuine=pairs[0],
        impostor=pairs[1],
        skipped=list(samples.skipped),
        duplicates=[[listed.paths[row] for row in rows] for rows in groups],
        duplicates_across=[[listed.paths[row] for row in rows] for rows in across],
        columns=list(samples.columns),
        images_per_subject=_spread(subjects.values()),
        width=_spread([image.width for image in found.values()]),
        height=_spread([image.height for image in found.values()]),
        sheet=sheet if len(samples) else None,
        two_sided_subjects=_count_two_sided(samples),
    )
