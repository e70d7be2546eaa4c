from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial import ConvexHull
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import roc_curve

import earsweep
from bench.accuracy.intervals import simulated_set
from earsweep import EarsweepError
from earsweep.evaluation import curve, eer, intervals, sorted_scores
from earsweep.evaluation.intervals import Bootstrap, paired_test
from earsweep.evaluation.metrics import all_metrics, sorted_parts
from earsweep.evaluation.rates import allowed_false_matches, lowest_threshold
from tests.support import REFERENCE, plain_metrics

pytestmark = pytest.mark.quick


def drawn(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, [9, 300, 9000][seed % 3], 2) + np.array([0, 1000 * (seed % 2)])
    scores = np.r_[random.normal(random.uniform(-1, 4), 1, sizes[0]), random.normal(0, 1.5, sizes[1])]
    return np.arange(sizes.sum()) < sizes[0], scores.round([0, 1, 12, 12][seed % 4])


def write_lists(folder, genuine, scores):
    for name, mask in (("genuine", genuine), ("impostor", ~genuine)):
        np.savetxt(folder / name, scores[mask])
    return {name: folder / name for name in ("genuine", "impostor")}


@pytest.mark.parametrize("seed", range(36))
def test_figures_agree_with_scikit_learn(seed, tmp_path):
    genuine, scores = drawn(seed)
    if plain_metrics(genuine, scores)[1] < 0.4:  # scores that are clearly reversed are refused
        scores = -scores
    distance = seed % 5 == 0
    found = earsweep.evaluate(
        **write_lists(tmp_path, genuine, -scores if distance else scores), distance=distance
    )
    assert (found.eer, found.auc) == pytest.approx(plain_metrics(genuine, scores), abs=1e-12)

    fmr, hits, _ = roc_curve(genuine, scores, drop_intermediate=False)
    facets = ConvexHull(np.c_[np.r_[fmr, 1], np.r_[1 - hits, 1]], qhull_options="QJ").equations
    lower = facets[facets[:, :2].sum(1) < -0.5]
    assert found.eer_rocch == pytest.approx((-lower[:, 2] / lower[:, :2].sum(1)).max(), abs=1e-6)

    shares = np.where(genuine, 0.5 / genuine.sum(), 0.5 / (~genuine).sum())
    chance = IsotonicRegression().fit_transform(scores, genuine, sample_weight=shares)
    assert found.min_cllr == pytest.approx(-shares @ np.log2(np.where(genuine, chance, 1 - chance)), abs=1e-9)
    assert found.cllr == pytest.approx(shares @ np.log2(1 + np.exp(np.where(genuine, -scores, scores))))
    expected = 1 - hits[fmr <= 0.01].max() if (~genuine).sum() >= 1000 else None
    assert found.fnmr_at_1e_2 == pytest.approx(expected) and found.fnmr_at_1e_4 is None

    def gap(threshold):
        return abs((scores[~genuine] >= threshold).mean() - (scores[genuine] < threshold).mean())

    threshold = -found.threshold_at_eer if distance else found.threshold_at_eer
    assert threshold in scores and gap(threshold) == pytest.approx(abs(fmr + hits - 1)[1:].min(), abs=1e-12)


@pytest.mark.parametrize("seed", range(36))
def test_sorted_scores_give_what_a_tally_gives(seed, monkeypatch):
    monkeypatch.setattr(sorted_scores, "IN_CACHE", [2, 50, 700][seed % 3])
    genuine, scores = drawn(seed)
    expected_roc, expected = all_metrics(scores[genuine], [scores[~genuine]])
    roc, found = sorted_scores.SortedScores(scores, genuine).measure()
    np.testing.assert_array_equal(scores, drawn(seed)[1])
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    np.testing.assert_equal(vars(roc), vars(expected_roc))


def test_a_hull_whose_last_point_hides_a_long_arc():
    x = np.arange(100)
    assert curve.lower_hull(np.r_[np.c_[x, x**2], [[10**6, 99**2]]]).tolist() == [[0, 0], [10**6, 99**2]]


def test_a_sample_of_a_long_file_gives_nearly_the_same_intervals(monkeypatch):
    people, genuine, scores = simulated_set(np.random.default_rng(0), 40, 5)
    whole = intervals.resample_scores(scores, genuine, people)
    monkeypatch.setattr(intervals, "MAX_RESAMPLED", 10_000)
    monkeypatch.setattr(intervals, "SAMPLED_PER_CLASS", 8000)
    sampled = intervals.resample_scores(scores, genuine, people)
    assert 0 < abs(sampled.auc.std() / whole.auc.std() - 1) < 0.1


def test_batches_of_impostors_add_up():
    genuine, scores = drawn(5)
    whole = all_metrics(scores[genuine], [scores[~genuine]])[1]
    assert all_metrics(scores[genuine], np.array_split(scores[~genuine], 7))[1] == pytest.approx(whole)


