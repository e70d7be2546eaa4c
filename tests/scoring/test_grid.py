import numpy as np
import pytest

from earsweep.data.pairs import AllPairs
from earsweep.scoring.grid import CrossBlock, cut_strips, cut_triangle, group_blocks, positions_of
from tests.scoring.cases import KINDS, drawn_case

pytestmark = pytest.mark.quick


def coverage(blocks, protocol):
    """Count the blocks that hold each pair of samples, in either order."""
    counts = np.zeros((len(protocol.subjects),) * 2, int)
    for block in blocks:
        if isinstance(block, CrossBlock):
            a, b = np.meshgrid(protocol.firsts[block.firsts], protocol.seconds[block.seconds])
            kept = b != a + 1  # a subject's own second image
        else:
            a, b = np.meshgrid(block.rows, block.columns)
            kept = a < b
            assert kept.sum() == block.pairs
            kept &= b < protocol.limits[a]
        np.add.at(counts, (protocol.order[a[kept]], protocol.order[b[kept]]), 1)
    return counts + counts.T


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", KINDS)
def test_blocks_cover_every_pair_once_and_the_first_hold_the_genuine_ones(kind, seed):
    case = drawn_case(kind, seed)
    assert (coverage(case.blocks, case.protocol)[tuple(case.pairs.T)] == 1).all()
    mixed = case.blocks[: sum(block.mixed for block in case.blocks)]
    assert all(block.mixed for block in mixed)
    assert coverage(mixed, case.protocol)[tuple(case.pairs[case.genuine].T)].all()


@pytest.mark.parametrize("count", [2, 8, 9, 50])
def test_strips_cover_every_pair_once(count):
    strips = cut_strips(count, range(8, 25, 8), multiprocessors=2)
    np.testing.assert_array_equal(coverage(strips, AllPairs(np.arange(count))), 1 - np.eye(count))


@pytest.mark.parametrize("side", [16, 32, 128])
def test_a_group_of_blocks_needs_the_templates_of_two_squares_at_most(side):
    blocks = cut_triangle(AllPairs(np.random.default_rng(0).integers(9, size=100)), 8, 16).blocks
    groups = group_blocks(blocks, side)
    assert sorted(index for group in groups for index in group) == list(range(len(blocks)))
    assert np.diff([int(blocks[index].mixed) for group in groups for index in group]).max() <= 0
    for group in groups:
        spans = [span for index in group for span in (blocks[index].rows, blocks[index].columns)]
        assert positions_of(spans).tolist() == sorted(set().union(*spans))
        assert len(set(positions_of(spans) // side)) <= 2
