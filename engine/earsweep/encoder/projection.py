"""The interface of a projection, which is how `fit` gets from layers to templates, and its input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.encoder.graph import Branch, EncoderGraph
from earsweep.evaluation.thresholds import Fold
from earsweep.features.network import Preprocessing
from earsweep.imaging.pixels import require_usable
from earsweep.pipeline.preprocess import Preprocessor

SAMPLE, SAMPLE_BYTES = 2048, 6 * 10**8  # limits on the images and bytes of features in memory at once


@dataclass
class FeatureReader:
    """Reads a set's features a part at a time. An image's features are its heads' `gather`, side by side."""

    samples: Samples
    graph: EncoderGraph
    preprocessor: Preprocessor
    device: torch.device
    progress: Progress

    def __post_init__(self) -> None:
        self.widths = [head.width for head in self.graph.heads]
        self.unusable: dict[int, str] = {}  # the reason, by row
        self.fallbacks: dict[str, str] = {}  # the reason, by path
        self._gather = self.graph.gatherer(self.device)

    def read(
        self,
        rows: Sequence[int],
        description: str,
        transform: Callable[[list[Tensor]], list[Tensor]] = list,  # of the aligned pixels, one per size
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the usable rows of each batch, with their features on the CPU."""
        paths = self.samples.paths
        self.preprocessor.make_masks(self.progress)
        with self.progress.task(description, len(rows)) as advance:
            for aligned in self.preprocessor.batches(rows, self.graph.sizes):
                batch = aligned.batch
                self.unusable |= batch.unusable
                self.fallbacks |= {paths[row]: reason for row, reason in aligned.fallbacks.items()}
                if aligned.pixels:
                    values = self._gather(*transform(aligned.pixels)).cpu()
                    if not values.isfinite().all():
                        raise EarsweepError(
                            "A chosen layer holds NaN or infinite values. Choose other --layers."
                        )
                    yield list(batch.usable), values
                advance(len(batch.rows))

    def sample(self) -> tuple[list[int], Tensor, list[int]]:
        """Read an evenly spaced sample. Returns its usable rows, their features, and the rows outside it."""
        width = sum(self.widths)
        chosen = evenly_spaced(len(self.samples), max(16, min(SAMPLE, SAMPLE_BYTES // (4 * width))))
        rows: list[int] = []
        features = torch.empty(len(chosen), width)
        for usable, values in self.read(chosen, "Reading a sample"):
            features[len(rows) : len(rows) + len(usable)] = values
            rows += usable
        if len(rows) < 2:
            reasons = {place: self.unusable[row] for place, row in enumerate(chosen) if row in self.unusable}
            require_usable(self.samples.take(chosen), reasons, strict=False)
            raise EarsweepError(f"{self.samples.source}: has only one usable image.")
        return rows, features[: len(rows)], sorted(set(range(len(self.samples))) - set(chosen))

    def finish(self, values: Tensor) -> Tensor:
        """Apply each fitted head's `finish` to its columns of `values`, in place."""
        for head, part in zip(self.graph.heads, values.split(self.widths, 1), strict=True):
            for block in part.split(256):
                block.copy_(head.finish(block.to(self.device)))
        return values


def people_of_subjects(samples: Samples) -> np.ndarray:
    """Return the number of each subject's person."""
    people = np.zeros(samples.subjects.max() + 1, int)
    people[samples.subjects] = np.unique(samples.persons, return_inverse=True)[1]
    return people


class Fitted(NamedTuple):
    """What fitting a projection gives."""

    folds: list[Fold]  # from which the encoder's metrics and thresholds are taken
    templates: Tensor  # of a sample, for the int8 scale
    record: dict[str, Any]  # further entries for `encoder.json`
    learned: frozenset[str] = frozenset()  # the digests of the images whose labels the projection used


class Projection(ABC):
    """Chooses its networks and heads in `__init__`, and fits them and the graph's linear map in `fit`."""

    branches: list[Branch]
    preprocessing: Preprocessing | None = None  # the default where no flag is given
    calibration: dict[str, float] | None = None  # log likelihood ratio = scale * score + offset
    measured_on: str  # whose templates `fit` returns, in words

    @property
    def trained_on(self) -> frozenset[str]:
        """The digests of the images that the networks were trained on."""
        return frozenset().union(*(branch.model.network.training.images for branch in self.branches))

    @abstractmethod
    def fit(self, features: FeatureReader, watch: Stopwatch) -> Fitted: ...
