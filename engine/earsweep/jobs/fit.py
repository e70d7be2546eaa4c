"""`fit`: an encoder from images, with or without their subjects."""

from earsweep.core.device import use_device
from earsweep.core.paths import without_folders
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.encoder.card import card_text
from earsweep.encoder.fitting import FitJob
from earsweep.encoder.folder import CARD, EncoderFolder
from earsweep.jobs.results import FitResult
from earsweep.settings.encoding import FitSettings
from earsweep.store.atomic import write_text


def fit(settings: FitSettings, progress: Progress) -> FitResult:
    """Fit an encoder and save it, unless the output folder already holds the same one."""
    with use_device(settings.device) as device:
        watch, folder = Stopwatch(device), EncoderFolder(settings.out)
        with watch.stage("setup"):
            job = FitJob(settings, device)
        with folder.claim(without_folders(job.identity), settings.overwrite):
            if is_new := folder.valid_record() is None:
                folder.save(job.run(watch, progress))
            record = folder.record()
            if record["card"] and (is_new or not (folder.path / CARD).exists()):
                write_text(folder.path / CARD, card_text(record))
    stored = {key: record[key] for key in ("images", "subjects", "values", "held_out", "thresholds", "card")}
    skipped = list(job.samples.skipped)
    return FitResult(folder.path, record["fingerprint"], **stored, skipped=skipped, seconds=watch.seconds())
