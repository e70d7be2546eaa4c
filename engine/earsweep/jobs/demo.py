"""`demo`: the main job on synthetic ears."""

import logging
from dataclasses import replace

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.synthetic import write_ears
from earsweep.features.hub import WeightsUnavailable
from earsweep.jobs.results import Estimate, SweepResult
from earsweep.jobs.sweep import sweep
from earsweep.settings.sweeping import DemoSettings, SweepSettings
from earsweep.store.run import RunFolder

log = logging.getLogger(__name__)

SUBJECTS, SHOTS = 30, 6


def demo(settings: DemoSettings, progress: Progress) -> SweepResult | Estimate:
    """Draw a small set of synthetic ears, and sweep ResNet-18 over it."""
    ears = settings.out / "synthetic-ears"
    run = RunFolder(settings.out)
    # An earlier demo is replaced, but never a real run.
    if run.find_record() is not None and not ears.is_dir():
        raise EarsweepError(f"{settings.out}: holds a run that is not the demo's. Choose another --out.")
    job = SweepSettings(
        data=write_ears(ears, SUBJECTS, SHOTS),
        model="resnet18.a1_in1k",
        size=112,
        orient="none",  # the drawn ears all face one way
        out=settings.out,
        overwrite=run.find_record() is not None,
        device=settings.device,
        random_weights=settings.random_weights,
    )
    log.info("Sweeping %s over %d drawn ears of %d subjects.", job.model, SUBJECTS * SHOTS, SUBJECTS)
    try:
        return sweep(job, progress)
    except WeightsUnavailable:
        log.warning("The pretrained weights cannot be downloaded, so the demo uses random weights.")
        return sweep(replace(job, random_weights=True), progress)
