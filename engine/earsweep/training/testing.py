"""Measure trained networks on a test set."""

from functools import partial
from pathlib import Path

import torch

from earsweep.allpairs.single_row import score_templates
from earsweep.core.progress import Progress
from earsweep.data.pairs import AllPairs
from earsweep.data.protocols import require_both_classes
from earsweep.data.samples import Samples
from earsweep.features.models import load_network
from earsweep.imaging.pixels import Pixels
from earsweep.pipeline.exclusions import require_few_skipped
from earsweep.pipeline.preprocess import Preprocessor
from earsweep.settings.training import TrainSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.training import BEST, TrainingFolder
from earsweep.training.loop import embeddings


class HeldOutSet:
    """One test set under one preprocessing. Its pixels are made when they are first needed."""

    def __init__(
        self, settings: TrainSettings, samples: Samples, device: torch.device, masks: Path, progress: Progress
    ) -> None:
        self._device = device
        self._progress = progress
        self._samples = samples
        self._max_skipped = settings.max_skipped
        self._pixels: dict[object, Pixels] = {}  # by input size and preprocessing
        require_both_classes(AllPairs(self._samples.subjects), "all-pairs", self._samples)
        self._make_preprocessor = partial(Preprocessor, settings, self._samples, device, masks)
        self._key = fingerprint([self._samples.fingerprint, self._make_preprocessor().identity.to_json()])

    def metrics(self, folder: TrainingFolder) -> dict[str, float]:
        """Return a training's AUC and EER on this set. Its record caches them for a resumed table."""
        tested = folder.record().get("tests", {})
        if self._key not in tested:
            network = load_network(str(folder.path / BEST), None, False)
            preprocessor = self._make_preprocessor(network.preprocessing)
            if (kind := fingerprint([network.size, preprocessor.identity.to_json()])) not in self._pixels:
                self._pixels[kind] = preprocessor.pixels(network.size, self._progress)
            pixels = self._pixels[kind]
            require_few_skipped(pixels.samples, self._max_skipped)
            templates = embeddings(network, pixels.values, self._device)
            curve = score_templates(templates, AllPairs(pixels.samples.subjects), self._device).roc
            tested[self._key] = {"auc": curve.auc, "eer": curve.eer, "images": len(templates)}
            with folder.locked():
                folder.update(tests=tested)
        return tested[self._key]
