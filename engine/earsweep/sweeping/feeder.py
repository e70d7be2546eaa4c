"""Run samples through a source in batches: from the pixels, or from a block's output that is kept."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from earsweep.core.progress import Advance, ignore
from earsweep.core.timing import Stopwatch
from earsweep.features.capture import NetworkSource, one_pass
from earsweep.features.layer import Layer, LayerSource, Sink


class Feeder:
    """The kept output lies at the front of `buffer`, where each deeper block's overwrites it in its turn."""

    def __init__(
        self, source: LayerSource, batch: int, population: np.ndarray, buffer: Tensor, watch: Stopwatch
    ) -> None:
        self._source, self._batch, self._population, self._watch = source, batch, population, watch
        self._buffer = self._kept = buffer
        self.start: Layer | None = None

    def feed(
        self,
        layers: Sequence[Layer],
        samples: np.ndarray,
        sink: Sink,
        advance: Advance = ignore,
        keep: Layer | None = None,
    ) -> None:
        """One pass. If it runs everyone, it can `keep` a block's output for later passes to start from."""
        if keep is None or keep == self.start or len(samples) < len(self._population):
            return self._run(layers, samples, sink, advance)
        views: list[Tensor] = []

        def also_keep(layer: Layer, first: int, values: Tensor) -> None:
            if layer == keep:
                views[:] = views or [self._laid_out_like(values)]
                views[0][first : first + len(values)] = values
            if layer in layers:
                sink(layer, first, values)

        self._run(list(dict.fromkeys([*layers, keep])), samples, also_keep, advance)
        self.start, self._kept = keep, views[0]

    def _laid_out_like(self, batch: Tensor) -> Tensor:
        """[N, *shape] in the buffer, with a batch's order of axes in memory, so that no copy transposes."""
        image = torch.empty_like(batch[0])
        flat = self._buffer[: len(self._population) * image.nbytes].view(batch.dtype)
        return flat.as_strided((len(self._population), *image.shape), (image.numel(), *image.stride()))

    def move_to(self, block: Layer | None) -> None:
        """Keep that block's output for all images, if it is not kept yet."""
        if block is not None and block != self.start:
            self.feed([], self._population, lambda *_: None, keep=block)

    def _run(self, layers: Sequence[Layer], samples: np.ndarray, sink: Sink, advance: Advance) -> None:
        with self._watch.stage("capture"), one_pass(self._source):
            for first in range(0, len(samples), self._batch):
                batch = samples[first : first + self._batch]
                if self.start is None:
                    self._source.feed(layers, batch, first, sink)
                else:
                    assert isinstance(self._source, NetworkSource)
                    rows = np.searchsorted(self._population, batch)
                    self._source.resume(self.start, self._kept, rows, layers, first, sink)
                advance(len(batch))
