"""Carry out a plan: capture templates, compute the tiles, and reduce them to one ROC per item."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import allocate
from earsweep.core.errors import EarsweepError
from earsweep.core.lane import beside
from earsweep.core.progress import Advance, ignore
from earsweep.core.timing import Stopwatch
from earsweep.data.protocols import AllPairs, Protocol
from earsweep.data.trials import Trials
from earsweep.evaluation.figures import Figures, more_figures
from earsweep.evaluation.roc import Roc, roc
from earsweep.features.layer import Layer, LayerSource
from earsweep.imaging.pixels import Wait
from earsweep.jobs.cost import Rates
from earsweep.jobs.feeder import Feeder
from earsweep.jobs.plan import Item, Plan, Step
from earsweep.scoring.backend import Backend
from earsweep.scoring.cosine import Cosine, centre
from earsweep.scoring.grid import aligned, places_of
from earsweep.scoring.ranks import Ranks, rank_entries
from earsweep.scoring.reducers import Reducer, Tally, TrialScores
from earsweep.scoring.tiles import ListTile, Templates, Tile, block_tiles

ROUNDING = 1e-6  # templates that differ by no more, relatively, count as equal

_Group = tuple[list[Item], Iterator[tuple[Tile, Tensor]]]


@dataclass(frozen=True)
class Scored:
    item: Item
    roc: Roc
    figures: Figures
    cmc: np.ndarray  # empty where ranks are not measured
    trial_scores: np.ndarray


class _Tallied(NamedTuple):
    items: list[Item]
    tally: Tally
    kept: TrialScores
    ranks: Ranks | None


class Passes:
    """`advance` is told each piece of finished work, in the seconds that `rates` gives it."""

    def __init__(
        self,
        plan: Plan,
        protocol: Protocol,
        trials: Trials,
        source: LayerSource,
        backend: Backend,
        watch: Stopwatch,
        rates: Rates,
        advance: Advance = ignore,
    ) -> None:
        self._plan, self._protocol, self._trials = plan, protocol, trials
        self._feeder = Feeder(source, plan, protocol.population, backend.device, watch)
        self._buffer: Tensor | None = None
        self._whole_step = False
        self._pairs = protocol.count(True) + protocol.count(False)
        self._backend, self._watch, self._rates, self.advance = backend, watch, rates, advance
        self._tiles: Sequence[Tile] = (
            block_tiles(protocol, plan.blocks, trials, backend)
            if isinstance(protocol, AllPairs)
            else [ListTile(protocol, trials, backend)]
        )

    def begin(self, wait: Wait) -> Iterator[Scored]:
        """As iterating, but all before the first product is done now, on pixels that are still arriving."""
        self._feeder.wait, groups = wait, self._items()
        first = next(groups)
        self._feeder.wait = ignore
        return self._scored(chain([first], groups))

    def __iter__(self) -> Iterator[Scored]:
        return self._scored(self._items())

    def _scored(self, groups: Iterator[_Group]) -> Iterator[Scored]:
        tallied = (self._tally(items, tiles) for items, tiles in groups)
        finished = (
            beside(self._finish, tallied, self._backend.device)
            if self._plan.overlap
            else map(self._finish, tallied)
        )
        return chain.from_iterable(finished)

    def send(self, reducers: Mapping[Item, Reducer]) -> None:
        """Give each item's scores to its own reducer, and measure nothing."""
        for items, tiles in self._items():
            self._reduce(items, tiles, [reducers[item] for item in items])

    def _items(self) -> Iterator[_Group]:
        """Groups of items that have the same scores, each with its tiles."""
        for step in self._plan.steps:
            self._whole_step = step.columns is None
            self._buffer = self._buffer if self._whole_step else None
            self._feeder.move_to(step.start)
            means = self._means(step.items) if step.mean_images else {}
            if step.columns is not None:
                yield [*step.items], self._summed_tiles(step, means)
                continue
            everyone = np.arange(len(self._protocol.order))
            columns = {item: range(item.comparator.width) for item in step.items}
            held = self.capture(columns, everyone, means, step.keep)
            for items in _alike(held):
                for twin in items[1:]:
                    spared = self._rates.product_seconds(self._pairs, held.pop(twin).values.shape[1])
                    self.advance(spared + self._rates.tally * self._pairs)
                if items[0].comparator.centred and not means:
                    self._centre(held[items[0]].values)
                yield items, self.streamed_tiles(held.pop(items[0]))

    def _feed(
        self,
        items: Iterable[Item],
        samples: np.ndarray,
        take: Callable[[Item, int, Tensor, int], None],
        keep: Layer | None = None,
    ) -> None:
        """One pass. `take` gets an item, a batch's offset, its activations and their channel axis."""
        items_at = defaultdict(list)
        for item in items:
            items_at[item.layer.tensor].append(item)

        def sink(layer: Layer, start: int, activations: Tensor) -> None:
            for item in items_at[layer.tensor]:
                take(item, start, activations, layer.channel_axis)

        layers = [sharing[0].layer for sharing in items_at.values()]
        per_image = self._rates.capture_seconds(layers, self._feeder.start)
        self._feeder.feed(layers, samples, sink, lambda images: self.advance(per_image * images), keep)

    def _whole(self, item: Item, activations: Tensor, channel_axis: int) -> Tensor:
        out = activations.new_empty(len(activations), item.comparator.width, dtype=torch.float32)
        item.comparator.write_templates(
            activations, channel_axis, range(item.comparator.width), out, self._backend
        )
        return out

    def _means(self, items: Sequence[Item]) -> dict[Item, Tensor]:
        """Each item's mean template over all samples, whether or not they are in a pair."""
        count, device = len(self._protocol.population), self._backend.device
        sums = {
            item: torch.zeros(item.comparator.width, dtype=torch.float64, device=device) for item in items
        }

        def add(item: Item, start: int, activations: Tensor, channel_axis: int) -> None:
            sums[item] += self._whole(item, activations, channel_axis).sum(0)

        self._feed(items, self._protocol.population, add)
        return {item: (total / count).float() for item, total in sums.items()}

    def _centre(self, templates: Tensor) -> None:
        """Everyone's whole templates are at hand, so their mean takes no pass."""
        with self._watch.stage("centre"):
            batches = templates.split(self._plan.batch)
            total = templates.new_zeros(templates.shape[1], dtype=torch.float64)
            for batch in batches:
                total += batch.sum(0, dtype=torch.float32)
            mean = (total / len(templates)).float()
            for batch in [templates] if self._backend.centre else batches:  # the others need a copy
                centre(batch, mean, self._backend)

    def _memory(self, size: int) -> Tensor:
        """Whole templates reuse one buffer, since fresh pages cost more than filling them does."""
        backend, whole = self._backend, [step.held for step in self._plan.steps if step.columns is None]
        if not self._whole_step:
            return allocate(size, backend.dtype, backend.device)
        if self._buffer is None:
            self._buffer = allocate(max(whole) // backend.dtype.itemsize, backend.dtype, backend.device)
        return self._buffer[:size]

    def capture(
        self,
        columns: dict[Item, range],
        places: np.ndarray,
        means: Mapping[Item, Tensor],
        keep: Layer | None = None,
    ) -> dict[Item, Templates]:
        """One pass over the images at `places`, which keeps the given columns of each item's templates."""
        backend, values, packers = self._backend, {}, dict[Item, Backend]()
        sizes = [len(places) * aligned(len(span)) for span in columns.values()]
        for (item, span), memory in zip(columns.items(), self._memory(sum(sizes)).split(sizes), strict=True):
            values[item] = memory.view(len(places), -1)
            values[item][:, len(span) :].zero_()

        # Images run in sample order, which is how a store lies on disk; `rows` is where each one belongs.
        rows = np.argsort(self._protocol.order[places])
        scattered = None if (np.diff(rows) == 1).all() else torch.as_tensor(rows, device=backend.device)

        def take(item: Item, start: int, activations: Tensor, channel_axis: int) -> None:
            span, stop = columns[item], start + len(activations)
            target = values[item][:, : len(span)]
            out = target[start:stop] if scattered is None else torch.empty_like(target[start:stop])
            if item in means:
                centre(whole := self._whole(item, activations, channel_axis), means[item], backend)
                out.copy_(whole[:, span.start : span.stop])
            else:
                if not start and isinstance(item.comparator, Cosine) and len(span) == item.comparator.width:
                    packers[item] = item.comparator.fastest(activations, channel_axis, backend)
                item.comparator.write_templates(
                    activations, channel_axis, span, out, packers.get(item, backend)
                )
            if scattered is not None:
                target.index_copy_(0, scattered[start:stop], out)

        self._feed(columns, self._protocol.order[places][rows], take, keep)
        return {item: Templates(values[item], places) for item in columns}

    def _compute(self, tile: Tile, templates: Templates, out: Tensor, add: bool) -> None:
        with self._watch.stage("product"):
            tile.compute(templates, out, add)
        self.advance(self._rates.product_seconds(tile.pairs, templates.values.shape[1]))

    def streamed_tiles(self, templates: Templates) -> Iterator[tuple[Tile, Tensor]]:
        """Whole templates: each tile is final at once, and all share one buffer."""
        buffer = torch.empty(max(tile.area for tile in self._tiles), device=self._backend.device)
        for tile in self._tiles:
            self._compute(tile, templates, buffer[: tile.area], add=False)
            yield tile, buffer[: tile.area]

    def _summed_tiles(self, step: Step, means: Mapping[Item, Tensor]) -> Iterator[tuple[Tile, Tensor]]:
        """A split item: a group of tiles is final after one pass per block of columns."""
        (item,) = step.items
        areas = [[self._tiles[index].area for index in group] for group in step.groups]
        for group, area in zip(step.groups, areas, strict=True):
            tiles = [self._tiles[index] for index in group]
            places = places_of([span for tile in tiles for span in tile.spans])
            sums = [torch.empty(size, device=self._backend.device) for size in area]
            for columns in step.column_blocks(item):
                keep = step.keep if columns.stop == item.comparator.width else None
                templates = self.capture({item: columns}, places, means, keep)[item]
                for index, tile in enumerate(tiles):
                    self._compute(tile, templates, sums[index], add=columns.start > 0)
                del templates  # before the next pass allocates its own
            for tile in tiles:
                yield tile, sums.pop(0)

    def _reduce(
        self, items: list[Item], tiles: Iterator[tuple[Tile, Tensor]], reducers: Sequence[Reducer]
    ) -> None:
        for tile, sums in tiles:
            with self._watch.stage("tally"):
                scores = items[0].comparator.finish(sums)
                for reducer in reducers:
                    reducer.add(tile, scores)
            self.advance(self._rates.tally * tile.pairs)

    def _tally(self, items: list[Item], tiles: Iterator[tuple[Tile, Tensor]]) -> _Tallied:
        tally = Tally(self._protocol.count(genuine=True), self._plan.sort_batch, self._backend)
        kept, ranks = TrialScores(len(self._trials.pairs), self._backend.device), None
        if isinstance(self._protocol, AllPairs) and rank_entries(self._protocol):
            ranks = Ranks(self._protocol, self._backend.device)
        self._reduce(items, tiles, [tally, kept, *([ranks] if ranks else [])])
        return _Tallied(items, tally, kept, ranks)

    def _finish(self, tallied: _Tallied) -> list[Scored]:
        """The last and usually the only sort, and the figures."""
        items, tally, kept, ranks = tallied
        try:
            with self._watch.stage("tally"):
                curve, cmc = roc(counts := tally.counts()), ranks.cmc() if ranks else np.empty(0)
                found = curve, more_figures(counts), cmc, kept.scores.cpu().numpy()
        except FloatingPointError as error:
            raise EarsweepError(
                f"Layer `{items[0].layer.name}` holds NaN or infinite values, so its scores are NaN. "
                "Use --precision fp32, or leave the layer out with --layers. Finished rows are kept."
            ) from error
        return [Scored(item, *found) for item in items]


def _alike(held: Mapping[Item, Templates]) -> list[list[Item]]:
    """Group items with equal templates, such as a pooling layer's and the `spatial-mean` before it."""

    def equal(a: Item, b: Item) -> bool:
        if (a.comparator.width, a.comparator.length) != (b.comparator.width, b.comparator.length):
            return False
        # Most differ in their first values, so the parts begin small.
        edges = [64, *range(2**20, held[a].values.numel(), 2**24)]
        parts = zip(*(held[item].values.view(-1).tensor_split(edges) for item in (a, b)), strict=True)
        return all(torch.allclose(ours, theirs, rtol=ROUNDING, atol=ROUNDING / 100) for ours, theirs in parts)

    groups: list[list[Item]] = []
    for item in held:
        if group := next((group for group in groups if equal(group[0], item)), None):
            group.append(item)
        else:
            groups.append([item])
    return groups
