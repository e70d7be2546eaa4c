"""Divide a sweep's layers among passes through the network, within the memory that is left for them.

An item is one layer under one norm. A chain is an item that a pass captures, followed by the items that are
derived from it without a pass, such as a convolution, its batch norm and its ReLU. A step is the chains that
are in memory together. An item that does not fit is split into blocks of columns, and takes a step of several
passes.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

from earsweep.features.layer import Layer
from earsweep.scoring.backend import Backend
from earsweep.scoring.comparator import Comparator, template_dtype
from earsweep.scoring.cosine import Cosine
from earsweep.scoring.grid import ALIGN, Block, aligned, group_blocks, positions_of

BUFFER_ALIGN = 256  # bytes; each part of the buffer starts as a GPU allocation of its own would
CACHED_VALUE_COST = 100  # reading one value of a cached block output, in operations of the network


def padded(size: int) -> int:
    """Round a size in bytes up to a multiple of `BUFFER_ALIGN`."""
    return -(-size // BUFFER_ALIGN) * BUFFER_ALIGN


@dataclass(frozen=True)
class Item:
    """One layer under one norm."""

    layer: Layer
    comparator: Comparator
    rows: tuple[int, ...] = ()  # the run's rows that it fills; two names for one tensor share an item


# Items that share one memory. A pass captures the first, and each other is derived from the one before it.
Chain = tuple[Item, ...]
BlockBytes = Mapping[Layer, int]  # network blocks whose output can be cached, with its bytes per image


@dataclass(frozen=True)
class Step:
    """Items that are captured together: one pass per group of tiles and block of columns."""

    chains: tuple[Chain, ...]
    groups: Sequence[Sequence[int]]  # of tiles; several only if one layer's scores do not fit
    columns: int | None  # per pass if the one item is split, else None
    images: int  # over all groups
    template_bytes: int  # with the summed scores of a split item
    mean_images: int = 0  # of one more pass, if the items are centred and no pass holds them whole
    start: Layer | None = None  # the cached block output that its passes start from, instead of the pixels
    next_start: Layer | None = None  # the next step's start, if this step's last pass can cache it
    cache_bytes: int = 0  # of those two outputs, which share their memory

    @property
    def items(self) -> tuple[Item, ...]:
        return tuple(item for chain in self.chains for item in chain)

    def column_blocks(self, item: Item) -> list[range]:
        width = item.comparator.width
        step = self.columns or width
        return [range(start, min(start + step, width)) for start in range(0, width, step)]

    @property
    def column_passes(self) -> int:
        """The number of column blocks, each of which takes one pass per group of tiles."""
        return len(self.column_blocks(self.chains[0][0]))

    @property
    def passes(self) -> int:
        return len(self.groups) * self.column_passes + bool(self.mean_images)

    @property
    def image_runs(self) -> int:
        """The number of images that run through the network, over all its passes."""
        return self.images * self.column_passes + self.mean_images

    @property
    def layers(self) -> list[Layer]:
        """The layers that its passes capture, without the derived ones."""
        return list(dict.fromkeys(chain[0].layer for chain in self.chains))


def pass_cost(start: Layer | None, end: Layer) -> int:
    """Estimate a pass's cost per image, in operations of the network."""
    return end.operations - (start.operations - CACHED_VALUE_COST * start.values if start else 0)


def derived_chains(items: Sequence[Item], parents: Mapping[int, int]) -> list[Chain]:
    """Link the items into chains wherever one can be derived from another.

    `parents` maps the tensor of each batch norm and activation function to the tensor that it takes in.
    """
    chains: dict[tuple[int, Comparator], Chain] = {}  # by their last item
    for item in sorted(items, key=lambda item: item.layer.tensor):
        comparator = item.comparator
        before: Chain = ()
        if isinstance(comparator, Cosine) and comparator.is_reversible:
            before = chains.pop((parents.get(item.layer.tensor, -1), comparator), ())
        chains[item.layer.tensor, comparator] = (*before, item)
    return list(chains.values())


def template_bytes(chain: Chain, positions: int, columns: int, backend: Backend) -> tuple[int, int]:
    """Count the bytes of a chain's template columns, and of the slice lengths that deriving needs."""
    comparator = chain[0].comparator
    lengths = comparator.count if len(chain) > 1 and isinstance(comparator, Cosine) else 0
    itemsize = template_dtype(comparator, backend).itemsize
    return padded(positions * aligned(columns) * itemsize), padded(positions * lengths * 4)


