"""Carry out a plan: capture templates, compute the tiles, and reduce them to one ROC per item.

On a GPU the main thread queues work, and waits only to choose a wide item's codes. A side thread waits, twice
per item, for its counts.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earsweep.allpairs.buffer import TemplateBuffer, group_equal
from earsweep.allpairs.cost import Rates
from earsweep.allpairs.plan import Plan
from earsweep.allpairs.steps import Item, Step, padded
from earsweep.allpairs.unfinished import Checkpoints, State, UnfinishedRow
from earsweep.core.batches import prefetch_map
from earsweep.core.device import to_host
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Advance, ignore
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import AllPairs
from earsweep.data.trials import trial_list
from earsweep.evaluation.metrics import Metrics, measure
from earsweep.evaluation.roc import Roc
from earsweep.features.layer import LayerSource
from earsweep.scoring.backend import check_product
from earsweep.scoring.comparator import template_dtype
from earsweep.scoring.grid import aligned, positions_of
from earsweep.scoring.list_tile import ListTile
from earsweep.scoring.quantiser import Quantiser, allowed_noise
from earsweep.scoring.ranks import RankLayout
from earsweep.scoring.reducers import Reducer, TrialScores
from earsweep.scoring.spot_check import MAX_ERROR, SpotCheck, spot_pairs
from earsweep.scoring.tally import Tally
from earsweep.scoring.templates import Templates
from earsweep.scoring.tiles import Tile, block_tiles

_Tiles = Iterator[tuple[Tile, Tensor]]  # each with its inner products
_Group = tuple[list[Item], Callable[[np.ndarray, Tally | None], _Tiles]]  # it computes the marked tiles


@dataclass(frozen=True)
class Scored:
    """One item's ROC, metrics and stored scores."""

    item: Item
    roc: Roc
    metrics: Metrics
    cmc: np.ndarray  # empty where ranks are not measured
    trial_scores: np.ndarray

    @property
    def ranks(self) -> Metrics:
        return {"rank1": float(self.cmc[0]), "rank5": float(self.cmc[:5][-1])} if len(self.cmc) else {}


class _Tallied(NamedTuple):
    items: list[Item]
    row: UnfinishedRow
    errors: Tensor  # of the spot check


