import json
from itertools import combinations, product

import numpy as np
import pytest
import torch

import earsweep
from earsweep import EarsweepError
from earsweep.data import trials
from tests.support import call, plain_metrics, read_csv

pytestmark = pytest.mark.quick

SUBJECTS = np.repeat(np.arange(8), 4)
PATHS = [f"{subject}/{row}.png" for row, subject in enumerate(SUBJECTS)]
PAIRS = np.array([*combinations(range(32), 2)])


@pytest.fixture
def templates():
    random = np.random.default_rng(0)
    return (random.normal(size=(8, 12))[SUBJECTS] + random.normal(size=(32, 12))).astype(np.float32)


def cosines(templates, pairs=PAIRS):
    unit = templates / np.linalg.norm(templates, axis=1, keepdims=True)
    a, b = pairs.T
    return SUBJECTS[a] == SUBJECTS[b], (unit[a] * unit[b]).sum(1)


def with_gradients(values):
    return torch.tensor(values, dtype=torch.bfloat16, requires_grad=True)


@pytest.mark.parametrize("kind", [list, np.uint8, with_gradients, lambda values: [*with_gradients(values)]])
def test_distances_in_memory_give_a_threshold_in_their_own_scale(kind):
    found = earsweep.evaluate(genuine=kind([10, 20, 60]), impostor=kind([50, 70, 90]), distance=True)
    assert (found.eer, found.auc, found.threshold_at_eer) == pytest.approx((1 / 3, 8 / 9, 50))


def test_the_callers_scores_stay_as_they_are_and_nan_counts_as_failed(tmp_path):
    genuine = np.array([0.9, np.nan, 0.4])
    np.save(tmp_path / "impostor.npy", [[0.5], [0.1]])
    found = earsweep.evaluate(genuine=genuine, impostor=tmp_path / "impostor.npy")
    assert (found.auc, found.failed) == (0.5, 1)
    np.testing.assert_equal(genuine, [0.9, np.nan, 0.4])


def similarities():
    random = np.random.default_rng(0)
    return random.beta(5, 3, 300), random.beta(3, 5, 2000)


@pytest.mark.parametrize(
    ("code", "distance"),
    [*product([np.nan, None, -1, -999, -3.4e38], [False, True]), (9999, True), (3.4e38, True)],
)
def test_a_failed_comparison_is_a_non_match_in_every_metric(code, distance):
    genuine, impostor = similarities()
    failed = genuine < 0.45, np.arange(2000) % 50 == 0
    given, lowest = [], []
    for scores, mask in zip((genuine, impostor), failed, strict=True):
        given.append(np.where(mask, code, 1 - scores if distance else scores).tolist())
        lowest.append(np.where(mask, -0.5, scores))
    found = earsweep.evaluate(genuine=given[0], impostor=given[1], distance=distance)
    assert (found.genuine, found.impostor, found.failed) == (300, 2000, failed[0].sum() + 40)
    assert (found.eer, found.auc) == pytest.approx(plain_metrics(np.arange(2300) < 300, np.r_[*lowest]))
    assert found.fnmr_at_1e_2 == (lowest[0] <= np.sort(lowest[1])[-21]).mean()
    assert 0 < found.d_prime < 1.3 and 0 < found.cllr < 2
    if not distance:
        assert earsweep.eer(*given) == pytest.approx(found.eer)


@pytest.mark.plots
def test_a_system_that_mostly_fails_has_an_interval_a_report_and_a_real_threshold(templates, tmp_path):
    genuine, scores = cosines(templates)
    scores[genuine & (scores < np.quantile(scores[genuine], 0.75))] = np.nan
    lines = [f"{a},{b},{score}\n" for (a, b), score in zip(SUBJECTS[PAIRS], scores, strict=True)]
    (tmp_path / "s.csv").write_text("probe_subject_id,bio_ref_subject_id,score\n" + "".join(lines))
    found = earsweep.evaluate(tmp_path / "s.csv", out=tmp_path / "out")
    assert found.eer_low < found.eer == pytest.approx(0.75) and found.eer < found.eer_high
    assert found.threshold_at_eer in scores.tolist()
    page = (tmp_path / "out/report.html").read_text()
    assert "The EER is 75.00%" in page and "count as non-matches" in page


def test_several_codes_in_one_file_all_count_as_failed():
    assert earsweep.evaluate(genuine=[0.1, 0.2, -1], impostor=[0.8, -999, 0.9], distance=True).failed == 2


def test_a_code_that_would_be_the_best_similarity_is_refused():
    genuine, impostor = similarities()
    with pytest.raises(EarsweepError, match=r"9999 lies far above.*nan"):
        earsweep.evaluate(genuine=[*genuine, 9999], impostor=impostor)