@dataclass(frozen=True)
class StepPlanner:
    """Packs chains into steps, within `size` bytes for templates and a cached block output."""

    size: int
    positions: int
    blocks: list[Block]
    width: int  # of a tile
    backend: Backend

    def _bytes(self, chain: Chain) -> int:
        return sum(template_bytes(chain, self.positions, chain[0].comparator.width, self.backend))

    def _whole(self, chains: Sequence[Chain]) -> Step:
        everything = [range(max(1, len(self.blocks)))]
        return Step(tuple(chains), everything, None, self.positions, sum(map(self._bytes, chains)))

    def steps(self, chains: Sequence[Chain], starts: BlockBytes) -> list[Step] | None:
        """Pack the chains into steps, or return None if they do not fit.

        `starts` has the network blocks to cache in turn, with their bytes per image. No block is larger than
        the one before it, so each can overwrite that one batch by batch.
        """
        cached = {None: 0} | {block: padded(size * self.positions) for block, size in starts.items()}
        blocks = [None, *starts]
        tensors = [block.tensor for block in starts]

        def start_of(chain: Chain) -> Layer | None:
            return blocks[bisect_right(tensors, chain[0].layer.tensor - 1)]

        def fits(chain: Chain) -> bool:
            return self._bytes(chain) <= self.size - cached[start_of(chain)]

        parts = [part for chain in chains for part in ([chain] if fits(chain) else zip(chain))]
        parts.sort(key=lambda chain: chain[0].layer.tensor)
        early = self._from_pixels([chain for chain in parts if not start_of(chain)])
        late = self._from_blocks([(chain, start) for chain in parts if (start := start_of(chain))], cached)
        if early is None or late is None:
            return None
        steps = early + late
        for index, (step, following) in enumerate(pairwise(early + late)):
            both = max(step.cache_bytes, following.cache_bytes)
            if len(step.groups) == 1 and step.template_bytes + both <= self.size:
                steps[index] = replace(step, next_start=following.start, cache_bytes=both)
        return steps

    def _from_pixels(self, chains: Sequence[Chain]) -> list[Step] | None:
        """Pack chains that start from pixels by first fit, deepest first, so other passes can stop early."""
        bins: list[list[Chain]] = []
        used: list[int] = []
        steps = []
        for chain in chains[::-1]:
            size = self._bytes(chain)
            if size > self.size and chain[0].comparator.length:
                if (step := self._split(chain[0], self.size)) is None:
                    return None
                steps.append(step)
                continue
            index = next((index for index, full in enumerate(used) if full + size <= self.size), len(bins))
            if index == len(bins):
                bins.append([])
                used.append(0)
            bins[index].insert(0, chain)
            used[index] += size
        return sorted([*steps, *map(self._whole, bins)], key=lambda step: step.layers[-1].tensor)

    def _from_blocks(
        self, chains: Sequence[tuple[Chain, Layer]], cached: Mapping[Layer | None, int]
    ) -> list[Step] | None:
        """Pack chains that start from a cached block output.

        Neighbouring layers share a pass: all that fit, or those up to the next block if that is cheaper.
        """
        totals = [0, *accumulate(self._bytes(chain) for chain, _ in chains)]
        boundaries = [0, *(k for k in range(1, len(chains)) if chains[k][1] != chains[k - 1][1])]
        best = {len(chains): (0, 0)}  # from this chain on: the lowest cost, and where its first pass stops
        for first in reversed(range(len(chains))):
            start = chains[first][1]
            full = bisect_right(totals, totals[first] + self.size - cached[start]) - 1
            stops = {max(stop, first + 1) for stop in (full, boundaries[bisect_right(boundaries, full) - 1])}
            best[first] = min(
                (pass_cost(start, chains[stop - 1][0][0].layer) + best[stop][0], stop) for stop in stops
            )
        steps = []
        first = 0
        while first < len(chains):
            chain, start = chains[first]
            stop = best[first][1]
            room = self.size - cached[start]
            step = self._whole([each for each, _ in chains[first:stop]])
            if not (fitted := step if step.template_bytes <= room else self._split(chain[0], room)):
                return None
            steps.append(replace(fitted, start=start, cache_bytes=cached[start]))
            first = stop
        return steps

    @cached_property
    def _groupings(self) -> list[tuple[list[list[int]], list[tuple[int, int]]]]:
        """The ways to group the tiles, each with every group's count of images and bytes of scores."""
        if not self.blocks:
            return [([[0]], [(self.positions, 0)])]  # a list's one tile is part of the workspace
        groupings = []
        tiles_across = -(-self.positions // self.width)
        sides = {-(-tiles_across // parts) for parts in (1, 2, 3, 4, 6, 8, 16, 64, tiles_across)}
        for across in sorted(sides):
            groups = group_blocks(self.blocks, across * self.width)
            needs = []
            for group in ([self.blocks[index] for index in group] for group in groups):
                spans = [span for block in group for span in (block.rows, block.columns)]
                needs.append((len(positions_of(spans)), padded(4 * sum(block.area for block in group))))
            groupings.append((groups, needs))
        return groupings

    def _split(self, item: Item, room: int) -> Step | None:
        """Split an item by columns and by images, in the way that runs the fewest images."""
        width, length = item.comparator.width, item.comparator.length
        options = []
        itemsize = template_dtype(item.comparator, self.backend).itemsize
        for groups, needs in self._groupings:
            limit = min((room - BUFFER_ALIGN - scores) // (images * itemsize) for images, scores in needs)
            limit -= limit % ALIGN
            if limit <= 0:
                continue
            unit = length if length <= limit else 1  # whole slices where one fits
            rounds = -(-width // (limit - limit % unit))
            columns = -(-width // (rounds * unit)) * unit
            size = max(padded(images * aligned(columns) * itemsize) + scores for images, scores in needs)
            options.append(Step(((item,),), groups, columns, sum(images for images, _ in needs), size))
        return min(options, key=lambda step: (step.images * step.column_passes, step.passes), default=None)