class Executor:
    """Carries out one plan. `advance` is told of finished work, in the seconds that `rates` estimates."""

    def __init__(
        self,
        plan: Plan,
        source: LayerSource,
        watch: Stopwatch,
        rates: Rates | None = None,
        advance: Advance = ignore,
        checkpoints: Checkpoints | None = None,
        means: dict[Item, Tensor] | None = None,  # keeps mean templates for the next executor of these items
    ) -> None:
        shapes = {block.shape for block in plan.blocks}
        self.backend = check_product(plan.backend, shapes, _widest(plan))
        self._plan = plan = replace(plan, backend=self.backend)
        self._protocol = protocol = plan.protocol
        self._allowed_noise = allowed_noise(protocol) if self.backend.int8 else 0
        self._trials = trial_list(protocol)
        self._watch = watch
        self._rates = rates or Rates.rough(plan)
        self._advance = advance
        self._source = source
        self._checkpoints = checkpoints
        self._means = means
        self._ranks = RankLayout.of(protocol, plan.blocks, self.backend.device)
        if isinstance(protocol, AllPairs):
            self._tiles = block_tiles(protocol, plan.blocks, self._trials, self.backend)
        else:
            self._tiles = [ListTile(protocol, self._trials, self.backend)]
        pairs = spot_pairs(protocol, self._trials)
        self._checks = {item: SpotCheck(pairs, self.backend) for item in plan.items}

    @cached_property
    def _buffer(self) -> TemplateBuffer:
        return TemplateBuffer(self._plan, self._source, self._checks, self._watch, self._rates, self._advance)

    def __iter__(self) -> Iterator[Scored]:
        """Yield each item's metrics. On a GPU, one item's tally overlaps the next item's products."""
        groups = prefetch_map(self._finish, self._tallies(), self.backend.device, self._plan.overlap)
        return chain.from_iterable(groups)

    def measure_with(self, reducer: Reducer) -> Scored:
        """Compute the metrics of the plan's one item. The reducer sees its scores first."""
        (tallied,) = self._tallies(reducer)
        return self._finish(tallied)[0]

    def reduce_into(self, reducers: Mapping[Item, Reducer]) -> None:
        """Give each item's scores to its own reducer, and compute no metrics."""
        for items, tiles in self._items():
            trials = TrialScores(len(self._trials.pairs), self.backend.device)
            everything = tiles(np.ones(len(self._tiles), bool), None)
            errors = self._reduce(items[0], everything, trials, trials, *(reducers[item] for item in items))
            self._require_correct(items[0], to_host(errors)[0])

    @cached_property
    def _only_item(self) -> _Group:
        return next(self._items())

    def count_tiles(self, wanted: np.ndarray, start: State | None) -> State:
        """Count some tiles of the plan's one item: the mixed ones, or others against those in `start`."""
        (item,), tiles = self._only_item
        row = self._new_row(start)
        self._require_correct(item, to_host(self._reduce(item, tiles(wanted, row.tally), row.trials, row))[0])
        return row.state()

    def measure_state(self, item: Item, state: State) -> Scored:
        """Compute an item's metrics from the merged counts of all its tiles."""
        no_errors = torch.zeros(2, device=self.backend.device)  # each worker made its own spot check
        return self._finish(_Tallied([item], self._new_row(state), no_errors))[0]

    def _new_row(self, state: State | None = None) -> UnfinishedRow:
        row = UnfinishedRow(self._plan, self._tiles, len(self._trials.pairs), self._ranks)
        if state:
            row.restore(state)
        return row

    def _tallies(self, *reducers: Reducer) -> Iterator[_Tallied]:
        for items, tiles in self._items():
            row = self._new_row()
            if self._checkpoints:
                self._checkpoints.follow(items[0], row)
                self._skip(sum(tile.pairs for tile in compress(self._tiles, row.done)), items[0])
            errors = self._reduce(items[0], tiles(~row.done, row.tally), row.trials, *reducers, row)
            yield _Tallied(items, row, errors)
            del row  # before the next item's is allocated

    def _skip(self, pairs: int, item: Item) -> None:
        """Report work that needs no doing."""
        product = self._rates.product_seconds(pairs, aligned(item.comparator.width))
        self._advance(product + self._rates.tally * pairs)

    def _items(self) -> Iterator[_Group]:
        """Yield each group of items that have the same scores, with its tiles."""
        for step in self._plan.steps:
            memory = self._buffer.enter(step)
            means = self._means if step.mean_images and self._means is not None else {}
            if step.mean_images and not means:
                means |= self._buffer.means(step.items)
            if step.columns is None:
                yield from self._whole_items(step, memory, means)
            else:
                yield [*step.items], partial(self._summed_tiles, step, memory, means)

    def _whole_items(self, step: Step, memory: Tensor, means: Mapping[Item, Tensor]) -> Iterator[_Group]:
        """Capture a step's whole templates in one pass, and yield the captured items, then the derived."""
        columns = {each: range(each[0].comparator.width) for each in step.chains}
        positions = np.arange(len(self._protocol.order))
        captured = self._buffer.capture(columns, positions, memory, means, step.next_start)
        for items in group_equal(captured):
            templates = captured[items[0]]
            self._skip((len(items) - 1) * self._plan.scores, items[0])
            if items[0].comparator.centred and not means:
                self._buffer.centre(templates.values)
            yield items, partial(self._streamed_tiles, items[0], templates)
        for each in step.chains:
            for item in each[1:]:
                self._buffer.derive(each, item, captured[each[0]])
                yield [item], partial(self._streamed_tiles, item, captured[each[0]])

    def _operands(self, item: Item, templates: Templates, first: int) -> Iterable[Templates]:
        """Give the blocks whose products add up to those of `templates`, which start at column `first`."""
        if templates.values.dtype != torch.float16:
            self._checks[item].add_columns(templates, first)
            return [templates]
        with self._watch.stage("product"):
            quantiser = Quantiser(templates, self._plan.code_block, self.backend)
            if self._allowed_noise and quantiser.int8_noise() <= self._allowed_noise:
                quantiser.dtype = torch.int8
        self._checks[item].add_columns(templates, first, quantiser)
        return quantiser

    def _compute(
        self, operands: Iterable[Templates], tiles: Sequence[Tile], sums: Sequence[Tensor], add: bool
    ) -> None:
        with self._watch.stage("product"):
            for number, block in enumerate(operands):
                for tile, out in zip(tiles, sums, strict=True):
                    tile.compute(block, out, add=add or number > 0)
                    self._advance(self._rates.product_seconds(tile.pairs, block.values.shape[1]))

    def _streamed_tiles(
        self, item: Item, templates: Templates, wanted: np.ndarray, tally: Tally | None
    ) -> _Tiles:
        """Compute tiles from whole templates: into the tally's batch, or else into one buffer for all."""
        operands = self._operands(item, templates, 0)
        tiles = list(compress(self._tiles, wanted))
        groups = [[tile] for tile in tiles]
        if isinstance(operands, Quantiser):  # so that a block of codes serves many tiles
            groups = _grouped(tiles, self._plan.summed)
        buffer = None
        for number, group in enumerate(groups):
            areas = [tile.area for tile in group]
            with self._watch.stage("tally"):
                out = tally.space(*group) if tally else None
            if out is None:
                if buffer is None:
                    largest = max(sum(tile.area for tile in later) for later in groups[number:])
                    buffer = torch.empty(largest, device=self.backend.device)
                out = buffer[: sum(areas)]
            self._compute(operands, group, sums := out.split(areas), add=False)
            yield from zip(group, sums, strict=True)

    def _summed_tiles(
        self, step: Step, memory: Tensor, means: Mapping[Item, Tensor], wanted: np.ndarray, _: Tally | None
    ) -> _Tiles:
        """Compute a split item's tiles. A group of them is final after one pass per block of columns."""
        (item,) = step.items
        for group in step.groups:
            if not (tiles := [self._tiles[index] for index in group if wanted[index]]):
                continue
            positions = positions_of([span for tile in tiles for span in tile.spans])
            areas = [tile.area for tile in tiles]
            if self._plan.blocks:
                scores, rest = memory.tensor_split([padded(4 * sum(areas))])
                sums = scores.view(torch.float32)[: sum(areas)].split(areas)
            else:  # a list's one tile is part of the workspace
                sums = (torch.empty(areas[0], device=memory.device),)
                rest = memory
            for columns in step.column_blocks(item):
                cache = step.next_start if columns.stop == item.comparator.width else None
                templates = self._buffer.capture({(item,): columns}, positions, rest, means, cache)[item]
                self._compute(self._operands(item, templates, columns.start), tiles, sums, columns.start > 0)
            yield from zip(tiles, sums, strict=True)

    def _reduce(self, item: Item, tiles: _Tiles, trials: TrialScores, *reducers: Reducer) -> Tensor:
        """Feed the tiles to the reducers, one of which fills `trials`. Returns the spot check's errors."""
        for tile, sums in tiles:
            with self._watch.stage("tally"):
                scores = item.comparator.finish(sums)
                for reducer in reducers:
                    reducer.add(tile, scores)
            self._advance(self._rates.tally * tile.pairs)
        return self._checks[item].errors(item.comparator, trials.scores)

    def _finish(self, tallied: _Tallied) -> list[Scored]:
        """Count the last impostor scores, which on a GPU are usually all, and compute the metrics."""
        items, row, errors = tallied
        ranks = row.tally.ranks
        try:
            with self._watch.stage("tally"):
                counts, counted = row.tally.counts()
                extras = [row.trials.scores, errors, counted] + ([ranks.ranks()] if ranks else [])
                curve, metrics, (trial_scores, found, total, *own_ranks) = measure(counts, *extras)
        except FloatingPointError as error:
            raise EarsweepError(
                f"Layer `{items[0].layer.name}` holds NaN or infinite values, so its scores are NaN. "
                "Use --precision fp32, or leave the layer out with --layers. Finished rows are kept."
            ) from error
        self._require_correct(items[0], found, int(total) - counts.impostors)
        cmc = ranks.cmc(*own_ranks) if ranks else np.empty(0)
        # The copy frees the pinned memory that the scores arrived in.
        return [Scored(item, curve, metrics, cmc, trial_scores.copy()) for item in items]

    def _require_correct(self, item: Item, errors: np.ndarray, miscounted: int = 0) -> None:
        for op, error in zip(("pack", "product", "tally"), [*errors.tolist(), abs(miscounted)], strict=True):
            if error > MAX_ERROR:
                raise EarsweepError(
                    f"Layer `{item.layer.name}`: the {op} ({self.backend.names()[op]}) is off by {error:.2g} "
                    f"on {self.backend.device}, so the row is not kept. Finished rows passed this check. "
                    "Use another --device, and report this with the output of `earsweep doctor`."
                )


def _grouped(tiles: Sequence[Tile], limit: int) -> list[list[Tile]]:
    """Group the mixed tiles, which a tally holds together anyway, and the others up to `limit` scores."""
    groups = [[tile for tile in tiles if tile.mixed]]
    room = 0
    for tile in (tile for tile in tiles if not tile.mixed):
        if tile.area > room:
            groups.append([])
            room = limit
        groups[-1].append(tile)
        room -= tile.area
    return [group for group in groups if group]


def _widest(plan: Plan) -> dict[torch.dtype, int]:
    """For each dtype that is multiplied, find the longest row that is stored for all samples at once."""
    widths: dict[torch.dtype, int] = {}
    for step in plan.steps:
        for item, *_ in step.chains:
            if template_dtype(item.comparator, plan.backend) == torch.float32:
                fitting = step.template_bytes // (len(plan.protocol.order) * 4)
                widths[torch.float32] = max(widths.get(torch.float32, 1), min(item.comparator.width, fitting))
    if plan.code_block:
        widths[torch.float16] = plan.code_block // 2
        widths |= {torch.int8: plan.code_block} if plan.backend.int8 else {}
    return widths
