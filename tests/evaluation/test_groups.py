"""`--same`, `--different` and `--by` against plain NumPy."""

import json
from dataclasses import astuple

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.allpairs import groups
from earsweep.data.pairs import FirstSecond, listed
from earsweep.data.reading import read_samples
from earsweep.store.fingerprint import fingerprint
from earsweep.store.run import RunFolder
from tests.support import call, plain_metrics, read_csv


def kept_by(population, same=(), different=()):
    masks = [population.agree(name) for name in same] + [~population.agree(name) for name in different]
    return np.all([np.ones(len(population.scores), bool), *masks], 0)


@pytest.mark.parametrize(
    "masks",
    [
        {"same": ["side"]},
        {"different": ["session"]},
        {"same": ["side", "gender"], "different": ["session"]},
        {"different": ["side", "session"]},
    ],
    ids=str,
)
def test_masks_keep_the_pairs_that_numpy_keeps(population, sampled, tune, device, tmp_path, masks):
    tune(TILE=(64, 2))
    kept, genuine = kept_by(population, **masks), population.agree("subject")
    given = {"labels": population.labels, "device": device, **masks}
    result = earsweep.sweep(population.file, out=tmp_path / "run", **given)
    for found in (earsweep.evaluate(population.file, **given), result.rows[0]):
        assert (found.genuine, found.impostor) == ((kept & genuine).sum(), (kept & ~genuine).sum())
        expected = plain_metrics(genuine[kept], population.scores[kept])
        assert (found.eer, found.auc) == pytest.approx(expected, abs=1e-9)
    exported = read_csv(earsweep.scores(result.out, out=tmp_path / "scores.csv"))
    assert sorted(float(line["score"]) for line in exported) == pytest.approx(sorted(population.scores[kept]))


def test_the_flags_repeat_and_a_run_resumes_only_with_the_same(population, tmp_path):
    command = "sweep", population.file, "--labels", population.labels, "--out", tmp_path / "run"
    call(*command, "--same", "side", "--same", "Gender")
    assert RunFolder(tmp_path / "run").identity().same == ["side", "gender"]
    assert "same was ['side', 'gender'], now None" in call(*command, code=2).stderr
    assert "has no column `age`" in call(*command, "--different", "age", code=2).stderr
    assert "no genuine pair" in call(*command, "--different", "gender", code=2).stderr


def test_an_unknown_value_is_in_no_pair_and_sides_have_two_spellings(tmp_path, caplog):
    (tmp_path / "l.csv").write_text("subject,side\na,L\na,left\na,\nb,l\nb,R\nb,\n")
    given = {"templates": np.eye(6), "labels": tmp_path / "l.csv"}
    same, different = earsweep.evaluate(**given, same="side"), earsweep.evaluate(**given, different="side")
    assert (same.genuine, same.impostor, different.genuine, different.impostor) == (1, 2, 1, 2)
    assert "2 image(s) have no side" in caplog.text


def plain_groups(population, column, fmr, kept):
    scores, genuine = population.scores, population.agree("subject")
    impostor = scores[kept & ~genuine]
    threshold = next(t for t in np.unique([*scores, 2]) if (impostor >= t).mean() <= fmr)
    for value in np.unique(population.columns[column]):
        within = kept & population.agree(column) & (population.columns[column][population.pairs[0]] == value)
        own, others = scores[within & genuine], scores[within & ~genuine]
        rates = [(others >= threshold).mean(), (own < threshold).mean()]
        if max(len(others) * fmr, (others >= threshold).sum()) < 10:
            rates[0] = np.nan
        if len(impostor) * fmr < 10:
            rates = [np.nan] * 2
        yield len(own), len(others), plain_metrics(genuine[within], scores[within])[0], *rates


