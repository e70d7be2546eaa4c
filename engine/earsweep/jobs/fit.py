"""`fit`: an encoder from images, with or without their subjects."""

import logging
from dataclasses import replace

import torch

from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.paths import without_folders
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.encoder.card import card_text, fine_tuning_text
from earsweep.encoder.fitting import FitJob
from earsweep.encoder.folder import CARD, EncoderBundle, EncoderFolder
from earsweep.jobs.results import FitResult
from earsweep.settings.encoding import FitSettings
from earsweep.store.atomic import write_text

log = logging.getLogger(__name__)

_STORED = ("images", "subjects", "values", "held_out", "thresholds", "card", "fine_tuning")


def _better_encoder(
    job: FitJob, untrained: FitSettings, device: torch.device, watch: Stopwatch, progress: Progress
) -> EncoderBundle:
    """Fit on a network after and before its fine-tuning, and keep what does better on the held-out people."""
    encoder = job.run(watch, progress)
    if not (tuned := encoder.record["held_out"]):
        log.warning("With nobody held out, it is unknown whether fine-tuning beat the untrained network.")
        return encoder
    before = FitJob(untrained, device, job.trained_on).run(watch, progress).record["held_out"]
    outcome = {"auc": tuned["auc"], "untrained_auc": before["auc"], "kept": tuned["auc"] > before["auc"]}
    if not outcome["kept"]:
        log.warning("Fine-tuning %s.", fine_tuning_text(outcome))
        encoder = FitJob(untrained, device).run(watch, progress)  # on everyone, as `fit` makes it
    return replace(encoder, record=encoder.record | {"fine_tuning": outcome})


def fit(settings: FitSettings, progress: Progress, untrained: FitSettings | None = None) -> FitResult:
    """Fit an encoder and save it, unless the output folder already holds the same one.

    `untrained` gives the network before its fine-tuning. Its encoder is saved instead if it is no worse.
    """
    with use_device(settings.device) as device:
        watch, folder = Stopwatch(device), EncoderFolder(settings.out)
        with watch.stage("setup"):
            job = FitJob(settings, device)
        with folder.claim(without_folders(job.identity), settings.overwrite):
            if is_new := folder.valid_record() is None:
                folder.save(
                    _better_encoder(job, untrained, device, watch, progress)
                    if untrained
                    else job.run(watch, progress)
                )
            record = folder.record()
            if not untrained and record["fine_tuning"] and not record["fine_tuning"]["kept"]:
                raise EarsweepError(
                    f"{folder.path}: holds the untrained network's encoder, which did better than this "
                    "checkpoint's. Choose another --out, or add --overwrite."
                )
            if record["card"] and (is_new or not (folder.path / CARD).exists()):
                write_text(folder.path / CARD, card_text(record))
    stored = {key: record[key] for key in _STORED}
    skipped = list(job.samples.skipped)
    return FitResult(folder.path, record["fingerprint"], **stored, skipped=skipped, seconds=watch.seconds())
