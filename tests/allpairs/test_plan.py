import re

import numpy as np
import pytest
import torch

from earsweep import EarsweepError
from earsweep.allpairs.plan import plan_passes
from earsweep.allpairs.steps import Item
from earsweep.data.pairs import AllPairs
from earsweep.features.layer import Layer
from earsweep.scoring.backend import Backend, choose_backend
from earsweep.scoring.cosine import Cosine

pytestmark = pytest.mark.quick

CPU, GPU = choose_backend(torch.device("cpu")), Backend(torch.device("cuda:0"), torch.float16)
EARVN_SIZED = AllPairs(np.arange(28412) // 173)


def items(shapes, norms=("channel", "whole", "spatial-mean")):
    layers = [Layer(str(depth), "", shape, 0, 0, depth, depth, True, 0) for depth, shape in enumerate(shapes)]
    return [Item(layer, Cosine.of(layer, norm)) for layer in layers for norm in norms]


@pytest.mark.parametrize("backend", [CPU, GPU])
@pytest.mark.parametrize("budget", [6e8, 2e9, 64e9])
def test_every_item_is_planned_once_within_the_budget_however_large(backend, budget):
    wanted = items([(3072, 577), (768, 577), (512, 16), (1000,)])
    plan = plan_passes(wanted, EARVN_SIZED, 3072 * 577, int(budget), backend)
    assert plan.peak <= budget
    planned = [item for step in plan.steps for item in step.items]
    assert len(planned) == len(wanted) and set(planned) == set(wanted)
    covered = np.zeros(28412, int)  # pairs by row
    for block in plan.blocks:
        rows = np.array(block.rows)
        covered[rows] += block.columns.stop - np.maximum(block.columns.start, rows + 1)
    assert (covered == np.arange(28412)[::-1]).all() and sum(b.pairs for b in plan.blocks) == 403_606_666
    for step in plan.steps:
        assert sorted(index for group in step.groups for index in group) == list(range(len(plan.blocks)))


def test_the_pass_that_is_not_full_is_the_shallow_one():
    plan = plan_passes(items([(512, 16)] * 3, ["channel"]), EARVN_SIZED, 200704, 2_900_000_000, CPU)
    assert [[layer.depth for layer in step.layers] for step in plan.steps] == [[0], [1, 2]]


def test_a_budget_below_the_tallies_names_one_that_works():
    with pytest.raises(EarsweepError, match="genuine pairs") as refusal:
        plan_passes(items([(512, 16)]), EARVN_SIZED, 200704, 10**7, CPU)
    enough = int(re.search(r"--memory (\d+)MB", str(refusal.value))[1]) * 10**6
    assert plan_passes(items([(512, 16)]), EARVN_SIZED, 200704, enough, CPU).peak <= enough
