"""Fit a sweep into a memory budget. The plan is a pure function of shapes and the budget.

The budget is spent in this order: what each genuine pair and trial needs, one batch of activations (or
on a GPU, a block of a wide template's codes), the score tiles with the batch that is tallied, and templates
and a cached block output in all that is left.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal, NamedTuple

import torch

from earsweep.allpairs.steps import BlockBytes, Chain, Item, Step, StepPlanner, derived_chains, pass_cost
from earsweep.core import tuning
from earsweep.core.batches import activation_bytes, batch_size
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import format_bytes
from earsweep.data.pairs import AllPairs, FirstSecond, Protocol
from earsweep.data.trials import MAX_PER_CLASS
from earsweep.features.layer import Layer
from earsweep.scoring.backend import Backend
from earsweep.scoring.comparator import template_dtype
from earsweep.scoring.grid import ALIGN, Block, Grid, aligned, cut_strips, cut_triangle
from earsweep.scoring.quantiser import code_bytes
from earsweep.scoring.ranks import RankLayout
from earsweep_kernels.product import INT8_ALIGN, INT8_BLOCK

PER_GENUINE = 56  # bytes: its entry, its score, two counts, and the ROC's temporaries
PER_TRIAL = 24
PER_LISTED_PAIR = 16
PER_TILE_SCORE = 9  # bytes: the tile, a product to add to it, and the diagonal's mask
MAX_STRIPS = 128  # about; with more, the tiles are so many that listing them outlasts computing them
MAX_SORT_BATCH = 2**30  # scores
BATCH, SCORES_PER_GENUINE = 2**27, 16  # of a CPU's tally, at which its costs per batch are small
CODES_SHARE, MIN_CODE_BLOCK = 12, 1024  # codes may take a twelfth of the memory that is left for templates
DERIVED_VALUE_COST = 100  # deriving one value, in operations of the network


class Pass(NamedTuple):
    """Images that run through a stretch of the network."""

    images: int
    start: Layer | None
    end: Layer


@dataclass(frozen=True)
class Plan:
    """Which layers to capture in which pass, and in which tiles to score the protocol's pairs."""

    protocol: Protocol = field(compare=False, repr=False)
    backend: Backend = field(compare=False, repr=False)
    budget: int
    batch: int  # images per forward call
    blocks: list[Block]  # empty for a pair list, which is one tile
    width: int  # of a tile
    sort_batch: int  # scores
    workspace: int  # bytes beside the buffer
    steps: list[Step]
    overlap: bool = False  # whether one item's tally is finished beside the next one's products
    code_block: int = 0  # bytes of one wide template's codes at a time: see `Quantiser`
    summed: int = 0  # impostor scores that are summed over those blocks together

    @property
    def items(self) -> list[Item]:
        return [item for step in self.steps for item in step.items]

    @property
    def rows(self) -> set[int]:
        return {row for item in self.items for row in item.rows}

    @property
    def scores(self) -> int:
        """The pairs that are scored for each item, before any mask."""
        return sum(block.pairs for block in self.blocks) or self.protocol.total

    @property
    def passes(self) -> int:
        return sum(step.passes for step in self.steps)

    @property
    def buffer(self) -> int:
        """The bytes that all steps share: a cached block output at the front, and templates after it."""
        return max((step.cache_bytes + step.template_bytes for step in self.steps), default=0)

    @property
    def peak(self) -> int:
        return self.workspace + self.buffer

    def network_passes(self, images: int) -> Iterator[Pass]:
        """Yield every pass. A start that the step before did not cache takes a pass of its own."""
        cached = None
        for step in self.steps:
            end = step.layers[-1]
            if step.start and step.start != cached:
                yield Pass(images, cached, step.start)
            if step.next_start and step.next_start.tensor > end.tensor:
                yield Pass(step.image_runs - images, step.start, end)
                yield Pass(images, step.start, step.next_start)
            else:
                yield Pass(step.image_runs, step.start, end)
            cached = step.next_start or step.start


