import numpy as np
import pytest
from sklearn.metrics import roc_curve
from sklearn.preprocessing import normalize

from earsweep.evaluation.accept_rates import _enrolments, accept_rates
from earsweep.evaluation.intervals import Bootstrap
from earsweep.evaluation.thresholds import Fold


def fold(counts, seed=0, first=0):
    random = np.random.default_rng(seed)
    subjects = random.permutation(np.repeat(np.arange(len(counts)), counts))
    noise = random.lognormal(-0.3, 0.6, (len(counts), 1))[subjects] * random.normal(size=(len(subjects), 16))
    values = random.normal(size=(len(counts), 16))[subjects] + noise
    return Fold(normalize(values), subjects, subjects + first)


def by_point(*folds):
    return {(rate["enrolled"], rate["fmr"]): rate for rate in accept_rates(folds)}


def gar(genuine, scores, fmr, weights=None):
    false, true, _ = roc_curve(genuine, scores, sample_weight=weights, drop_intermediate=False)
    return true[false <= float(fmr)].max()


@pytest.mark.parametrize("enrolled", [1, 5])
def test_the_rates_are_those_of_a_loop_over_enrolments_and_probes(enrolled):
    folds = fold([12] * 15 + [3, 5]), fold([7] * 20, 1, first=17)
    genuine, scores = [], []
    for templates, subjects, _ in folds:
        enrolments = _enrolments(subjects, enrolled)
        assert len(set(enrolments.ravel())) == (np.bincount(subjects) // enrolled).sum() * enrolled
        for rows in enrolments:
            (subject,) = set(subjects[rows])
            for probe in set(range(rows[0] if enrolled == 1 else 0, len(subjects))) - set(rows):
                genuine.append(subjects[probe] == subject)
                scores.append(max(templates[row] @ templates[probe] for row in rows))
    found = by_point(*folds)
    assert found[enrolled, "1e-2"]["gar"] == pytest.approx(gar(genuine, scores, "1e-2"))
    assert found[enrolled, "1e-2"]["low"] < found[enrolled, "1e-2"]["gar"] < found[enrolled, "1e-2"]["high"]
    expected = pytest.approx(gar(genuine, scores, "1e-3")) if enrolled == 1 else None  # too few impostors
    assert found[enrolled, "1e-3"]["gar"] == expected


def test_a_resample_has_the_rate_of_its_weighted_pairs():
    templates, subjects, _ = fold([10] * 40)
    pairs = np.triu_indices(len(subjects), 1)
    people, scores = subjects[np.stack(pairs, 1)], (templates @ templates.T)[pairs]
    genuine = people[:, 0] == people[:, 1]
    resampler = Bootstrap(people, genuine, 5)
    weights = resampler._weights.astype(int)
    for fmr, deltas in resampler(scores).gar.items():
        whole, *rates = (gar(genuine, scores, fmr, w[resampler._a] * w[resampler._b]) for w in weights.T)
        np.testing.assert_allclose(deltas, np.array(rates) - whole, atol=0.008)
        assert np.abs(deltas).max() > 0.016


def test_what_a_small_set_cannot_measure_is_blank():
    few_images, few_people = by_point(fold([5] * 40)), by_point(fold([30] * 3))
    assert few_images[1, "1e-3"]["low"] is not None and few_images[5, "1e-2"]["gar"] is None
    assert few_people[1, "1e-2"]["gar"] > 0 and few_people[1, "1e-2"]["low"] is None
    assert by_point(fold([2] * 3))[5, "1e-2"]["gar"] is None


def test_a_rate_with_no_error_has_no_interval():
    subjects = np.repeat(np.arange(30), 2)
    rate = by_point(Fold(np.eye(30)[subjects], subjects, subjects))[1, "1e-2"]
    assert (rate["gar"], rate["low"], rate["high"]) == (1, None, None)
