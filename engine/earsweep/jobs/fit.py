"""`fit`: an encoder from labelled images."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import hardware, peak_memory, use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.core.version import versions
from earsweep.data.protocols import AllPairs, require_both_classes
from earsweep.data.samples import Samples, Skipped, evenly_spaced
from earsweep.encoder import projection
from earsweep.encoder.folder import EncoderFolder, linear
from earsweep.encoder.graph import EncoderGraph, in_batches
from earsweep.encoder.recipes import copied_recipe, learned_recipe
from earsweep.evaluation.fusion import person_folds
from earsweep.evaluation.thresholds import HeldOut, held_out_metrics, pair_scores, thresholds
from earsweep.imaging.pixels import require_usable
from earsweep.jobs.results import FitResult
from earsweep.pipeline.preprocess import MASK_FOLDER, PART, Preprocessor, warn_of_problems
from earsweep.settings.encoding import FitSettings
from earsweep.store.fingerprint import fingerprint

log = logging.getLogger(__name__)

SAMPLE, SAMPLE_BYTES = 2048, 6 * 10**8  # the images whose features are held at once


class _Features:
    """Reads the set in parts. A row's features are its heads' `gather`, side by side."""

    def __init__(
        self,
        samples: Samples,
        graph: EncoderGraph,
        preprocessor: Preprocessor,
        device: torch.device,
        progress: Progress,
    ) -> None:
        self.samples, self.graph, self.progress = samples, graph, progress
        self._preprocessor, self._device = preprocessor, device
        self._rows = {path: row for row, path in enumerate(samples.paths)}
        self.widths = [head.width for head in graph.heads]
        self.skipped, self.fallbacks = list[Skipped](), list[tuple[str, str]]()

    def read(self, rows: Sequence[int], description: str) -> Iterator[tuple[list[int], Tensor]]:
        graph, step = self.graph, PART[self._device.type]

        def gather(*pixels: Tensor) -> Tensor:
            return torch.cat(graph.parts(graph.oriented(*pixels), lambda head, found: head.gather(found)), 1)

        with self.progress.task(description, len(rows)) as advance:
            for start in range(0, len(rows), step):
                part = self._preprocessor.part(
                    rows[start : start + step], graph.sizes, graph.orienter is None, self.progress
                )
                self.skipped += part.samples.skipped
                self.fallbacks += part.fallbacks
                if part.pixels:
                    values = in_batches(graph, gather, part.pixels, self._device).cpu()
                    if not values.isfinite().all():
                        raise EarsweepError(
                            "A chosen layer holds NaN or infinite values. Choose other --layers."
                        )
                    yield [self._rows[path] for path in part.samples.paths], values
                advance(len(rows[start : start + step]))

    def sample(self) -> tuple[list[int], Tensor, list[int]]:
        """The usable rows of a spread of the set, their features, and the rows that are left."""
        chosen = evenly_spaced(
            len(self.samples), max(16, min(SAMPLE, SAMPLE_BYTES // (4 * sum(self.widths))))
        )
        rows, held = list[int](), torch.empty(len(chosen), sum(self.widths))
        for usable, values in self.read(chosen, "Reading a sample"):
            held[len(rows) : len(rows) + len(usable)] = values
            rows += usable
        if len(rows) < 2:
            require_usable(
                self.samples.take(chosen), dict(enumerate(reason for _, reason in self.skipped)), False
            )
            raise EarsweepError(f"{self.samples.source}: has only one usable image.")
        return rows, held[: len(rows)], sorted(set(range(len(self.samples))) - set(chosen))

    def finish(self, values: Tensor) -> Tensor:
        """In place, once the heads are fitted."""
        for head, part in zip(self.graph.heads, values.split(self.widths, 1), strict=True):
            for block in part.split(256):
                block.copy_(head.finish(block.to(self._device)))
        return values


def _learn(
    features: _Features, settings: FitSettings, watch: Stopwatch
) -> tuple[HeldOut, Tensor, dict[str, Any]]:
    samples, graph = features.samples, features.graph
    with watch.stage("features"):
        rows, held, rest = features.sample()
        for head, part in zip(graph.heads, held.split(features.widths, 1), strict=True):
            head.fit(part)
        span = projection.SampleBasis(features.finish(held))
        if not span.of_sample.numel():
            raise EarsweepError(
                f"{samples.source}: all images give the same features, so there is nothing to learn."
            )
        folds = np.zeros(samples.subjects.max() + 1, np.int64)
        folds[samples.subjects] = person_folds(np.array(samples.persons), settings.seed)
        statistics = projection.Statistics(samples.subjects, folds, span.of_sample.shape[1])
        statistics.add(rows, span.of_sample.numpy())
        for usable, values in features.read(rest, "Reading the rest") if rest else ():
            statistics.add(usable, span(features.finish(values)).numpy())
    if not statistics.can_fit():
        raise EarsweepError(
            f"{samples.source}: `fit` needs usable images of two subjects, and two of one of them."
        )
    with watch.stage("projection"), features.progress.task("Choosing settings", statistics.rounds) as advance:
        choice, scores = projection.choose(statistics, settings.values, advance)
        graph.projection = linear(*projection.projection(statistics, span, choice))
    if not scores:
        log.warning(
            "There are too few subjects to hold any out, so the encoder has no figures and no thresholds."
        )
    return scores, torch.nn.functional.normalize(graph.projection(held)), {"projection": asdict(choice)}


def _copy(features: _Features, watch: Stopwatch) -> tuple[HeldOut, Tensor, dict[str, Any]]:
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
    return [scores] if all(map(len, scores)) else [], held, {}


def fit(settings: FitSettings, progress: Progress) -> FitResult:
    with use_device(settings.device) as device:
        watch, folder = Stopwatch(device), EncoderFolder(settings.out)
        with watch.stage("setup"):
            samples = settings.samples()
            require_both_classes(
                AllPairs(require_usable(samples, {}, settings.strict).subjects), "all-pairs", samples
            )
            recipe = copied_recipe(settings) if settings.from_ else learned_recipe(settings)
            if recipe.preprocessing is None:
                settings = replace(settings, orient=settings.orient or "auto")
            preprocessor = Preprocessor(
                settings, samples, device, settings.out / MASK_FOLDER, recipe.preprocessing
            )
            identity = {
                "models": [branch.model.identity for branch in recipe.branches],
                "layers": [head.config for branch in recipe.branches for head in branch.heads],
                "images_fingerprint": fingerprint([samples.fingerprint, samples.persons]),
                **{name: getattr(settings, name) for name in ("values", "seed", "decoder")},
                **preprocessor.identity,
            }
        with folder.claim(identity, settings.overwrite):
            if folder.valid_record() is None:
                with watch.stage("orient"):
                    preprocessor.learn_orientation(progress)
                made = preprocessor.preprocessing
                orienter = preprocessor.orienter() if made.orient == "auto" else None
                graph = (
                    EncoderGraph(recipe.branches, orienter if made.align == "resize" else None)
                    .eval()
                    .to(device)
                )
                features = _Features(samples, graph, preprocessor, device, progress)
                scores, templates, facts = (
                    _copy(features, watch) if settings.from_ else _learn(features, settings, watch)
                )
                lost = dict(features.skipped)
                usable = samples.take([row for row, path in enumerate(samples.paths) if path not in lost])
                warn_of_problems(skipped := [*samples.skipped, *features.skipped], features.fallbacks)
                folder.save_list("skipped", skipped)
                people = "a sample of these images" if settings.from_ else "held-out people"
                folder.save(
                    graph,
                    made,
                    orienter,
                    values=templates.shape[1],
                    int8_scale=127 / min(1.0, 1.25 * templates.abs().max().item() or 1.0),
                    thresholds=thresholds(scores),
                    held_out={"on": people, **held_out_metrics(scores)} if scores else None,
                    calibration=recipe.calibration,
                    images=len(usable),
                    subjects=len(set(usable.columns["subject"])),
                    skipped=skipped,
                    **facts,
                    versions=versions(),
                    hardware=hardware(device),
                    peak_memory=peak_memory(device),
                )
            record = folder.record()
    return FitResult(
        folder.path,
        record["fingerprint"],
        skipped=[Skipped(*entry) for entry in record["skipped"]],
        seconds=watch.seconds(),
        **{name: record[name] for name in ("images", "subjects", "values", "held_out", "thresholds")},
    )
