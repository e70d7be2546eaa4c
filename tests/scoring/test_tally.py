"""The tally, and the ranks that it feeds."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from earsweep.data.pairs import AllPairs
from earsweep.data.trials import trial_list
from earsweep.scoring.backend import choose_backend
from earsweep.scoring.grid import cut_triangle
from earsweep.scoring.ranks import RankLayout, Ranks
from earsweep.scoring.tally import ScoreCounter, Tally
from earsweep.scoring.tiles import block_tiles
from tests.scoring.cases import KINDS, computed, drawn_case

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")


def tallied(case):
    protocol, backend = case.protocol, choose_backend(CPU)
    tiles = block_tiles(protocol, case.blocks, trial_list(protocol), backend)
    layout = RankLayout.of(protocol, case.blocks, CPU)
    batch = sum(tile.area for tile in tiles if tile.mixed) + max(tile.area for tile in tiles)
    tally = Tally(protocol.count(True), protocol.count(False), batch, backend, layout and Ranks(layout, CPU))
    for tile in tiles:
        tally.add(tile, computed(tile, protocol, case.values, CPU))
    return *tally.counts(), tally.ranks


@pytest.mark.parametrize("seed", range(6))
def test_scores_are_counted_below_and_up_to_marks_that_tie(seed):
    random = np.random.default_rng(seed)
    marks = np.sort(random.normal(size=random.integers(1, 50)).round(seed % 3)).astype(np.float32)
    scores = random.normal(0, 2, 500).round(seed % 3).astype(np.float32)
    counter = ScoreCounter(torch.tensor(marks), choose_backend(CPU))
    for part in np.split(np.r_[scores, np.float32([-np.inf] * 3)], [0, 7, 300]):
        counter.add(torch.tensor(part))
    below, up_to, total = counter.totals()
    assert below.tolist() == (scores < marks[:, None]).sum(1).tolist()
    assert up_to.tolist() == (scores <= marks[:, None]).sum(1).tolist()
    assert total == len(scores)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_tally_counts_each_impostor_against_each_genuine_score(kind, in_batches, seed, tune):
    tune(TALLY_IN_BATCHES=in_batches)
    case = drawn_case(kind, seed)
    genuine, impostor = np.sort(case.scores[case.genuine]), case.scores[~case.genuine]
    counts, counted, _ = tallied(case)
    assert counts.genuine.tolist() == genuine.tolist() and counted == len(impostor) and not counts.has_nan
    assert counts.below.tolist() == (impostor < genuine[:, None]).sum(1).tolist()
    assert counts.up_to.tolist() == (impostor <= genuine[:, None]).sum(1).tolist()
    centred = impostor - genuine[len(genuine) // 2]
    assert counts.moments.tolist() == pytest.approx([centred.sum(), (centred**2).sum()])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", KINDS[:4])
def test_a_rank_counts_each_subject_once_that_beats_or_ties_the_probes_own(kind, seed):
    case = drawn_case(kind, seed)
    subjects, (a, b) = case.protocol.subjects, case.pairs.T
    best = np.full((len(subjects), subjects.max() + 1), -np.inf)
    np.maximum.at(best, (np.r_[a, b], subjects[np.r_[b, a]]), np.tile(case.scores, 2))
    own = best[np.arange(len(subjects)), subjects]
    expected = np.array([(best[row] >= own[row]).sum() for row in case.protocol.order if own[row] > -np.inf])
    *_, ranks = tallied(case)
    assert ranks.ranks().tolist() == expected.tolist()
    places = np.arange(len(set(subjects[case.protocol.order]))) + 1
    np.testing.assert_allclose(ranks.cmc(expected), (expected <= places[:, None]).mean(1))


def test_a_nan_among_the_impostors_is_noticed():
    case = drawn_case("all", 0)
    protocol = AllPairs(np.r_[99, case.protocol.subjects[1:]])  # the first image is in no genuine pair
    case.values[0] = np.nan
    counts, *_ = tallied(replace(case, protocol=protocol, blocks=cut_triangle(protocol, 8, 8).blocks))
    assert counts.has_nan and not counts.genuine.isnan().any()


def test_impostor_tiles_are_refused_before_all_genuine_scores_are_known():
    case = drawn_case("all", 0)
    with pytest.raises(RuntimeError, match="before all genuine scores"):
        tallied(replace(case, blocks=case.blocks[::-1]))
