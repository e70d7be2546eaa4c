"""Fit a sweep into a memory budget. The plan is a pure function of shapes and the budget.

The budget is spent in this order: what each genuine pair and trial needs, one batch of activations,
the score tiles with the batch that is sorted, and templates in all that is left.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

from earsweep.core.errors import EarsweepError
from earsweep.core.lane import OVERLAPS
from earsweep.core.memory import format_bytes
from earsweep.data.protocols import AllPairs, Protocol
from earsweep.data.trials import MOST_PER_CLASS
from earsweep.features.layer import Layer
from earsweep.scoring.backend import Backend
from earsweep.scoring.comparator import Comparator
from earsweep.scoring.grid import ALIGN, Block, aligned, cut_triangle, group_blocks, places_of
from earsweep.scoring.ranks import rank_entries
from earsweep.scoring.tiles import PATCH_COLUMNS, PATCH_ROWS, PATCH_VALUES

PER_GENUINE = 56  # bytes: its entry, its score, two counts, and the ROC's temporaries
PER_TRIAL = 24
PER_LISTED_PAIR = 16
LIVE_TENSORS = 6  # a block's input, its branches and the pack's temporaries, each as large as the largest
MOST_STRIPS = 128  # about; with more, the tiles are so many that listing them outlasts computing them
LEAST_PASSES = 2  # from which keeping a block's output can pay
# Shares of the room to try: a pass that holds less may end at a block, and leave less to repeat.
FILLS = (1, 0.9, 0.8, 0.7, 0.6, 0.5)
FRESH_BYTE = {"cpu": 80, "cuda": 0}  # what it costs to touch, in operations of the network
MOST_BATCH = {"cpu": 32, "cuda": 256}
TILE = {"cpu": (4096, 1), "cuda": (1024, 16)}  # the most rows, and how many times as many columns


@dataclass(frozen=True)
class Item:
    """One layer under one norm."""

    layer: Layer
    comparator: Comparator


@dataclass(frozen=True)
class Step:
    """Items that are captured together: one pass per group of tiles and block of columns."""

    items: tuple[Item, ...]
    groups: Sequence[Sequence[int]]  # of tiles; several only if one layer's scores do not fit
    columns: int | None  # per pass if the one item is split, else None
    images: int  # over all groups
    held: int  # bytes of templates and summed scores
    mean_images: int = 0  # of one more pass, if the items are centred and no pass holds them whole
    start: Layer | None = None  # the kept block output that its passes start from, instead of the pixels
    keep: Layer | None = None  # the next step's start, if this step's last pass can keep it on its way

    def column_blocks(self, item: Item) -> list[range]:
        width, step = item.comparator.width, self.columns or item.comparator.width
        return [range(start, min(start + step, width)) for start in range(0, width, step)]

    @property
    def rounds(self) -> int:
        return len(self.column_blocks(self.items[0]))

    @property
    def passes(self) -> int:
        return len(self.groups) * self.rounds + bool(self.mean_images)

    @property
    def runs(self) -> int:
        """Images through the network, over all its passes."""
        return self.images * self.rounds + self.mean_images

    @property
    def layers(self) -> list[Layer]:
        return list(dict.fromkeys(item.layer for item in self.items))


@dataclass(frozen=True)
class Plan:
    budget: int
    batch: int  # images per forward call
    blocks: list[Block]  # empty for a pair list, which is one tile
    sort_batch: int  # scores
    workspace: int  # bytes beside what a step holds
    steps: list[Step]
    kept: int = 0  # bytes per image of the block output that is kept; part of the workspace
    overlap: bool = False  # whether one item's tally is finished beside the next one's products

    @property
    def passes(self) -> int:
        return sum(step.passes for step in self.steps)

    @property
    def peak(self) -> int:
        return self.workspace + max((step.held for step in self.steps), default=0)


def batch_size(per_image: int, share: float, device: str) -> int:
    """The largest power of two whose activations fit into `share` bytes, but at least 2."""
    return min(MOST_BATCH[device], 1 << max(2, int(share // per_image)).bit_length() - 1)


def plan_sweep(
    items: Sequence[Item],
    protocol: Protocol,
    largest: int,
    budget: int,
    backend: Backend,
    blocks: Callable[[], Mapping[Layer, int]] = dict,
) -> Plan:
    """`largest` is the number of values per image in the largest tensor of a pass.

    `blocks` gives the outputs that a pass can start from, with their bytes per image.
    """
    if (plan := _fit(items, protocol, largest, budget, backend)) is not None:
        if plan.passes < LEAST_PASSES or len(protocol.order) < len(protocol.population):
            return plan
        starts, fit = blocks(), partial(_fit, items, protocol, largest, budget, backend)
        others = (
            fit({layer: size for layer, size in starts.items() if size <= most}, fill)
            for most, fill in product(sorted(set(starts.values())), FILLS)
        )
        price, images = FRESH_BYTE[backend.device.type], len(protocol.order)
        return min([plan, *filter(None, others)], key=lambda one: _operations(one, images) + price * one.peak)
    enough = max(budget, 10**6)
    while _fit(items, protocol, largest, enough, backend) is None:
        enough = int(enough * 1.5)
    raise EarsweepError(
        f"A memory budget of {format_bytes(budget)} cannot hold the tallies of "
        f"{protocol.count(True):,} genuine pairs. Use --memory {-(-enough // 10**6)}MB or more."
    )


def _operations(plan: Plan, images: int) -> int:
    """Of the network. A start that the step before did not keep takes a pass of its own."""
    total = reached = 0
    for step in plan.steps:
        begin, end = step.start.operations if step.start else 0, max(one.operations for one in step.layers)
        total += images * (begin - reached) + step.runs * (end - begin)
        reached = step.keep.operations if step.keep else begin
        total += images * max(0, reached - end)
    return total


def _with_starts(steps: list[Step], starts: Collection[Layer]) -> list[Step]:
    """In the order of their shallowest layers, since the kept output can only move deeper."""
    ordered: list[Step] = []
    for step in sorted(steps, key=lambda step: step.items[0].layer.tensor):
        before = (block for block in starts if block.tensor < step.items[0].layer.tensor)
        start = max(before, key=lambda block: block.tensor, default=None)
        if ordered and len(ordered[-1].groups) == 1:
            ordered[-1] = replace(ordered[-1], keep=start)
        ordered.append(replace(step, start=start))
    return ordered


def _fit(
    items: Sequence[Item],
    protocol: Protocol,
    largest: int,
    budget: int,
    backend: Backend,
    starts: Mapping[Layer, int] | None = None,
    fill: float = 1,
) -> Plan | None:
    genuine, impostor = protocol.count(True), protocol.count(False)
    trials = min(genuine, MOST_PER_CLASS) + min(impostor, MOST_PER_CLASS)
    fixed = genuine * PER_GENUINE + trials * PER_TRIAL + 4 * rank_entries(protocol)
    left = budget - fixed

    per_image = LIVE_TENSORS * largest * 4
    batch = batch_size(per_image, left / 8, backend.device.type)
    activations = batch * per_image
    left -= min(activations, left // 2)  # two images must run whatever they take; `peak` then shows it
    if left <= 0:
        return None

    if isinstance(protocol, AllPairs):
        blocks, width, sort_batch, scores = _tiling(protocol, left, backend)
    else:
        blocks, width, sort_batch = [], 0, genuine + impostor
        gathered = (PATCH_ROWS + PATCH_COLUMNS) * PATCH_VALUES * backend.dtype.itemsize
        scores = sort_batch * (PER_LISTED_PAIR + 4 + backend.bytes_per_sorted_score) + min(
            gathered, left // 2
        )
    second_tally = fixed + sort_batch * backend.bytes_per_sorted_score
    overlap = OVERLAPS[backend.device.type] and len(items) > 1 and second_tally <= (left - scores) / 4
    kept = max(starts.values()) if starts else 0
    beside = scores + overlap * second_tally + kept * len(protocol.order)
    if beside > left and starts:
        return None
    room = _Room(int((left - beside) * fill), len(protocol.order), blocks, width, backend.dtype.itemsize)
    steps = room.steps(items, bool(starts))
    if steps is None:
        return None
    if any(item.comparator.centred for item in items):
        everyone = len(protocol.population)
        steps = [
            s if s.images == everyone and s.columns is None else replace(s, mean_images=everyone)
            for s in steps
        ]
    steps = _with_starts(steps, starts) if starts else steps
    return Plan(budget, batch, blocks, sort_batch, fixed + activations + beside, steps, kept, overlap)


def _tiling(protocol: AllPairs, left: int, backend: Backend) -> tuple[list[Block], int, int, int]:
    """The largest tiles that take a third of `left` at most: blocks, width, sort batch and bytes."""
    height, stretch = TILE[backend.device.type]
    per_score = backend.bytes_per_sorted_score
    lowest = max(2 * ALIGN, len(protocol.ends) // MOST_STRIPS)
    while True:
        blocks = cut_triangle(protocol.ends, height, height * stretch)
        tile = max(block.area for block in blocks)
        least = max(tile, sum(block.area for block in blocks if block.mixed))
        in_flight = tile * 9  # the tile, a product to add to it, and the diagonal's mask
        # Past the point where smaller tiles would be slow, tiles may take more than their third.
        share = 1 / 3 if height > 128 else 2 / 3
        if least * per_score + in_flight <= left * share or (stretch == 1 and height <= lowest):
            break
        height, stretch = (height, stretch // 2) if stretch > 1 else (height // 2, 1)
    sort_batch = max(least, min(sum(block.area for block in blocks), left // 8 // per_score, 2**30))
    return blocks, height * stretch, sort_batch, sort_batch * per_score + in_flight


@dataclass(frozen=True)
class _Room:
    """The bytes that are left for templates, and how to spend them."""

    size: int
    places: int
    blocks: list[Block]
    width: int  # of a tile
    itemsize: int

    def _bytes(self, item: Item) -> int:
        return self.places * aligned(item.comparator.width) * self.itemsize

    def steps(self, items: Sequence[Item], adjacent: bool) -> list[Step] | None:
        """Deepest first and first fit, so that the passes that remain can stop early.

        With `adjacent`, a pass holds only neighbouring layers, so that it can start late.
        """
        bins: list[list[Item]] = []
        used: list[int] = []
        steps = []
        for item in sorted(items, key=lambda item: item.layer.tensor)[::-1]:
            size = self._bytes(item)
            if size > self.size and item.comparator.length:
                if (step := self._split(item)) is None:
                    return None
                steps.append(step)
                continue
            open_bins = range(max(0, len(bins) - 1) if adjacent else 0, len(bins))
            index = next((index for index in open_bins if used[index] + size <= self.size), len(bins))
            if index == len(bins):
                bins.append([])
                used.append(0)
            bins[index].insert(0, item)
            used[index] += size
        everything = [range(max(1, len(self.blocks)))]
        steps += [
            Step((*b,), everything, None, self.places, held) for b, held in zip(bins, used, strict=True)
        ]
        return sorted(steps, key=lambda step: step.items[-1].layer.tensor)

    @cached_property
    def _groupings(self) -> list[tuple[list[list[int]], list[tuple[int, int]]]]:
        """Ways to group the tiles, each with the places and the bytes of scores of every group."""
        if not self.blocks:
            return [([[0]], [(self.places, 0)])]  # a list's one tile is part of the workspace
        groupings = []
        tiles_across = -(-self.places // self.width)
        for across in sorted(
            {-(-tiles_across // parts) for parts in (1, 2, 3, 4, 6, 8, 16, 64, tiles_across)}
        ):
            groups = group_blocks(self.blocks, across * self.width)
            needs = []
            for group in ([self.blocks[index] for index in group] for group in groups):
                spans = [span for block in group for span in (block.rows, block.columns)]
                needs.append((len(places_of(spans)), 4 * sum(block.area for block in group)))
            groupings.append((groups, needs))
        return groupings

    def _split(self, item: Item) -> Step | None:
        """Of the ways to split one item by columns and by images, the one that runs the fewest images."""
        width, length, options = item.comparator.width, item.comparator.length, []
        for groups, needs in self._groupings:
            most = min((self.size - scores) // (places * self.itemsize) for places, scores in needs)
            most -= most % ALIGN
            if most <= 0:
                continue
            unit = length if length <= most else 1  # whole slices where one fits
            rounds = -(-width // (most - most % unit))
            columns = -(-width // (rounds * unit)) * unit
            held = max(places * aligned(columns) * self.itemsize + scores for places, scores in needs)
            options.append(Step((item,), groups, columns, sum(places for places, _ in needs), held))
        return min(options, key=lambda step: (step.images * step.rounds, step.passes), default=None)
