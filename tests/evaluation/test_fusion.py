from itertools import combinations

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from earsweep.evaluation import fusion
from earsweep.evaluation.eer import sorted_eer
from earsweep.evaluation.fusion import ScoreTable, person_folds, search
from earsweep.evaluation.nested import Folds, SearchSpace
from tests.support import plain_metrics

pytestmark = pytest.mark.quick

GENUINE = np.arange(1500) < 300


def rows(seed, count):
    random = np.random.default_rng(seed)
    noise = random.standard_t(5, (count, 1500)) + random.normal(size=(count, 1)) * random.normal(size=1500)
    return (0.9 + 0.01 * (noise + random.uniform(0, 2, (count, 1)) * GENUINE)).astype(np.float32)


def plain_fusion(scores):
    model = LogisticRegression(class_weight="balanced", C=1e4, tol=1e-10)
    standard = ((scores.T - scores.mean(1)) / scores.std(1)).astype(float)
    return model.fit(standard, GENUINE).decision_function(standard)


@pytest.mark.parametrize("seed", range(12))
def test_batched_eer_is_exact_with_ties(seed, device):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 40, 2)
    a, b = (np.sort(random.normal(random.uniform(-2, 2, (30, 1)), 1, (30, n)).round(seed % 3)) for n in sizes)
    expected = [plain_metrics(np.arange(sizes.sum()) < sizes[0], row)[0] for row in np.hstack([a, b])]
    found = sorted_eer(torch.tensor(a, device=device), torch.tensor(b, device=device))
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_the_search_finds_scikit_learns_winner_and_weights(device, monkeypatch):
    monkeypatch.setattr(fusion, "FITTED", 15)
    scores, pairs = rows(0, 12), np.array(list(combinations(range(12), 2)))
    columns = ScoreTable.of(scores, GENUINE, device)
    ranking = search(columns, pairs)
    best = ranking.order[0]
    assert ranking.fitted[best] and not ranking.fitted.all()
    assert ranking.eer[best] == pytest.approx(
        min(plain_metrics(GENUINE, plain_fusion(scores[p]))[0] for p in pairs), abs=0.001
    )
    *weights, offset = columns.raw(pairs[best], ranking.weights[best])
    np.testing.assert_allclose(
        weights @ scores[pairs[best]] + offset, plain_fusion(scores[pairs[best]]), atol=0.01
    )


def test_constant_separable_and_identical_columns_fuse(device):
    sound = rows(1, 1)[0]
    scores = np.stack([sound, sound, np.full(1500, 0.3), GENUINE * 1.0, GENUINE + sound]).astype(np.float32)
    pairs = np.array([[0, 1], [0, 2], [2, 2], [3, 3], [0, 3], [2, 4]])
    ranking = search(ScoreTable.of(scores, GENUINE, device), pairs)
    alone = plain_metrics(GENUINE, sound)[0]
    assert np.isfinite(ranking.weights).all() and ranking.eer == pytest.approx([alone, alone, 0.5, 0, 0, 0])


def test_a_folds_own_scores_do_not_touch_its_choice():
    scores, within = rows(2, 6), np.arange(1500) % 5
    space, trial_folds = (
        SearchSpace(np.array([[0, 1], [0, 2], [1, 2]]), [np.array([3, 4, 5])]),
        np.c_[within, within],
    )
    trial_folds[-100:, 1] = (within[-100:] + 1) % 5  # these cross

    def choices(scores):
        return Folds(ScoreTable.of(scores, GENUINE, torch.device("cpu")), trial_folds, GENUINE).choose(space)

    before, spoilt = choices(scores)[0], scores.copy()
    # Permutations, so that the standardisation stays.
    spoilt[:, 1400:] = scores[:, 1400:][:, ::-1]
    spoilt[:, :1400:5] = scores[:, :1400:5][:, ::-1]
    after = choices(spoilt)[0]
    assert (before.combination == after.combination).all() and after.eer > before.eer + 0.1
    np.testing.assert_allclose(before.weights, after.weights, atol=1e-4)


def test_folds_keep_a_person_whole():
    persons = np.arange(115) % 23
    folds = person_folds(persons)
    assert len(set(zip(persons, folds, strict=True))) == 23 and sorted(np.bincount(folds)) == [
        20,
        20,
        25,
        25,
        25,
    ]
