"""Train a landmark network into its folder: resume, epochs, validation and checkpoints."""

import logging
import math
from dataclasses import asdict, fields

import torch

from earsweep.alignment.landmark_net import LandmarkNet
from earsweep.core.device import provenance
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.reading import read_data
from earsweep.features.weights import read_tensors
from earsweep.imaging.pixels import Reader
from earsweep.pipeline.exclusions import require_few_skipped
from earsweep.pipeline.preprocess import warn_of_problems
from earsweep.settings.training import TrainSettings
from earsweep.store.folder import Record
from earsweep.store.training import BEST, LAST, LandmarkFolder
from earsweep.training.landmark_data import LandmarkSource
from earsweep.training.landmarks import LandmarkSchedule, LandmarkTrainer, landmark_errors

log = logging.getLogger(__name__)


def train_landmarks(settings: TrainSettings, device: torch.device, progress: Progress) -> Record:
    """Train into `settings.out`, unless it is finished there. Return the folder's record."""
    folder, samples = LandmarkFolder(settings.out), read_data(settings, labelled=False)
    samples.require_own_images()
    source = LandmarkSource(settings, samples, device)
    given = {entry.name: getattr(settings, entry.name) for entry in fields(LandmarkSchedule)}
    schedule = LandmarkSchedule(**{name: value for name, value in given.items() if value is not None})
    identity = {name: getattr(settings, name) for name in ("validation", "random_weights", "bit_depth")}
    identity |= {"images_fingerprint": samples.fingerprint, "landmarks_fingerprint": source.fingerprint}
    identity |= asdict(schedule)
    if folder.resumed_record(identity, settings.overwrite).get("complete") and (folder.path / BEST).exists():
        return folder.record()
    data = source.read(Reader(settings.decoder, device, settings.strict, progress, settings.bit_depth))
    warn_of_problems(data.samples.skipped, ())
    require_few_skipped(data.samples, settings.max_skipped)
    test = data.held_out(settings.validation, schedule.seed)
    torch.manual_seed(schedule.seed)
    net = LandmarkNet(data.points.shape[1], pretrained=not settings.random_weights)
    trainer = LandmarkTrainer(net, data.pixels[~test], torch.from_numpy(data.points[~test]), schedule, device)
    with folder.claim(identity, settings.overwrite):
        folder.save_list("skipped", data.samples.skipped)
        last = read_tensors(folder.path / LAST) if (folder.path / LAST).exists() else {}
        if history := last.get("history", []):
            net.load_state_dict(last["weights"])
            trainer.optimiser.load_state_dict(last["optimiser"])
            log.info("Resuming after epoch %d.", len(history))
        with progress.task("Training", (schedule.epochs - len(history)) * trainer.steps) as advance:
            for number in range(len(history), schedule.epochs):
                if not math.isfinite(loss := trainer.epoch(number, advance)):
                    cause = f"the loss turned NaN in epoch {number + 1}"
                    raise EarsweepError(f"{folder.path}: {cause}. Train again with a lower --learning-rate.")
                errors = landmark_errors(net, data.pixels[test], data.points[test], data.sizes[test], device)
                history.append({"epoch": number + 1, "loss": loss, **errors})
                net.save(folder.path / LAST, optimiser=trainer.optimiser.state_dict(), history=history)
        net.save(folder.path / BEST)
        counts = {"points": net.points, "images": int((~test).sum()), "held_out": int(test.sum())}
        folder.update(
            settings=settings.plain(), **counts, history=history, **provenance(device), complete=True
        )
    return folder.record()