def written_groups(folder):
    keys = "genuine", "impostor", "eer", "fmr", "fnmr"
    return [[float(line[key] or "nan") for key in keys] for line in read_csv(folder / "groups.csv")]


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize(
    ("column", "fmr", "masks"),
    [("gender", 0.01, {}), ("side", 0.7, {"different": ["session"]}), ("side", 1e-3, {}), ("side", 1e-5, {})],
)
def test_groups_share_one_threshold_and_count_all_pairs(
    request, population, monkeypatch, device, tmp_path, is_sampled, column, fmr, masks
):
    if is_sampled:
        request.getfixturevalue("sampled")
        monkeypatch.setattr(groups, "MAX_CANDIDATES", 2**14)
    given = {"labels": population.labels, "by": column, "fmr": fmr, "device": device, **masks}
    expected = list(plain_groups(population, column, fmr, kept_by(population, **masks)))
    for command in (earsweep.evaluate, earsweep.sweep):
        result = command(population.file, out=(out := tmp_path / command.__name__), **given)
        np.testing.assert_allclose(written_groups(out), expected, atol=1e-9)
        assert len(result.groups) == len(expected) and all(group.exact for group in result.groups)


@pytest.mark.parametrize("misled", [(1, 2), (2**30, 2**30 + 1)])
def test_a_misleading_sample_only_costs_rounds(population, sampled, monkeypatch, tmp_path, misled):
    monkeypatch.setattr(groups, "_likely_range", lambda *_: misled)
    monkeypatch.setattr(groups, "MAX_CANDIDATES", 2**14)
    earsweep.evaluate(population.file, labels=population.labels, by="gender", fmr=0.01, out=tmp_path / "out")
    expected = list(plain_groups(population, "gender", 0.01, kept_by(population)))
    np.testing.assert_allclose(written_groups(tmp_path / "out"), expected, atol=1e-9)


def test_a_report_scores_again_for_new_groups_and_says_when_it_cannot(population, sampled, tmp_path, caplog):
    run = earsweep.sweep(population.file, labels=population.labels, out=tmp_path / "run").out
    earsweep.report(run, by="gender", fmr=0.01)
    expected = list(plain_groups(population, "gender", 0.01, kept_by(population)))
    np.testing.assert_allclose(written_groups(run), expected, atol=1e-9)
    population.file.unlink()
    assert "All pairs are counted" in earsweep.report(run, by="gender", fmr=0.01).read_text()
    assert "estimates from the trial list" in earsweep.report(run, by="side").read_text()
    assert {line["exact"] for line in read_csv(run / "groups.csv")} == {"False"} and "again" in caplog.text


def test_a_users_own_groups_file_is_never_replaced(population, tmp_path):
    labels = population.labels.rename(tmp_path / "groups.csv")
    earsweep.evaluate(population.file, labels=labels, out=tmp_path)
    with pytest.raises(EarsweepError, match="a file of yours"):
        earsweep.evaluate(population.file, labels=labels, by="side", out=tmp_path, overwrite=True)
    assert labels.read_text().startswith("path,subject")


def test_the_groups_of_a_centred_layer_keep_everyones_mean(request, ears, job, tmp_path):
    lines = (f"{file},{file.parent.name},{file.stem in '12'}\n" for file in sorted(ears.glob("*/*")))
    (data := tmp_path / "set.csv").write_text("path,subject,early\n" + "".join(lines))
    job |= {"layers": "add", "norms": "channel", "centre": True, "by": "early", "fmr": 0.1, "overwrite": True}
    from_trials = written_groups(earsweep.sweep(data, **job).out)
    request.getfixturevalue("sampled")
    np.testing.assert_allclose(written_groups(earsweep.sweep(data, **job).out), from_trials, atol=1e-9)


def test_a_group_without_impostors_has_only_an_fnmr(population, sampled):
    found = earsweep.evaluate(population.file, labels=population.labels, by="subject", fmr=0.1).groups
    assert len(found) == 30 and {(each.impostor, each.eer, each.fmr) for each in found} == {(0, None, None)}
    assert {(each.genuine >= 30, each.fnmr is not None) for each in found} == {(True, True), (False, False)}
    assert 0 < sum(each.false_non_matches for each in found) < 0.5 * sum(each.genuine for each in found)


