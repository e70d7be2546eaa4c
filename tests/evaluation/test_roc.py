import numpy as np
import pytest
import torch

from earsweep.evaluation.curve import MAX_POINTS
from earsweep.evaluation.roc import roc
from earsweep.scoring.tally import Counts
from tests.support import REFERENCE, plain_metrics

pytestmark = pytest.mark.quick


def curve(genuine, impostor):
    genuine, impostor = (torch.tensor(np.sort(scores), dtype=torch.float32) for scores in (genuine, impostor))
    below, up_to = (torch.searchsorted(impostor, genuine, side=side) for side in ("left", "right"))
    return roc(Counts(genuine, below, up_to, len(impostor), torch.tensor(False), torch.zeros(2)))


@pytest.mark.parametrize(
    ("genuine", "impostor", "eer", "auc"),
    [
        ([1, 1, 1, 1], [0, 0, 0, 1], 0.2, 0.875),
        ([3, 3], [3, 3, 3], 0.5, 0.5),
        ([2], [1], 0, 1),
        ([1], [2], 1, 0),
    ],
)
def test_worked_examples(genuine, impostor, eer, auc):
    found = curve(genuine, impostor)
    assert (found.eer, found.auc) == pytest.approx((eer, auc), abs=1e-12)


@pytest.mark.parametrize("seed", range(60))
def test_figures_equal_scikit_learns_and_every_kept_point_is_true(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, [5, 60, 5000][seed % 3], 2)
    steps = [1, 4, 1e6][seed // 3 % 3]  # few steps, many ties
    genuine, impostor = (
        np.float32(np.round(random.normal(mean, 1, size) * steps))
        for mean, size in zip((random.uniform(-1, 3), 0), sizes, strict=True)
    )
    found = curve(genuine, impostor)
    expected = plain_metrics(np.arange(sizes.sum()) < sizes[0], np.r_[genuine, impostor])
    assert (found.eer, found.auc) == pytest.approx(expected, abs=1e-12)

    assert len(found.fmr) <= MAX_POINTS
    np.testing.assert_allclose(found.fmr, (impostor >= found.thresholds[:, None]).mean(1), atol=1e-12)
    np.testing.assert_allclose(found.fnmr, (genuine < found.thresholds[:, None]).mean(1), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "eer", "auc"),
    [
        ("exp1", 0.0809166, 0.9650049),
        ("exp2", 0.0444444, 0.9925900),
        ("exp3", 0.1170227, 0.9087595),
        ("nonsep", 0.1166667, 0.9326000),
    ],
)
def test_public_score_sets(name, eer, auc):
    if not REFERENCE.exists():
        pytest.skip("the reference score files are absent")
    files = (REFERENCE / "scores" / f"{name}-{kind}.txt" for kind in ("genuine", "impostor"))
    found = curve(*(np.loadtxt(file, ndmin=2)[:, -1] for file in files))
    assert (found.eer, found.auc) == pytest.approx((eer, auc), abs=1e-6)
