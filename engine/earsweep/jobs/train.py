"""`train`: a PaW-ViT from scratch, or a pretrained model fine-tuned, with CosFace."""

from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.jobs.results import Training, TrainResult
from earsweep.pipeline.preprocess import MASK_FOLDER
from earsweep.settings.training import TrainSettings
from earsweep.store.training import BEST
from earsweep.training.architectures import initial_network
from earsweep.training.data import TrainingData
from earsweep.training.runner import follow, repeats, train_one, training_device


def train(settings: TrainSettings, progress: Progress) -> TrainResult | None:
    """Train one network for each seed. Under `torchrun`, all processes but the first return None."""
    with training_device(settings.device) as (device, group):
        if group.rank:
            follow(device, group)
            return None
        watch = Stopwatch(device)
        network = initial_network(settings.arch, settings.size, settings.random_weights, 0)
        data = TrainingData(settings, network, device, settings.out / MASK_FOLDER, progress)
        trainings = []
        for each in repeats(settings):
            best = train_one(each, data, device, group, progress).record()["best"]
            trainings.append(Training(each.out / BEST, each.seed, best["epoch"], best["eer"], best["auc"]))
        group.broadcast(None)
    return TrainResult(settings.out, trainings, watch.seconds())