@pytest.mark.parametrize(
    ("name", "eer", "auc"),
    [
        ("exp1", 0.0809166, 0.9650049),
        ("exp2", 0.0444444, 0.99259),
        ("exp3", 0.1170227, 0.9087595),
        ("nonsep", 0.1166667, 0.9326),
    ],
)
def test_public_score_sets(name, eer, auc):
    if not REFERENCE.exists():
        pytest.skip("the public score files are not here")
    found = earsweep.evaluate(
        **{kind: REFERENCE / "scores" / f"{name}-{kind}.txt" for kind in ("genuine", "impostor")}
    )
    assert (found.eer, found.auc) == pytest.approx((eer, auc), abs=1e-6)
    assert name != "nonsep" or found.eer_rocch == pytest.approx(0.1163636, abs=1e-6)


def test_a_resample_weighs_people_as_defined():
    people, genuine, scores = simulated_set(np.random.default_rng(0), 12, 3)
    resampler = Bootstrap(people, genuine, resamples=3)
    moved, (a, b) = resampler(scores), people.T
    for index, counts in enumerate(resampler._weights.T[1:].astype(int)):
        repeats = np.where(a == b, counts[a], counts[a] * counts[b])
        expected = np.subtract(
            plain_metrics(genuine.repeat(repeats), scores.repeat(repeats)), plain_metrics(genuine, scores)
        )
        assert (moved.eer[index], moved.auc[index]) == pytest.approx(expected, abs=1e-9)


def test_the_paired_test_tells_a_better_row_and_seldom_an_equal_one():
    random, better, equal = np.random.default_rng(0), [], []
    for _ in range(20):
        people, genuine, scores = simulated_set(random, 30, 5)
        rows = [scores, *(scores + 2 * scores.std() * random.normal(size=(2, len(scores))))]
        resampler = Bootstrap(people, genuine, resamples=200)
        eer, moves = [plain_metrics(genuine, row)[0] for row in rows], [resampler(row).eer for row in rows]
        better.append(paired_test(eer[1] - eer[0], moves[1] - moves[0])["p"] < 0.05)
        equal.append(paired_test(eer[2] - eer[1], moves[2] - moves[1])["p"] < 0.05)
    assert all(better) and sum(equal) <= 3


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("sample", [3, 2**17])  # three scores mislead, and all scores do not
def test_the_eer_alone_is_exact(seed, sample, monkeypatch):
    monkeypatch.setattr(eer, "SAMPLE", sample)
    genuine, scores = drawn(seed)
    assert eer.exact_eer(scores[genuine], scores[~genuine]) == pytest.approx(
        plain_metrics(genuine, scores)[0], abs=1e-12
    )
    with pytest.raises(FloatingPointError):
        eer.exact_eer(scores[genuine], np.r_[scores[~genuine], np.nan])


@pytest.mark.parametrize("one_round", [False, True])
@pytest.mark.parametrize("total", [1, 2, 16, 17, 24, 25, 26, 1000])
def test_the_eer_rank_is_found_wherever_it_lies(total, one_round, device):
    """In row k, all impostors lie between the genuine ranks k - 1 and k. Products would overflow int64."""
    impostors, expected = 2**62, np.arange(total)[:, None]
    for convert in (np.asarray, partial(torch.as_tensor, device=device)):
        up_to = partial(lambda first, ranks: (ranks >= first) * impostors, convert(expected))
        found = eer.eer_rank(convert(np.zeros((total, total))), up_to, impostors, one_round)
        assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("seed", range(12))
def test_a_threshold_keeps_to_its_fmr_and_no_lower_one_does(seed):
    impostor = np.sort(drawn(seed)[1]).astype(np.float32)
    for percent in (1, 29, 99):
        allowed = allowed_false_matches(percent / 100, len(impostor))
        threshold = lowest_threshold(impostor, allowed)
        assert allowed == percent * len(impostor) // 100 and threshold.dtype == np.float32
        assert (impostor >= threshold).sum() <= allowed < (impostor >= np.nextafter(threshold, -np.inf)).sum()


@pytest.mark.parametrize("kind", [list, np.float16, np.int32, torch.tensor, np.atleast_2d])
def test_the_eer_takes_scores_as_users_hold_them(kind):
    genuine, scores = drawn(4)  # whole numbers, which every kind holds exactly
    found = earsweep.eer(kind(scores[genuine]), kind(scores[~genuine]))
    assert type(found) is float and found == pytest.approx(plain_metrics(genuine, scores)[0], abs=1e-12)


@pytest.mark.parametrize(
    ("impostor", "message"),
    [
        ([], "impostor: needs at least one score"),
        (["0.5"], "impostor: .* numbers only"),
        ([[1, 2], [3]], "impostor: not an array"),
        (np.ma.masked_equal([1, -1], -1), "compressed"),
        ([np.nan], "impostor: every score is NaN"),
    ],
)
def test_the_eer_refuses_what_is_no_score(impostor, message):
    with pytest.raises(EarsweepError, match=message):
        earsweep.eer([0.5], impostor)


def test_impostors_that_are_sorted_in_parts_give_the_same_figures(tune):
    random = np.random.default_rng(0)
    genuine, impostor = random.normal(1, 1, 40).round(1), random.normal(0, 1, 5000).round(1)
    whole = all_metrics(genuine, [impostor])[1]
    tune(MIN_SORT_PART=1)
    assert sorted_parts(len(impostor), len(genuine)) > 1
    assert all_metrics(genuine, [impostor])[1] == pytest.approx(whole, abs=1e-12)
