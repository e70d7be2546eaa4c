"""Share a sweep's layers out among passes through the network, within the memory that is left for them."""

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
KEPT_VALUE_COST = 100  # reading one value of a kept block, in operations of the network


def padded(size: int) -> int:
    return -(-size // BUFFER_ALIGN) * BUFFER_ALIGN


@dataclass(frozen=True)
class Item:
    """One layer under one norm."""

    layer: Layer
    comparator: Comparator
    rows: tuple[int, ...] = ()  # of the run that it fills; two names for one tensor share an item


# The first item is captured in a pass. Each other one is derived from the one before it, in the same memory.
Chain = tuple[Item, ...]


@dataclass(frozen=True)
class Step:
    """Items that are captured together: one pass per group of tiles and block of columns."""

    chains: tuple[Chain, ...]
    groups: Sequence[Sequence[int]]  # of tiles; several only if one layer's scores do not fit
    columns: int | None  # per pass if the one item is split, else None
    images: int  # over all groups
    held: int  # bytes of templates and summed scores
    mean_images: int = 0  # of one more pass, if the items are centred and no pass holds them whole
    start: Layer | None = None  # the kept block output that its passes start from, instead of the pixels
    keep: Layer | None = None  # the next step's start, if this step's last pass can keep it on its way
    kept: int = 0  # bytes of those outputs, which share their memory

    @property
    def items(self) -> tuple[Item, ...]:
        return tuple(item for chain in self.chains for item in chain)

    def column_blocks(self, item: Item) -> list[range]:
        width, step = item.comparator.width, self.columns or item.comparator.width
        return [range(start, min(start + step, width)) for start in range(0, width, step)]

    @property
    def rounds(self) -> int:
        return len(self.column_blocks(self.chains[0][0]))

    @property
    def passes(self) -> int:
        return len(self.groups) * self.rounds + bool(self.mean_images)

    @property
    def runs(self) -> int:
        """Images through the network, over all its passes."""
        return self.images * self.rounds + self.mean_images

    @property
    def layers(self) -> list[Layer]:
        """Those that are captured."""
        return list(dict.fromkeys(chain[0].layer for chain in self.chains))


def pass_cost(start: Layer | None, end: Layer) -> int:
    """Per image, in operations of the network."""
    return end.operations - (start.operations - KEPT_VALUE_COST * start.values if start else 0)


def derived_chains(items: Sequence[Item], parents: Mapping[int, int]) -> list[Chain]:
    """`parents` maps the tensor of each batch norm and activation function to the tensor that it takes in."""
    chains: dict[tuple[int, Comparator], Chain] = {}  # by their last item
    for item in sorted(items, key=lambda item: item.layer.tensor):
        comparator = item.comparator
        before: Chain = ()
        if isinstance(comparator, Cosine) and comparator.is_reversible:
            before = chains.pop((parents.get(item.layer.tensor, -1), comparator), ())
        chains[item.layer.tensor, comparator] = (*before, item)
    return list(chains.values())


def template_bytes(chain: Chain, positions: int, columns: int, backend: Backend) -> tuple[int, int]:
    """Of that many columns of the templates, and of the slices' lengths if an item is derived from them."""
    comparator = chain[0].comparator
    lengths = comparator.count if len(chain) > 1 and isinstance(comparator, Cosine) else 0
    itemsize = template_dtype(comparator, backend).itemsize
    return padded(positions * aligned(columns) * itemsize), padded(positions * lengths * 4)


@dataclass(frozen=True)
class StepPlanner:
    """The bytes that are left for templates and a kept block, and how to spend them."""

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

    def steps(self, chains: Sequence[Chain], starts: Mapping[Layer, int]) -> list[Step] | None:
        """None if they do not fit. `starts` has the blocks to keep in turn, with their bytes per image.

        No block is larger than the one before it, so each can overwrite that one batch by batch.
        """
        kept = {None: 0} | {block: padded(size * self.positions) for block, size in starts.items()}
        blocks = [None, *starts]
        tensors = [block.tensor for block in starts]

        def start_of(chain: Chain) -> Layer | None:
            return blocks[bisect_right(tensors, chain[0].layer.tensor - 1)]

        def fits(chain: Chain) -> bool:
            return self._bytes(chain) <= self.size - kept[start_of(chain)]

        parts = [part for chain in chains for part in ([chain] if fits(chain) else zip(chain))]
        parts.sort(key=lambda chain: chain[0].layer.tensor)
        early = self._from_pixels([chain for chain in parts if not start_of(chain)])
        late = self._from_blocks([(chain, start) for chain in parts if (start := start_of(chain))], kept)
        if early is None or late is None:
            return None
        steps = early + late
        for index, (step, following) in enumerate(pairwise(early + late)):
            both = max(step.kept, following.kept)
            if len(step.groups) == 1 and step.held + both <= self.size:
                steps[index] = replace(step, keep=following.start, kept=both)
        return steps

    def _from_pixels(self, chains: Sequence[Chain]) -> list[Step] | None:
        """Deepest first and first fit, so that the passes that remain can stop early."""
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
        self, chains: Sequence[tuple[Chain, Layer]], kept: Mapping[Layer | None, int]
    ) -> list[Step] | None:
        """Neighbouring layers share a pass: all that fit, or those up to a block if that is cheaper."""
        totals = [0, *accumulate(self._bytes(chain) for chain, _ in chains)]
        boundaries = [0, *(k for k in range(1, len(chains)) if chains[k][1] != chains[k - 1][1])]
        best = {len(chains): (0, 0)}  # from this chain on: the least cost, and where its first pass stops
        for first in reversed(range(len(chains))):
            start = chains[first][1]
            full = bisect_right(totals, totals[first] + self.size - kept[start]) - 1
            stops = {max(stop, first + 1) for stop in (full, boundaries[bisect_right(boundaries, full) - 1])}
            best[first] = min(
                (pass_cost(start, chains[stop - 1][0][0].layer) + best[stop][0], stop) for stop in stops
            )
        steps, first = [], 0
        while first < len(chains):
            (chain, start), stop = chains[first], best[first][1]
            room, step = self.size - kept[start], self._whole([each for each, _ in chains[first:stop]])
            if not (fitted := step if step.held <= room else self._split(chain[0], room)):
                return None
            steps.append(replace(fitted, start=start, kept=kept[start]))
            first = stop
        return steps

    @cached_property
    def _groupings(self) -> list[tuple[list[list[int]], list[tuple[int, int]]]]:
        """Ways to group the tiles, each with the places and the bytes of scores of every group."""
        if not self.blocks:
            return [([[0]], [(self.positions, 0)])]  # a list's one tile is part of the workspace
        groupings = []
        tiles_across = -(-self.positions // self.width)
        for across in sorted(
            {-(-tiles_across // parts) for parts in (1, 2, 3, 4, 6, 8, 16, 64, tiles_across)}
        ):
            groups = group_blocks(self.blocks, across * self.width)
            needs = []
            for group in ([self.blocks[index] for index in group] for group in groups):
                spans = [span for block in group for span in (block.rows, block.columns)]
                needs.append((len(positions_of(spans)), padded(4 * sum(block.area for block in group))))
            groupings.append((groups, needs))
        return groupings

    def _split(self, item: Item, room: int) -> Step | None:
        """Of the ways to split one item by columns and by images, the one that runs the fewest images."""
        width, length, options = item.comparator.width, item.comparator.length, []
        itemsize = template_dtype(item.comparator, self.backend).itemsize
        for groups, needs in self._groupings:
            most = min(
                (room - BUFFER_ALIGN - scores) // (positions * itemsize) for positions, scores in needs
            )
            most -= most % ALIGN
            if most <= 0:
                continue
            unit = length if length <= most else 1  # whole slices where one fits
            rounds = -(-width // (most - most % unit))
            columns = -(-width // (rounds * unit)) * unit
            held = max(
                padded(positions * aligned(columns) * itemsize) + scores for positions, scores in needs
            )
            options.append(Step(((item,),), groups, columns, sum(positions for positions, _ in needs), held))
        return min(options, key=lambda step: (step.images * step.rounds, step.passes), default=None)
