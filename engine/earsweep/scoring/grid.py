"""Cut the upper triangle of the score matrix into blocks, each of which becomes a tile.

Rows and columns are positions: a sample's index once the samples are sorted by subject (`AllPairs.order`).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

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
    def pairs(self) -> int:
        height = len(self.rows)
        return height * len(self.columns) - self.on_diagonal * height * (height + 1) // 2

    @property
    def area(self) -> int:
        """The number of scores that it takes in memory, with each row padded."""
        return len(self.rows) * aligned(len(self.columns))


def cut_triangle(ends: np.ndarray, height: int, width: int) -> list[Block]:
    """Cover each pair once with blocks, and list those that may hold genuine pairs first.

    `ends` gives, for each position, the position at which its subject ends. `width` is a multiple of
    `height`, and no block crosses a multiple of `width`. A strip of rows starts with a square on the
    diagonal, then a sliver for the subject that its lower edge cuts.
    """
    count, blocks = len(ends), []
    for top in range(0, count, height):
        rows = range(top, min(top + height, count))
        pure = min(aligned(int(ends[rows[-1]])), count)  # from here on, impostors only
        cuts = {top, rows.stop, pure, count, *range((top // width + 1) * width, count, width)}
        blocks += [Block(rows, range(left, right), left < pure) for left, right in pairwise(sorted(cuts))]
    return sorted(blocks, key=lambda block: not block.mixed)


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
