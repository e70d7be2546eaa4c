"""`inspect`: what a set holds."""

from collections import Counter
from contextlib import nullcontext

import torch

from earsweep.core.progress import Progress
from earsweep.data.protocols import read_protocol
from earsweep.data.reading import read_data
from earsweep.imaging.pixels import Reader
from earsweep.jobs.results import Inspection
from earsweep.pipeline.inspection import count_two_sided, duplicates, spread, write_sheet
from earsweep.pipeline.preprocess import warn_of_problems
from earsweep.settings.sweeping import InspectSettings
from earsweep.store.atomic import claim_output


def inspect(settings: InspectSettings, progress: Progress) -> Inspection:
    """Read every image of a set, count its subjects and pairs, and find unusable and duplicate files."""
    sheet = settings.sheet
    with claim_output(sheet, settings.overwrite, ".jpg", ".png", ".jpeg") if sheet else nullcontext():
        listed = read_data(settings, labelled=None)
        unusable: dict[int, str] = {}
        reader = Reader("pillow", torch.device("cpu"), settings.strict, progress, settings.bit_depth)
        found = reader.survey(listed, unusable)
        samples = listed.without(unusable)
        warn_of_problems(samples.skipped, ())
        if sheet and len(samples):
            write_sheet(sheet, samples, reader)
    copies, across = duplicates(listed, {row: image.digest for row, image in found.items()})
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
        duplicates=copies,
        duplicates_across=across,
        columns=list(samples.columns),
        images_per_subject=spread(subjects.values()),
        width=spread([image.width for image in found.values()]),
        height=spread([image.height for image in found.values()]),
        sheet=sheet if len(samples) else None,
        two_sided_subjects=count_two_sided(samples),
    )