def test_scores_at_the_end_of_their_own_scale_are_no_codes():
    assert not earsweep.evaluate(genuine=[1, 1, -1], impostor=[-1, 0, -1]).failed
    assert not earsweep.evaluate(genuine=[0.9, 0.2], impostor=[-1, -0.4]).failed
    assert not earsweep.evaluate(genuine=[*range(50, 100)], impostor=[*range(60)]).failed


def test_scores_that_are_the_wrong_way_round_are_refused_and_chance_is_not():
    genuine, impostor = similarities()
    with pytest.raises(EarsweepError, match="Add --distance"):
        earsweep.evaluate(genuine=1 - genuine, impostor=1 - impostor)
    with pytest.raises(EarsweepError, match="Leave out --distance"):
        earsweep.evaluate(genuine=genuine, impostor=impostor, distance=True)
    with pytest.raises(EarsweepError, match="Negate them"):
        earsweep.eer(1 - genuine, 1 - impostor)
    assert 0.4 < earsweep.evaluate(genuine=impostor[:300] - 0.03, impostor=impostor).auc < 0.5
    assert earsweep.eer([0.1, 0.2], [0.3, 0.4]) == 1


def test_templates_from_memory_and_from_a_file_with_labels(templates, tmp_path):
    np.save(tmp_path / "x.npy", templates)
    (tmp_path / "x.csv").write_text("path,subject\n" + "".join(f"{path},{path[0]}\n" for path in PATHS))
    printed = call("evaluate", tmp_path / "x.npy", "--labels", tmp_path / "x.csv", "--json").stdout
    genuine, scores = cosines(templates)
    expected = earsweep.evaluate(genuine=scores[genuine], impostor=scores[~genuine])
    for found in (
        json.loads(printed),
        vars(earsweep.evaluate(templates=templates, subjects=SUBJECTS)),
        vars(earsweep.evaluate(torch.tensor(templates, requires_grad=True), subjects=SUBJECTS.tolist())),
    ):
        assert (found["eer"], found["auc"]) == pytest.approx(plain_metrics(genuine, scores))
        assert found["threshold_at_eer"] == pytest.approx(expected.threshold_at_eer, abs=1e-6)


def test_the_threshold_is_measured_on_all_pairs_where_the_trial_list_is_a_sample(templates, monkeypatch):
    monkeypatch.setattr(trials.trial_list, "__defaults__", (5,))
    found = earsweep.evaluate(templates, subjects=SUBJECTS)
    genuine, scores = cosines(templates)
    assert (scores[genuine] < found.threshold_at_eer).mean() == pytest.approx(found.eer, abs=1 / 48)


def test_a_template_file_on_a_pair_list(templates, tmp_path):
    np.savez(tmp_path / "t.npz", templates=templates, paths=PATHS, subjects=SUBJECTS)
    pairs = PAIRS[::3]
    (tmp_path / "pairs.csv").write_text(
        "path_a,path_b\n" + "".join(f"{PATHS[a]},{PATHS[b]}\n" for a, b in pairs)
    )
    found = earsweep.evaluate(tmp_path / "t.npz", protocol=tmp_path / "pairs.csv")
    assert (found.eer, found.auc) == pytest.approx(plain_metrics(*cosines(templates, pairs)))
    assert found.genuine + found.impostor == len(pairs)


def test_skipped_templates_are_listed(templates, tmp_path):
    templates[5] = 0
    np.savez(tmp_path / "t.npz", templates=templates, paths=PATHS, subjects=SUBJECTS)
    assert [entry.path for entry in earsweep.evaluate(tmp_path / "t.npz").skipped] == ["1/5.png"]
    assert "1/5.png" in call("evaluate", tmp_path / "t.npz", "--out", tmp_path / "out").stdout
    assert [line["path"] for line in read_csv(tmp_path / "out/skipped.csv")] == ["1/5.png"]
    assert "1/5.png" not in (tmp_path / "out/report.html").read_text()


LISTS = {"genuine": [1], "impostor": [0]}
ARRAY = {"templates": np.eye(4), "subjects": [1, 1, 2, 2]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "Give either"),
        ({"genuine": [1]}, "Give either"),
        (LISTS | ARRAY, "Give either"),
        (ARRAY | {"scores": np.eye(4)}, "Give either"),
        (ARRAY | {"impostor": [0]}, "Give either"),
        (ARRAY | {"distance": True}, "--distance"),
        (LISTS | {"subjects": [1, 2]}, "--subjects is for templates"),
        (LISTS | {"protocol": "first-second"}, "--protocol is for templates"),
        ({"scores": __file__, "labels": __file__}, "--labels is for templates"),
        (LISTS | {"impostor": [0, np.inf]}, "impostor: the score at index 1 is infinite"),
    ],
)
def test_settings_that_have_no_use_together_are_refused(settings, cause):
    with pytest.raises(EarsweepError, match=cause):
        earsweep.evaluate(**settings)


def test_help_shows_placeholders_and_no_types():
    text = call("evaluate", "--help").stdout + call("--help").stdout
    assert "FILE" in text and "<bool>" not in text and "<str>" not in text
