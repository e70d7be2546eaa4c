"""`segment`: one model-labelled mask per image."""

from earsweep.core.device import use_device
from earsweep.core.progress import Progress
from earsweep.data.reading import read_data
from earsweep.imaging.pixels import Reader
from earsweep.jobs.results import PictureResult
from earsweep.locating.crop_check import is_checked, require_ear_crops
from earsweep.pipeline.masks import MaskWriter
from earsweep.pipeline.preprocess import warn_of_problems
from earsweep.settings.sweeping import SegmentSettings


def segment(settings: SegmentSettings, progress: Progress) -> PictureResult:
    """Write a mask for each image, and a contact sheet to check them by."""
    with use_device(settings.device) as device:
        reader = Reader(settings.decoder, device, settings.strict, progress, settings.bit_depth)
        samples = read_data(settings, labelled=False)
        if is_checked(settings):
            require_ear_crops(samples, settings.bit_depth)
        writer = MaskWriter(samples, settings.out, reader)
        writer.write(settings, settings.overwrite)
    warn_of_problems(writer.usable.skipped, writer.fallbacks)
    counts = len(writer.usable), writer.reused, list(writer.usable.skipped), writer.fallbacks
    seconds = writer.watch.seconds()
    return PictureResult(settings.out, "model-labelled masks", *counts, seconds, writer.hull_iou)
