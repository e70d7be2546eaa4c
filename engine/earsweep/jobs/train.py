"""`train`: a pretrained model fine-tuned, or a PaW-ViT from scratch, with CosFace; or a landmark network."""

from dataclasses import replace
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.jobs.fit import fit
from earsweep.jobs.results import LandmarkResult, Training, TrainResult
from earsweep.pipeline.preprocess import MASK_FOLDER
from earsweep.settings.encoding import FitSettings
from earsweep.settings.shared import BACKBONE
from earsweep.settings.training import TrainSettings
from earsweep.store.training import BEST, ENCODER
from earsweep.training.architectures import from_scratch, tunes_default_network
from earsweep.training.data import TrainingData
from earsweep.training.landmark_runner import train_landmarks
from earsweep.training.recipes import apply_recipe
from earsweep.training.runner import repeats, train_one, training_device


def _same_images(settings: TrainSettings, data: TrainingData, progress: Progress) -> TrainSettings:
    """Return settings that give `fit` the subjects of the training, and the masks that it made."""
    if settings.leave_out:
        kept = [("subject", name) for name in dict.fromkeys(data.samples.columns["subject"])]
        others = [condition for condition in settings.where if condition[0] != "subject"]
        settings = replace(settings, where=(*kept, *others), expect=())
    return data.preprocessor.for_workers(settings, progress)


def _encoder_settings(settings: TrainSettings, out: Path) -> FitSettings:
    """Fit on the same data, with the checkpoint's own size and orientation."""
    model = (str(out / BEST),)
    return FitSettings.taken_from(
        settings, model=model, out=out / ENCODER, size=None, weights=None, orient=None
    )


def _untrained_settings(settings: TrainSettings, given: TrainSettings) -> FitSettings | None:
    """Fit on the network that the training started from, if it was pretrained.

    `given` are the settings before the recipe. The default network gets the default size of `fit`.
    """
    if from_scratch(settings.arch) or (settings.random_weights and not settings.weights):
        return None
    if tunes_default_network(settings) and settings.arch.endswith(BACKBONE):
        return FitSettings.taken_from(settings, size=given.size)
    return FitSettings.taken_from(settings, model=(settings.arch,))


def train(settings: TrainSettings, progress: Progress) -> TrainResult | LandmarkResult | None:
    """Train one network for each seed. Under `torchrun`, all processes but the first return None."""
    with training_device(settings.device) as (device, group):
        if group.rank:
            return None
        watch = Stopwatch(device)
        if settings.task == "landmarks":
            if group.size > 1:
                raise EarsweepError("--task landmarks trains in one process. Start it without torchrun.")
            record = train_landmarks(settings, device, progress)
            counts = {name: record[name] for name in ("points", "images", "held_out")}
            errors = {name: record["history"][-1][name] for name in ("error", "iou")}
            return LandmarkResult(
                settings.out, settings.out / BEST, **counts, **errors, seconds=watch.seconds()
            )
        given = settings
        settings, network = apply_recipe(given)
        data = TrainingData(settings, network, device, settings.out / MASK_FOLDER, progress)
        trained = [(each, train_one(each, data, device, group, progress)) for each in repeats(settings)]
        settings = _same_images(settings, data, progress) if settings.fit else settings
    trainings = []
    untrained = _untrained_settings(settings, given)
    for each, folder in trained:
        best = folder.record()["best"]
        encoder = fit(_encoder_settings(settings, each.out), progress, untrained) if settings.fit else None
        trainings.append(
            Training(each.out / BEST, each.seed, best["epoch"], best["eer"], best["auc"], encoder)
        )
    return TrainResult(settings.out, trainings, watch.seconds())
