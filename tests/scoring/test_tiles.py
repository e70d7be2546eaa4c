"""The tiles of all pairs and of a list, with the reducers that keep scores."""

import numpy as np
import pytest
import torch

from earsweep.data.pairs import ListedPairs, numbered_pairs
from earsweep.data.trials import trial_list
from earsweep.scoring.backend import choose_backend
from earsweep.scoring.list_tile import ListTile
from earsweep.scoring.reducers import AllScores, TrialScores
from earsweep.scoring.tiles import block_tiles
from tests.scoring.cases import KINDS, computed, drawn_case

pytestmark = pytest.mark.quick


def check_tiles(tiles, protocol, trials, case, device):
    everything = np.full(protocol.total, np.nan, np.float32)
    sample, genuine, kept = TrialScores(len(trials.pairs), device), [], []
    for tile in tiles:
        scores = computed(tile, protocol, case.values, device)
        sample.add(tile, scores)
        AllScores(everything).add(tile, scores)
        genuine += scores[tile.genuine].tolist()
        tile.blank(scores, -np.inf)
        kept += [score for score in scores.tolist() if score != -np.inf]
    numbered = np.concatenate([pairs for _, pairs in numbered_pairs(protocol, 100)])
    np.testing.assert_array_equal(everything, case.matrix[tuple(numbered.T)])
    np.testing.assert_array_equal(sample.scores.cpu(), case.matrix[tuple(trials.pairs.T)])
    np.testing.assert_array_equal(np.sort(genuine), np.sort(case.scores[case.genuine]))
    np.testing.assert_array_equal(np.sort(kept), np.sort(case.scores))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_tiles_hold_each_pairs_score_and_nothing_else(kind, seed, tune):
    tune(MASKED_ROWS=5, PATCH_VALUES=3)
    case, backend = drawn_case(kind, seed), choose_backend(torch.device("cpu"))
    trials = trial_list(case.protocol, 40)
    tiles = block_tiles(case.protocol, case.blocks, trials, backend)
    check_tiles(tiles, case.protocol, trials, case, backend.device)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gather_cost", [-(10**6), 10**6], ids=["gathered", "squares"])
def test_a_list_tile_scores_pairs_in_any_order_and_with_repeats(gather_cost, seed, tune):
    tune(GATHER_COST=gather_cost, PATCH_ROWS=4, PATCH_COLUMNS=6, PATCH_VALUES=3, SQUARE=16)
    case, backend = drawn_case("members", seed), choose_backend(torch.device("cpu"))
    random = np.random.default_rng(seed)
    case.pairs = random.permuted(random.choice(case.pairs, 150), axis=1)
    protocol = ListedPairs(case.protocol.subjects, case.pairs)
    trials = trial_list(protocol, 40)
    check_tiles([ListTile(protocol, trials, backend)], protocol, trials, case, backend.device)