def test_a_small_group_has_counts_and_no_rates_even_from_a_stored_run(population, tmp_path):
    subjects = population.columns["subject"]
    few = np.r_[np.flatnonzero(subjects == "0")[:3], np.flatnonzero(subjects == "1")[:3]]
    sites = np.where(np.isin(range(len(subjects)), few), "small", "large")
    population.labels.write_text("subject,site\n" + "".join(map("{},{}\n".format, subjects, sites)))
    np.save(file := tmp_path / "x.npy", population.templates)
    given = {"labels": population.labels, "by": "site", "out": tmp_path / "run"}
    large, small = earsweep.sweep(file, **given).groups
    assert None not in astuple(large) and (small.genuine, small.impostor, small.false_matches) == (6, 9, 0)
    assert {small.eer, small.eer_high, small.auc, small.fmr, small.fnmr} == {None}

    run = RunFolder(tmp_path / "run")
    stored = run.record()["groups"]
    stored["lines"][1] |= {"eer": 0.0, "fmr": 0.0, "fnmr": 0.0}
    run.update(groups=stored)
    assert earsweep.sweep(file, **given).groups == [large, small]


def test_a_run_that_fingerprinted_first_second_as_a_list_resumes(own_ears, job):
    run = RunFolder(earsweep.sweep(own_ears, protocol="first-second", **job).out)
    samples = read_samples(own_ears)
    pairs = fingerprint([samples.subjects, listed(FirstSecond(samples.subjects)).pairs])
    run.update(
        identity=run.record()["identity"] | {"pairs_fingerprint": fingerprint([list(samples.paths), pairs])}
    )
    assert earsweep.sweep(own_ears, protocol="first-second", **job).rows_reused == run.record()["rows"]


def test_score_files_refuse_the_flags_of_templates(tmp_path):
    for flag in ("same", "different", "by"):
        with pytest.raises(EarsweepError, match=f"--{flag} is for templates"):
            earsweep.evaluate(genuine=[1], impostor=[0], **{flag: "side"})


def test_the_nested_eer_does_not_flatter_the_luckiest_of_many_rows(ears, job, tmp_path):
    files = sorted(ears.glob("*/*"))
    subjects = np.random.default_rng(1).permutation(len(files)) // 3
    (data := tmp_path / "shuffled.csv").write_text(
        "path,subject\n"
        + "".join(f"{file},{subject}\n" for file, subject in zip(files, subjects, strict=True))
    )
    result = earsweep.sweep(data, norms="all", **job)
    run = RunFolder(result.out)
    trials, rows = run.trials(), [each for each in run.all_rows() if not each[0].flat]
    folds = np.random.RandomState(0).permutation(20)[trials.people] % 5
    within = np.where(folds[:, 0] == folds[:, 1], folds[:, 0], -1)

    def eer(scores, mask):
        return plain_metrics(trials.genuine[mask], scores.trial_scores[mask])[0]

    chosen = [
        min(rows, key=lambda row: round(eer(row[1], (within >= 0) & (within != k)), 12)) for k in range(5)
    ]
    expected = np.mean([eer(row[1], within == fold) for fold, row in enumerate(chosen)])
    assert result.eer_nested == run.record()["eer_nested"] == pytest.approx(expected)
    assert result.eer_nested > min(row.eer for row, _ in rows)
    fused = earsweep.fuse(result.out, out=tmp_path / "fused")
    stored = json.loads((fused.out / "run.json").read_text())
    assert fused.eer_nested_single == stored["eer_nested_single"] == pytest.approx(expected)
    assert stored["nested_gain"]["gap"] == pytest.approx(expected - fused.eer_nested)
