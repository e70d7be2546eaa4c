"""The images of a training: aligned once, with some people held out for validation."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.reading import read_data
from earsweep.data.samples import Samples
from earsweep.features.network import Network, Preprocessing
from earsweep.imaging.pixels import Pixels
from earsweep.pipeline.exclusions import people_with, require_few_skipped
from earsweep.pipeline.preprocess import Preprocessor
from earsweep.settings.training import RecipeSettings, TrainSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.training import FINE_TUNE

log = logging.getLogger(__name__)

MAX_VALIDATED = 4096  # images


@dataclass(frozen=True)
class TrainingSet:
    pixels: Tensor
    labels: Tensor  # classes
    validation_pixels: Tensor  # of people who are not trained on
    validation_subjects: np.ndarray
    digests: frozenset[str]  # of the images that are trained on


def _held_out(samples: Samples, share: float, seen: Collection[str]) -> np.ndarray:
    """Mark the validation people's images. They are the same for every seed, so repeats can be compared.

    None of them has an image among those `seen` in an earlier training of the network.
    """
    people, numbers = np.unique(samples.persons, return_inverse=True)
    count = max(2, round(share * len(people))) if share else 0
    order = np.random.RandomState(0).permutation(len(people))
    chosen = order[~np.isin(people[order], [*people_with(samples, seen)])][:count]
    is_held_out = np.isin(numbers, chosen)
    subjects = samples.subjects[is_held_out]
    if share and (
        min(len(chosen), len(people) - len(chosen)) < 2 or len(np.unique(subjects)) == len(subjects)
    ):
        log.warning("Too few new people can be held out, so the last epoch counts as the best.")
        return np.zeros(len(samples), bool)
    return is_held_out


def _without_numbers(samples: Samples, numbers: str) -> Samples:
    """Apply `--leave-out` to the number that each subject's name ends in."""
    first, last = map(int, numbers.split("-"))
    found = [re.search(r"\d{1,18}$", subject) for subject in samples.columns["subject"]]
    rows = [row for row, number in enumerate(found) if not (number and first <= int(number[0]) <= last)]
    if not rows:
        cause = f"--leave-out {numbers} leaves no subject"
        raise EarsweepError(
            f"{samples.source}: {cause}. If it is meant for another set, give --leave-out 0-0."
        )
    log.info("Leaving out %d images of the subjects %s.", len(samples) - len(rows), numbers)
    return samples.only(rows)


def read_training_samples(settings: RecipeSettings) -> Samples:
    samples = read_data(settings)
    return _without_numbers(samples, settings.leave_out) if settings.leave_out else samples


class TrainingData:
    """A training set under one preprocessing. Its images are aligned once, when they are first needed."""

    def __init__(
        self, settings: TrainSettings, network: Network, device: torch.device, masks: Path, progress: Progress
    ) -> None:
        self._max_skipped, self._validation = settings.max_skipped, settings.validation
        self.size = network.size
        self.trained_on = network.training.images  # before this training
        self._progress = progress
        self.samples = read_training_samples(settings)
        self._mirrors = "mirror" in (settings.augment or ())
        trained = network.preprocessing
        if settings.recipe == FINE_TUNE and not settings.orient and (not trained or trained.orient == "none"):
            # Unlike in a sweep, a one-sided set counts as oriented: its mirror images are new classes.
            orient = "labels" if all(self.samples.columns.get("side", [""])) else "auto"
            if trained:
                trained = replace(trained, orient=orient)
            else:
                settings = replace(settings, orient=orient)
        self.preprocessor = Preprocessor(settings, self.samples, device, masks, trained)
        labels = [self.samples.persons, self.samples.columns.get("side")]
        self.identity = self.preprocessor.identity.to_json() | {
            "images_fingerprint": fingerprint([self.samples.fingerprint, *labels]),
            "decoder": settings.decoder,
            "validation": settings.validation,
        }

    @property
    def is_oriented(self) -> bool:
        return self.preprocessor.identity.orient != "none"

    @property
    def preprocessing(self) -> Preprocessing:
        """What a checkpoint stores. Summed with its mirror image, an image needs no orienting."""
        used = self.preprocessor.preprocessing
        return replace(used, orient="none", axis=None, margin=0.0) if self._mirrors else used

    @cached_property
    def pixels(self) -> Pixels:
        pixels = self.preprocessor.pixels(self.size, self._progress)
        require_few_skipped(pixels.samples, self._max_skipped)
        return pixels

    @cached_property
    def split(self) -> TrainingSet:
        samples, pixels = self.pixels.samples, self.pixels.values
        is_held_out = _held_out(samples, self._validation, self.trained_on)
        classes = samples.subjects
        if not (self.is_oriented or self._mirrors) and "side" in samples.columns:  # a class per side
            sides = [side[:1].lower() for side in samples.columns["side"]]
            pairs = list(zip(map(str, classes), sides, strict=True))
            classes = np.unique(pairs, axis=0, return_inverse=True)[1]
        names, labels = np.unique(classes[~is_held_out], return_inverse=True)
        if len(names) < 2:
            raise EarsweepError(f"{samples.source}: training needs usable images of two subjects at least.")
        rows = np.sort(np.random.RandomState(0).permutation(np.flatnonzero(is_held_out))[:MAX_VALIDATED])
        trained = pixels[np.flatnonzero(~is_held_out).tolist()]
        digests = frozenset(self.samples.digests[path] for path in compress(samples.paths, ~is_held_out))
        validation = pixels[rows.tolist()], samples.subjects[rows]
        return TrainingSet(trained, torch.tensor(labels), *validation, digests)
