"""Cut the upper triangle of the score matrix into blocks, each of which becomes a tile.

Rows and columns are positions: a sample's index once the samples are sorted by subject (`AllPairs.order`).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from earsweep.core.batches import split_rows
from earsweep.data.pairs import AllPairs, FirstSecond

ALIGN = 8  # tensor cores want sides and strides that are multiples of this
# The scores that one multiprocessor computes at a time, in cuBLAS's large fp16 kernels.
GEMM_TILE = (128, 256)


def aligned(count: int) -> int:
    """Round up to a multiple of `ALIGN`."""
    return -(-count // ALIGN) * ALIGN


@dataclass(frozen=True)
class Block:
    """A rectangle of the score matrix."""

    rows: range
    columns: range
    mixed: bool  # whether it may hold genuine pairs

    @property
    def on_diagonal(self) -> bool:
        """Whether it starts with a square on the diagonal, of which only the upper part is pairs."""
        return self.rows.start == self.columns.start

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def pairs(self) -> int:
        """The number of pairs that it scores, before any mask."""
        height = len(self.rows)
        return height * len(self.columns) - self.on_diagonal * height * (height + 1) // 2

    @property
    def area(self) -> int:
        """The number of scores that it takes in memory, with each row padded."""
        return self.shape[0] * aligned(self.shape[1])


@dataclass(frozen=True)
class CrossBlock(Block):
    """The first images of the subjects in `rows`, against the second images of those in `columns`."""

    firsts: range  # indices into `FirstSecond.firsts`
    seconds: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.firsts), len(self.seconds)

    @property
    def pairs(self) -> int:
        return len(self.firsts) * len(self.seconds)


class Grid(NamedTuple):
    """The blocks of a protocol, with those that may hold genuine pairs first."""

    blocks: list[Block]
    width: int  # no block crosses a multiple of it


def cut_triangle(protocol: AllPairs, height: int, width: int, band: int | None = None) -> Grid:
    """Cover each pair once with blocks. `width` is a multiple of `height`, and that of `band`.

    A strip of rows starts with a square on the diagonal, then a sliver for the subject that its lower edge
    cuts. Those two are cut again into bands of `band` rows, which leaves fewer scores among genuine ones.
    """
    count = len(protocol.order)
    blocks: list[Block] = []

    def impostors_from(rows: range) -> int:
        return min(aligned(int(protocol.ends[rows[-1]])), int(protocol.limits[rows[-1]]))

    def add(rows: range, start: int, stop: int, mixed: bool) -> None:
        cuts = {start, max(start, rows.stop), stop, *range((start // width + 1) * width, stop, width)}
        blocks.extend(Block(rows, range(left, right), mixed) for left, right in pairwise(sorted(cuts)))

    for strip in split_rows(range(count), height):
        near = impostors_from(strip)
        for rows in split_rows(strip, band or height):
            add(rows, rows.start, impostors_from(rows), mixed=True)
            add(rows, impostors_from(rows), min(near, int(protocol.limits[rows[-1]])), mixed=False)
        add(strip, near, int(protocol.limits[strip[-1]]), mixed=False)
    if isinstance(protocol, FirstSecond):
        for rows, columns in product(split_rows(range(count), height), split_rows(range(count), width)):
            firsts = range(*protocol.firsts.searchsorted([rows.start, rows.stop]))
            seconds = range(*protocol.seconds.searchsorted([columns.start, columns.stop]))
            blocks += [CrossBlock(rows, columns, False, firsts, seconds)] if firsts and seconds else []
    return Grid(sorted(blocks, key=lambda block: not block.mixed), width)


def waves(rows: int, columns: int, multiprocessors: int) -> int:
    """Count the rounds of work that a product takes on a GPU, however cuBLAS orients its tiles."""
    tiles = max(-(-rows // down) * -(-columns // across) for down, across in (GEMM_TILE, GEMM_TILE[::-1]))
    return -(-tiles // multiprocessors)


def cut_strips(count: int, heights: range, multiprocessors: int) -> list[Block]:
    """Cut strips from the diagonal to the last column, with the heights that take the fewest waves.

    A tall strip wastes half of its square on the diagonal, and any strip wastes the rest of its last wave.
    """
    best: dict[int, tuple[int, list[Block]]] = {count: (0, [])}  # from this row down: waves, and strips
    for top in reversed(range(0, count, heights.step)):
        options = []
        for bottom in {min(top + height, count) for height in heights}:
            later, strips = best[bottom]
            strip = Block(range(top, bottom), range(top, count), mixed=True)
            options.append((later + waves(bottom - top, count - top, multiprocessors), [strip, *strips]))
        best[top] = min(options, key=lambda option: (option[0], len(option[1]), len(option[1][0].rows)))
    return best[0][1]


def group_blocks(blocks: Sequence[Block], side: int) -> list[list[int]]:
    """Group the blocks' indices by the square of `side` positions that they lie in, mixed blocks first."""
    if all(block.columns.stop <= side for block in blocks):
        return [list(range(len(blocks)))]
    groups = defaultdict(list)
    for index, block in enumerate(blocks):
        groups[block.mixed, block.rows.start // side, block.columns.start // side].append(index)
    return list(groups.values())


def positions_of(spans: Sequence[range]) -> np.ndarray:
    """List the positions that lie in any of the spans, ascending."""
    covered = np.zeros(max(span.stop for span in spans), bool)
    for span in spans:
        covered[span.start : span.stop] = True
    return np.flatnonzero(covered)
