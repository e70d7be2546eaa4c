"""The images of a training: aligned once, with some people held out for validation."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.reading import read_data
from earsweep.data.samples import Samples
from earsweep.features.network import Network
from earsweep.imaging.pixels import Pixels
from earsweep.pipeline.preprocess import Preprocessor
from earsweep.settings.training import TrainSettings
from earsweep.store.fingerprint import fingerprint

log = logging.getLogger(__name__)

MAX_VALIDATED = 4096  # images


@dataclass(frozen=True)
class TrainingSet:
    pixels: Tensor
    labels: Tensor  # classes
    validation_pixels: Tensor  # of people who are not trained on
    validation_subjects: np.ndarray


def _held_out(samples: Samples, share: float) -> np.ndarray:
    """Mark the validation people's images. They are the same for every seed, so repeats can be compared."""
    people, numbers = np.unique(samples.persons, return_inverse=True)
    count = max(2, round(share * len(people))) if share else 0
    is_held_out = np.isin(numbers, np.random.RandomState(0).permutation(len(people))[:count])
    subjects = samples.subjects[is_held_out]
    if share and (len(people) - count < 2 or len(np.unique(subjects)) == len(subjects)):
        log.warning("The set is too small to hold people out, so the last epoch counts as the best.")
        return np.zeros(len(samples), bool)
    return is_held_out


class TrainingData:
    """A training set under one preprocessing. Its images are aligned once, when they are first needed."""

    def __init__(
        self, settings: TrainSettings, network: Network, device: torch.device, masks: Path, progress: Progress
    ) -> None:
        self._settings = settings
        self._size = network.size
        self._progress = progress
        self.samples = read_data(settings)
        self.preprocessor = Preprocessor(settings, self.samples, device, masks, network.preprocessing)
        labels = [self.samples.persons, self.samples.columns.get("side")]
        self.identity = self.preprocessor.identity.to_json() | {
            "images_fingerprint": fingerprint([self.samples.fingerprint, *labels]),
            "decoder": settings.decoder,
            "validation": settings.validation,
        }

    @cached_property
    def pixels(self) -> Pixels:
        return self.preprocessor.pixels(self._size, self._progress)

    @cached_property
    def split(self) -> TrainingSet:
        samples, pixels = self.pixels.samples, self.pixels.values
        is_held_out = _held_out(samples, self._settings.validation)
        classes = samples.subjects
        if self.preprocessor.identity.orient == "none" and "side" in samples.columns:  # a class per side
            sides = [side[:1].lower() for side in samples.columns["side"]]
            pairs = list(zip(map(str, classes), sides, strict=True))
            classes = np.unique(pairs, axis=0, return_inverse=True)[1]
        names, labels = np.unique(classes[~is_held_out], return_inverse=True)
        if len(names) < 2:
            raise EarsweepError(f"{samples.source}: training needs usable images of two subjects at least.")
        rows = np.sort(np.random.RandomState(0).permutation(np.flatnonzero(is_held_out))[:MAX_VALIDATED])
        trained = pixels[np.flatnonzero(~is_held_out).tolist()]
        return TrainingSet(trained, torch.tensor(labels), pixels[rows.tolist()], samples.subjects[rows])
