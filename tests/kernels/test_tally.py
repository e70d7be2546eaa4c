"""Every form of the tally counts as comparing each score with each mark does."""

import numpy as np
import pytest
import torch

from earsweep.core.ops import choose_op
from earsweep_kernels import tally_numba
from earsweep_kernels.tally import Marks, tally_torch

pytestmark = pytest.mark.quick

CASES = {
    "smooth": lambda random, count: random.normal(size=count),
    "ties": lambda random, count: random.integers(-3, 4, count) / 3,
    "equal": lambda random, count: np.ones(count),
    "near one": lambda random, count: 1 - 1e-6 * random.random(count),
    "one bucket": lambda random, count: -0.3 - 1e-4 * random.random(count),
    "outliers": lambda random, count: random.standard_cauchy(count) ** 3,
    "signed zeros": lambda random, count: random.choice([-0.0, 0.0, 1e-30, -1e-30], count),
}


def count(tally, scores, marks, device):
    slots = torch.zeros(2 * len(marks) + 1, dtype=torch.int64, device=device)
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    tally(torch.tensor(scores, device=device), Marks.of(torch.tensor(marks, device=device), 64), slots, sums)
    return slots.cpu().numpy(), sums.cpu().numpy()


@pytest.mark.parametrize("size", [1, 300])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_twin", [False, True])
def test_each_score_goes_to_its_slot(request, device, monkeypatch, is_twin, case, size):
    monkeypatch.setattr(tally_numba, "CHUNK", 700)
    tally = tally_torch if is_twin else choose_op("tally", device)
    if device.type == "cuda" and "gpu" in request.fixturenames:
        request.getfixturevalue("gpu").triton_launches.clear()  # so that this launch is interpreted too
    random = np.random.default_rng(size)
    scores, marks = CASES[case](random, 5000).astype("f4"), np.sort(CASES[case](random, size).astype("f4"))
    scores[::7] = -np.inf
    slots, sums = count(tally, scores, marks, device)
    kept = scores[scores > -np.inf, None]
    expected = 2 * (marks < kept).sum(1) + (marks == kept).any(1)
    np.testing.assert_array_equal(slots, np.bincount(expected, minlength=len(slots)))
    distances = kept.astype(float) - marks[size // 2]
    assert sums[1] == pytest.approx(np.square(distances).sum(), rel=1e-4, abs=1e-30)
    assert sums[0] == pytest.approx(distances.sum(), abs=1e-4 * np.abs(distances).sum())


def test_a_nan_is_not_counted_and_shows_in_the_sums(device):
    slots, sums = count(choose_op("tally", device), np.array([0, np.nan, 2], "f4"), np.ones(1, "f4"), device)
    assert slots.tolist() == [1, 0, 1] and np.isnan(sums).all()
