"""Run samples through a source in batches: from the pixels, or from a block's output that is kept."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device
from earsweep.core.progress import Advance, ignore
from earsweep.core.timing import Stopwatch
from earsweep.features.capture import NetworkSource
from earsweep.features.layer import Layer, LayerSource, Sink
from earsweep.imaging.pixels import Wait
from earsweep.jobs.plan import Plan


class Feeder:
    def __init__(
        self, source: LayerSource, plan: Plan, population: np.ndarray, device: torch.device, watch: Stopwatch
    ) -> None:
        self._source, self._batch, self._population, self._watch = source, plan.batch, population, watch
        # One row of bytes per image, which each deeper block's output overwrites in its turn.
        self._store = torch.empty(len(population), -(-plan.kept // 4) * 4, dtype=torch.uint8, device=device)
        self._kept = self._store
        self.start: Layer | None = None
        self.wait: Wait = ignore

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
                views[:] = [self._store.view(values.dtype)[:, : layer.values].unflatten(1, layer.shape)]
                views[0][first : first + len(values)] = values
            if layer in layers:
                sink(layer, first, values)

        self._run(list(dict.fromkeys([*layers, keep])), samples, also_keep, advance)
        self.start, self._kept = keep, views[0]

    def move_to(self, block: Layer | None) -> None:
        """Keep everyone's output of that block, unless the pass before did."""
        if block is not None and block != self.start:
            self.feed([], self._population, lambda *_: None, keep=block)

    def _run(self, layers: Sequence[Layer], samples: np.ndarray, sink: Sink, advance: Advance) -> None:
        with self._watch.stage("capture"):
            for first in range(0, len(samples), self._batch):
                batch = samples[first : first + self._batch]
                if self.start is None:
                    self.wait(int(batch.max()) + 1)
                    self._source.feed(layers, batch, first, sink)
                else:
                    assert isinstance(self._source, NetworkSource)
                    rows = to_device(
                        torch.from_numpy(np.searchsorted(self._population, batch)), self._store.device
                    )
                    self._source.resume(self.start, self._kept[rows], layers, first, sink)
                advance(len(batch))
