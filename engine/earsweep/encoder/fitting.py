"""Fit an encoder: choose its projection, read the features, and describe the result."""

from dataclasses import replace
from pathlib import Path

import torch

from earsweep.core.device import peak_memory, provenance
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import AllPairs
from earsweep.data.protocols import require_both_classes
from earsweep.data.reading import read_data
from earsweep.data.samples import Samples
from earsweep.encoder.card import measure_costs
from earsweep.encoder.copied import CopiedProjection
from earsweep.encoder.folder import EncoderBundle, set_fingerprint
from earsweep.encoder.graph import EncoderGraph
from earsweep.encoder.learned import LearnedProjection
from earsweep.encoder.projection import FeatureReader, Fitted, Projection
from earsweep.encoder.unlabelled import UnlabelledProjection
from earsweep.evaluation.accept_rates import accept_rates
from earsweep.evaluation.thresholds import held_out_metrics, thresholds
from earsweep.imaging.pixels import require_usable
from earsweep.locating.crop_check import are_ear_crops
from earsweep.pipeline.exclusions import require_few_skipped
from earsweep.pipeline.preprocess import MASK_FOLDER, Preprocessor, warn_of_problems
from earsweep.settings.encoding import FitSettings
from earsweep.store.folder import Record


class FitJob:
    """One `fit` job: its samples, its networks, and the `identity` of the encoder that they give."""

    def __init__(
        self, settings: FitSettings, device: torch.device, seen: frozenset[str] = frozenset()
    ) -> None:
        """People with an image among the digests `seen` are only fitted on, and not held out."""
        self._device = device
        self._max_skipped = settings.max_skipped
        self.samples = samples = require_usable(read_data(settings, labelled=None), {}, settings.strict)
        if samples.has_subjects:
            require_both_classes(AllPairs(samples.subjects), "all-pairs", samples)
        learned = LearnedProjection if samples.has_subjects else UnlabelledProjection
        projection = CopiedProjection(settings) if settings.from_ else learned(settings, seen)
        self._projection, self.trained_on = projection, projection.trained_on
        if projection.preprocessing is None:
            settings = replace(settings, orient=settings.orient or "auto")
        masks = Path(f"{settings.out.resolve()}{MASK_FOLDER}")  # beside the encoder, since they name subjects
        self._preprocessor = Preprocessor(settings, samples, device, masks, projection.preprocessing)
        self._preprocessor.reader.require_depth(samples)
        self._graph = graph = EncoderGraph(projection.branches).eval()
        self.identity = {
            "models": [branch.model.identity.to_json() for branch in graph.branches],
            "layers": [head.config for head in graph.heads],
            "turn": [branch.turn for branch in graph.branches if branch.turn] or None,
            "images_fingerprint": set_fingerprint(samples),
            **{name: getattr(settings, name) for name in ("values", "seed", "decoder")},
            **self._preprocessor.identity.to_json(),
        }

    def run(self, watch: Stopwatch, progress: Progress) -> EncoderBundle:
        """Fit the encoder. Afterwards, `samples` lists as skipped the images that could not be read."""
        samples, preprocessor, device = self.samples, self._preprocessor, self._device
        with watch.stage("orient"):
            preprocessor.learn_orientation(progress)
        orienter = preprocessor.orienter() if preprocessor.identity.orient == "auto" else None
        features = FeatureReader(samples, self._graph.to(device), preprocessor, device, progress)
        fitted = self._projection.fit(features, watch)
        self.samples = usable = samples.without(features.unusable)
        warn_of_problems(usable.skipped, [*features.fallbacks.items()])
        if samples.has_subjects:
            require_few_skipped(usable, self._max_skipped)
        card = measure_costs(self._graph, orienter, device)
        record = _describe(self._projection, fitted, usable)
        record |= {"card": card, **provenance(device), "peak_memory": peak_memory(device)}
        may_be_ears = preprocessor.identity.align != "eye" and not self._graph.has_random_weights
        record["ear_crops"] = may_be_ears and are_ear_crops(usable, preprocessor.reader.bit_depth)
        return EncoderBundle(self._graph, preprocessor.preprocessing, orienter, record)


def _describe(projection: Projection, fitted: Fitted, usable: Samples) -> Record:
    """The entries of `encoder.json` that say what the encoder was fitted on, and how well it does."""
    scores, held_out = [fold.scores() for fold in fitted.folds], None
    if scores:
        rates = accept_rates(fitted.folds)
        held_out = {"on": projection.measured_on, **held_out_metrics(scores), "accept_rates": rates}
    return {
        "values": fitted.templates.shape[1],
        "int8_scale": 127 / min(1.0, 1.25 * fitted.templates.abs().max().item() or 1.0),
        "thresholds": thresholds(scores) if usable.has_subjects else {},
        "held_out": held_out,
        "calibration": projection.calibration,
        "images": len(usable),
        "subjects": len(set(usable.columns["subject"]) - {""}),
        "images_skipped": len(usable.skipped),
        "trained_on": " ".join(sorted(projection.trained_on | fitted.learned)),
        **fitted.record,
    }
