"""`fit --from`: templates whose inner product is the weighted mean of the scores of a sweep's rows."""

from dataclasses import replace

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.norms import NORMS
from earsweep.core.timing import Stopwatch
from earsweep.encoder.graph import Branch
from earsweep.encoder.heads import CosineHead
from earsweep.encoder.projection import FeatureReader, Fitted, Projection, people_of_subjects
from earsweep.evaluation.thresholds import Fold
from earsweep.features.capture import TracedNetwork
from earsweep.features.network import Preprocessing
from earsweep.pipeline.exclusions import people_with
from earsweep.pipeline.inputs import chosen_network
from earsweep.pipeline.stored_settings import run_settings
from earsweep.settings.encoding import FitSettings
from earsweep.store.rows import Row, best_rows
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder


def _weighted_rows(settings: FitSettings) -> tuple[list[tuple[RunFolder, Row, float]], float | None]:
    """Return the run, row and weight of each row that `--from` names, and the offset if it names a fusion."""
    assert settings.from_
    fusion = FusionFolder(settings.from_)
    if fusion.find_record() is None:
        run = RunFolder(settings.from_)
        return [(run, row, 1.0) for row in best_rows([row for row, _ in run.all_rows()], settings.best)], None
    terms, offset = fusion.weights()
    parts = []
    for term in terms:
        run = RunFolder(term.run)
        if not (found := [row for row, _ in run.all_rows() if row.label == term.row]):
            cause = f"no longer fits its runs ({run.path} has no row {term.row})"
            raise EarsweepError(f"{fusion.path}: {cause}. Run `fuse` again.")
        parts.append((run, found[0], term.weight))
    return parts, offset


class CopiedProjection(Projection):
    """Copies the rows of a sweep or a fusion, so that its templates reproduce their scores."""

    measured_on = "a sample of these images"

    def __init__(self, settings: FitSettings) -> None:
        if settings.size or settings.layers:
            raise EarsweepError("--from brings its own layers and sizes. Leave out --layers and --size.")
        if settings.turn:
            raise EarsweepError(
                "--from gives a sweep's scores, and a sweep turns no image. Leave out --turn."
            )
        parts, offset = _weighted_rows(settings)
        for _, row, weight in parts:
            if row.norm not in NORMS or weight < 0:
                cause = "has a negative weight" if row.norm in NORMS else "is not scored by cosine"
                reason = f"{cause}, so no inner product of templates gives its scores"
                raise EarsweepError(f"{settings.from_}: {row.label} {reason}.")
        total = sum(weight for *_, weight in parts) or 1.0
        modules = [m for m in settings.model if not isinstance(m, str)]
        branches, preprocessings = [], []
        for run in {run.path.resolve(): run for run, _, _ in parts}.values():
            identity = run.identity()
            module = next((each for each in modules if type(each).__name__ == identity.model), None)
            network = chosen_network(run_settings(run, {"model": module, "weights": settings.weights}))
            model = TracedNetwork(network)
            if network.fingerprint() != identity.weights_fingerprint:
                raise EarsweepError(
                    f"{run.path}: the weights of {network.name} have changed since. Sweep it again."
                )
            heads = []
            for other, row, weight in parts:
                if other.path.resolve() == run.path.resolve():
                    heads.append(CosineHead.of(model.layer(row.layer), row.norm, weight / total, row.centre))
            branches.append(Branch(model, heads))
            named = {key: value for key, value in identity.to_json().items() if key in Preprocessing().named}
            preprocessings.append(replace(network.preprocessing or Preprocessing(), **named))
        if any(each.named != preprocessings[0].named for each in preprocessings):
            raise EarsweepError(
                f"{settings.from_}: its runs differ in --align or --orient, and an encoder has one of each."
            )
        self.branches = branches
        self.preprocessing = preprocessings[0]
        self.calibration = None if offset is None else {"scale": total, "offset": offset}

    def fit(self, features: FeatureReader, watch: Stopwatch) -> Fitted:
        """Nothing is learned but each row's mean, for centring and for quality."""
        with watch.stage("features"):
            rows, sample, rest = features.sample()
            total = sample.sum(0).double()
            count = len(rows)
            heads = features.graph.heads
            if rest and any(head.config["centred"] for head in heads):
                for usable, values in features.read(rest, "Reading the rest"):
                    total = total + values.sum(0)
                    count += len(usable)
            for head, mean in zip(heads, (total / count).float().split(features.widths), strict=True):
                head.fit(mean[None])
        samples = features.samples
        is_new = ~np.isin(samples.persons, [*people_with(samples, self.trained_on)])[rows]
        subjects = samples.subjects[rows][is_new]
        fold = Fold(features.finish(sample).numpy()[is_new], subjects, people_of_subjects(samples)[subjects])
        return Fitted([fold] if all(map(len, fold.scores())) else [], sample, {})
