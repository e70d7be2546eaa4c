"""`calibrate`: thresholds that are measured on a site's own labelled templates."""

import logging
from dataclasses import replace

from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.evaluation.intervals import MIN_PEOPLE
from earsweep.evaluation.rates import THRESHOLD_FMRS
from earsweep.gallery.calibration import measure_thresholds
from earsweep.gallery.lookup import GallerySize, fmr_threshold, fpir_threshold
from earsweep.jobs.results import Calibration
from earsweep.pipeline.templates import for_measuring, load_templates
from earsweep.settings.encoding import CalibrateSettings
from earsweep.store.atomic import claim_output
from earsweep.store.calibration import write_calibration

log = logging.getLogger(__name__)

SHOWN_FPIRS = (1e-1, 1e-2)


def calibrate(settings: CalibrateSettings, progress: Progress) -> Calibration:
    """Measure the thresholds for each FMR, and for each FPIR in galleries of each size, and write them."""
    with claim_output(settings.out, settings.overwrite, ".json"):
        (templates,) = for_measuring(settings, load_templates(settings.templates, labels=settings.labels))
        if templates.file.about.get("pooled"):
            raise EarsweepError(f"{settings.templates}: is pooled. Give the templates of single images.")
        if (people := len(set(templates.samples.persons))) < MIN_PEOPLE:
            cause = f"{people} people are too few to calibrate on"
            raise EarsweepError(f"{settings.templates}: {cause}. Give templates of a hundred or so.")
        with use_device(settings.device) as device:
            asked = [rate for rate in (settings.fmr, settings.fpir) if rate]
            file = measure_thresholds(templates, asked, device, progress)
        write_calibration(settings.out, replace(file, training_included=templates.training.included))

    size = GallerySize(settings.gallery_size or file.subjects - 1, 1)
    fmrs = [settings.fmr] if settings.fmr else map(float, THRESHOLD_FMRS)
    fpirs = [settings.fpir] if settings.fpir else SHOWN_FPIRS
    fmr = {f"{rate:g}": fmr_threshold(file, rate, size) for rate in fmrs}
    fpir = {f"{rate:g}": fpir_threshold(file, rate, size) for rate in fpirs}
    for name, found in (("FMR", fmr), ("FPIR", fpir)):
        if missing := [rate for rate, threshold in found.items() if threshold is None]:
            text = "%s images of %s people are too few for an %s of %s."
            log.warning(text, f"{file.images:,}", f"{file.people:,}", name, " or ".join(missing))
    about = templates.file.encoder, file.images, file.subjects, file.people
    return Calibration(settings.out, *about, fmr, fpir, size.subjects, templates.training)
