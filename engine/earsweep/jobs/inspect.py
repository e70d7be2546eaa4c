"""`inspect`: what a set holds."""

import torch

from earsweep.core.progress import Progress
from earsweep.data.protocols import read_protocol
from earsweep.data.reading import read_samples
from earsweep.imaging.pixels import Reader
from earsweep.jobs.results import Inspection
from earsweep.jobs.settings.sweeping import InspectSettings


def inspect(settings: InspectSettings, progress: Progress) -> Inspection:
    listed = read_samples(settings.data).where(settings.where, settings.min_sessions)
    samples, duplicates = Reader("pillow", torch.device("cpu"), settings.strict, progress).check(listed)
    protocol = read_protocol(settings.protocol, samples)
    return Inspection(
        layout=samples.layout,
        images=len(samples),
        subjects=len(set(samples.columns["subject"])),
        genuine=protocol.count(True),
        impostor=protocol.count(False),
        skipped=list(samples.skipped),
        duplicates=duplicates,
    )