def plan_passes(
    items: Sequence[Item],
    protocol: Protocol,
    largest: int,
    budget: int,
    backend: Backend,
    cache_points: Callable[[], BlockBytes] = dict,
    parents: Mapping[int, int] | None = None,
    grid: Grid | Literal["blocks"] | None = None,
    batch: int | None = None,
) -> Plan:
    """Plan the cheapest passes that score the items within `budget` bytes.

    `largest` is the number of values per image in the largest tensor of a pass. `cache_points` gives the
    outputs that a pass can start from, with their bytes per image. `parents` is as for `derived_chains`.
    Those two are used only where one pass cannot hold all items. `grid` fixes the tiles, or with "blocks"
    rules out strips, which workers cannot share. `batch` is the images per forward pass: at least 2, and
    fewer than asked for where they would take over half of the budget.
    """
    singles: list[Chain] = [(item,) for item in items]

    def plain_plan(budget: int) -> tuple[Plan, StepPlanner] | None:
        empty = _empty_plan(protocol, largest, budget, backend, items, grid, batch)
        plan = empty and _with_steps(*empty, singles, {})
        return (plan, empty[1]) if empty and plan else None

    if (fitted := plain_plan(budget)) is None:
        enough = max(budget, 10**6)
        while plain_plan(enough) is None:
            enough = int(enough * 1.5)
        raise EarsweepError(
            f"A memory budget of {format_bytes(budget)} cannot hold the tallies of "
            f"{protocol.count(True):,} genuine pairs. Use --memory {-(-enough // 10**6)}MB or more."
        )
    plan, planner = fitted
    if plan.passes < 2:
        return plan
    images = len(protocol.order)
    sizes = cache_points() if images == len(protocol.population) else {}
    caches = (_shrinking_blocks(sizes, limit) for limit in sorted({0, *sizes.values()}))
    choices = product((singles, derived_chains(items, parents or {})), caches)
    plans = (_with_steps(plan, planner, chains, starts) for chains, starts in choices)
    return min(filter(None, plans), key=lambda one: _cost(one, images))


def _shrinking_blocks(sizes: BlockBytes, limit: int) -> dict[Layer, int]:
    """Choose, in execution order, the blocks no larger than `limit` or than any chosen before them."""
    chosen = {}
    for block in sorted(sizes, key=lambda block: block.tensor):
        if sizes[block] <= limit:
            chosen[block] = limit = sizes[block]
    return chosen


def _cost(plan: Plan, images: int) -> int:
    """Estimate a plan's cost in operations of the network."""
    derived = sum(item.layer.values for step in plan.steps for chain in step.chains for item in chain[1:])
    network = sum(runs * pass_cost(start, end) for runs, start, end in plan.network_passes(images))
    return network + DERIVED_VALUE_COST * images * derived


def _with_steps(plan: Plan, planner: StepPlanner, chains: list[Chain], starts: BlockBytes) -> Plan | None:
    """Give the plan the steps for these chains, or return None if they do not fit."""
    if (steps := planner.steps(chains, starts)) is None:
        return None
    if any(chain[0].comparator.centred for chain in chains):
        total = len(plan.protocol.population)
        for index, step in enumerate(steps):
            if step.images != total or step.columns is not None:
                steps[index] = replace(step, mean_images=total)
    return replace(plan, steps=steps)


