"""`fit --from`: templates whose inner product is the weighted mean of the scores of a sweep's rows."""

import json
from dataclasses import replace
from typing import Any

from earsweep.core.errors import EarsweepError, first_line
from earsweep.core.timing import Stopwatch
from earsweep.encoder.graph import Branch
from earsweep.encoder.heads import CosineHead
from earsweep.encoder.projection import FeatureReader, Fitted, Projection
from earsweep.evaluation.thresholds import pair_scores
from earsweep.features.capture import TracedNetwork
from earsweep.features.network import Preprocessing
from earsweep.pipeline.inputs import chosen_network
from earsweep.scoring.norms import NORMS
from earsweep.settings.encoding import FitSettings
from earsweep.store.rows import Row, best_rows
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder
from earsweep.sweeping.rescore import run_settings


def _weighted_rows(settings: FitSettings) -> tuple[list[tuple[RunFolder, Row, float]], float | None]:
    """The rows with their runs and weights, and a fusion's offset."""
    assert settings.from_
    if FusionFolder(settings.from_).find_record() is None:
        run = RunFolder(settings.from_)
        return [(run, row, 1.0) for row in best_rows([row for row, _ in run.all_rows()], settings.best)], None
    try:
        saved = json.loads((settings.from_ / "weights.json").read_bytes())
        runs = [RunFolder(settings.from_ / part["run"]) for part in saved["rows"]]
        rows = [
            next(r for r, _ in run.all_rows() if r.label == p["row"])
            for run, p in zip(runs, saved["rows"], strict=True)
        ]
        return list(zip(runs, rows, (part["weight"] for part in saved["rows"]), strict=True)), saved["offset"]
    except (ValueError, KeyError, StopIteration) as error:
        raise EarsweepError(
            f"{settings.from_}: no longer fits its runs ({first_line(error)}). Run `fuse` again."
        ) from error


class CopiedProjection(Projection):
    measured_on = "a sample of these images"

    def __init__(self, settings: FitSettings) -> None:
        if settings.size or settings.layers:
            raise EarsweepError("--from brings its own layers and sizes. Leave out --layers and --size.")
        parts, offset = _weighted_rows(settings)
        for _, row, weight in parts:
            if row.norm not in NORMS or weight < 0:
                cause = "has a negative weight" if row.norm in NORMS else "is not scored by cosine"
                raise EarsweepError(
                    f"{settings.from_}: {row.label} {cause}, so no inner product of templates gives its scores."
                )
        total, modules = (
            sum(weight for *_, weight in parts) or 1.0,
            [m for m in settings.model if not isinstance(m, str)],
        )
        branches, preprocessings = [], []
        for run in {run.path.resolve(): run for run, _, _ in parts}.values():
            made = run.identity()
            own: Any = next((module for module in modules if type(module).__name__ == made.model), None)
            model = TracedNetwork(network := chosen_network(run_settings(run, {"model": own})))
            if network.fingerprint() != made.weights_fingerprint:
                raise EarsweepError(
                    f"{run.path}: the weights of {network.name} have changed since. Sweep it again."
                )
            heads = [
                CosineHead(
                    model.layer(row.layer),
                    {"kind": "normed", "norm": row.norm, "share": weight / total, "centred": row.centre},
                    {},
                )
                for other, row, weight in parts
                if other.path.resolve() == run.path.resolve()
            ]
            branches.append(Branch(model, heads))
            named = {name: value for name, value in made.to_json().items() if name in Preprocessing().named}
            preprocessings.append(replace(network.preprocessing or Preprocessing(), **named))
        if any(each.named != preprocessings[0].named for each in preprocessings):
            raise EarsweepError(
                f"{settings.from_}: its runs differ in --align or --orient, and an encoder has one of each."
            )
        self.branches = branches
        self.preprocessing = preprocessings[0]
        self.calibration = None if offset is None else {"scale": total, "offset": offset}

    def fit(self, features: FeatureReader, watch: Stopwatch) -> Fitted:
        """Nothing is learned but the mean of a centred row."""
        with watch.stage("features"):
            rows, held, rest = features.sample()
            total, count, heads = held.sum(0).double(), len(rows), features.graph.heads
            if rest and any(head.config["centred"] for head in heads):
                for usable, values in features.read(rest, "Reading the rest"):
                    total, count = total + values.sum(0), count + len(usable)
            for head, mean in zip(heads, (total / count).float().split(features.widths), strict=True):
                head.fit(mean[None])
        scores = pair_scores(features.finish(held).numpy(), features.samples.subjects[rows], unit=False)
        return Fitted([scores] if all(map(len, scores)) else [], held, {})