def _empty_plan(
    protocol: Protocol,
    largest: int,
    budget: int,
    backend: Backend,
    items: Sequence[Item],
    grid: Grid | str | None,
    batch: int | None,
) -> tuple[Plan, StepPlanner] | None:
    """Make a plan with no steps, and a planner for the memory that is left. Return None if none is."""
    genuine, impostor = protocol.count(True), protocol.count(False)
    trials = min(genuine, MAX_PER_CLASS) + min(impostor, MAX_PER_CLASS)
    fixed = genuine * PER_GENUINE + trials * PER_TRIAL
    left = budget - fixed

    per_image = activation_bytes(largest)
    if batch is None:
        batch = batch_size(per_image, left / 8, backend.device)
    else:
        batch = max(2, min(batch, left // 2 // per_image))
    activations = batch * per_image
    left -= min(activations, left // 2)  # two images must run whatever they take; `peak` then shows it
    if left <= 0:
        return None

    if isinstance(protocol, AllPairs):
        blocks, width = grid if isinstance(grid, Grid) else _grid(protocol, left, backend, grid is None)
        sort_batch = _min_batch(blocks, backend)
        if tuning.TALLY_IN_BATCHES(backend.device):
            wanted = max(min(BATCH, left // 32), min(SCORES_PER_GENUINE * genuine, left // 12))
            sort_batch = max(sort_batch, min(sum(block.area for block in blocks), wanted, MAX_SORT_BATCH))
        ranks = RankLayout.of(protocol, blocks, backend.device)
        tally = 4 * sort_batch + (ranks.bytes if ranks else 0)
        scores = tally + max(block.area for block in blocks) * PER_TILE_SCORE
    else:
        blocks, width = [], 0
        sort_batch = genuine + impostor
        tally = 4 * sort_batch
        gathered = min((tuning.PATCH_ROWS + tuning.PATCH_COLUMNS) * tuning.PATCH_VALUES * 4, left // 2)
        scores = tally + sort_batch * (PER_LISTED_PAIR + 4) + gathered
    overlap = tuning.OVERLAP(backend.device) and len(items) > 1 and fixed + tally <= (left - scores) / 4
    scoring = scores + overlap * (fixed + tally)
    # A wide template's codes exist only between two passes, so they can have the activations' memory.
    count, shared = len(protocol.order), budget - fixed - left
    block = _code_block(items, max(shared, (left - scoring) // CODES_SHARE) // code_bytes(count, 1), backend)
    # Each group of tiles quantises all templates again, which at this size costs a twentieth of its products.
    summed = min(count * block // 8, sum(each.area for each in blocks if not each.mixed))
    scoring += max(0, code_bytes(count, block) + 4 * summed - shared)
    workspace = fixed + activations + scoring
    plan = Plan(protocol, backend, budget, batch, blocks, width, sort_batch, workspace, [], overlap)
    plan = replace(plan, code_block=block, summed=summed)
    return plan, StepPlanner(left - scoring, count, blocks, width, backend)


def _code_block(items: Sequence[Item], limit: int, backend: Backend) -> int:
    """Choose the bytes of one template's codes: those of the widest in int8, or about `limit` if fewer."""
    wide = (item.comparator for item in items if template_dtype(item.comparator, backend) == torch.float16)
    unit = 2 * INT8_ALIGN
    widest = max((comparator.width for comparator in wide), default=0)
    return -(-min(widest, INT8_BLOCK, max(limit, MIN_CODE_BLOCK)) // unit) * unit


def _min_batch(blocks: Sequence[Block], backend: Backend) -> int:
    """Count the scores that a tally must hold: the mixed tiles, and on a CPU any one tile."""
    largest = max(block.area for block in blocks) if tuning.TALLY_IN_BATCHES(backend.device) else 0
    return max(largest, sum(block.area for block in blocks if block.mixed))


def _grid(protocol: AllPairs, left: int, backend: Backend, allow_strips: bool) -> Grid:
    """Choose the largest tiles that fit a third of `left`."""
    count = len(protocol.ends)

    def size(blocks: Sequence[Block]) -> int:
        return 4 * _min_batch(blocks, backend) + max(block.area for block in blocks) * PER_TILE_SCORE

    heights = tuning.STRIP_HEIGHTS(backend.device)
    if heights and allow_strips and protocol.limits[0] == count and count**2 // 2 <= MAX_SORT_BATCH:
        # Every strip holds genuine pairs, so all scores have to be held at once.
        strips = (
            [] if isinstance(protocol, FirstSecond) else cut_strips(count, heights, backend.multiprocessors)
        )
        if strips and size(strips) <= left / 3:
            return Grid(strips, aligned(count))

    height, stretch = tuning.TILE(backend.device)
    min_height = max(2 * ALIGN, count // MAX_STRIPS)
    while True:
        band = tuning.BAND if count * height > tuning.MAX_DIAGONAL else height
        if isinstance(protocol, FirstSecond):  # it wants only the genuine pairs of the diagonal
            band = tuning.BAND // 4
        grid = cut_triangle(protocol, height, height * stretch, band)
        # Past the point where smaller tiles would be slow, tiles may take more than their third.
        share = 1 / 3 if height > 128 else 2 / 3
        if size(grid.blocks) <= left * share or (stretch == 1 and height <= min_height):
            return grid
        height, stretch = (height, stretch // 2) if stretch > 1 else (height // 2, 1)
