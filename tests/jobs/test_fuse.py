import json
import shutil

import numpy as np
import pytest
import zarr

import earsweep
from earsweep import EarsweepError
from earsweep.data import trials
from earsweep.jobs.fuse import fuse
from earsweep.settings.evaluation import FuseSettings
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder
from tests.support import TinyNet, call, plain_metrics, read_csv

RESNET = {
    "model": "resnet18",
    "random_weights": True,
    "layers": "conv1,maxpool,layer2.0.conv1",
    "norms": "channel",
}


def sweeps(data, folder, **models):
    return [
        earsweep.sweep(data, size=32, device="cpu", out=folder / name, **job).out
        for name, job in models.items()
    ]


@pytest.fixture
def runs(ears, tmp_path):
    return sweeps(
        ears, tmp_path, a=RESNET, b={"model": TinyNet()}, lbp={"model": "lbp"}, hog={"model": "hog"}
    )


def test_the_saved_weights_give_the_reported_figure(runs, tmp_path):
    out = tmp_path / "fused"
    result = json.loads(call("fuse", *runs[:2], "--with", *runs[2:], "--out", out, "--json").stdout)
    table, saved = read_csv(out / "fusion.csv"), json.loads((out / "weights.json").read_text())
    eers = [float(line["eer_in_sample"]) for line in table]
    assert len(table) == 3 * 16 and eers == sorted(eers) and table[0]["eer"] and table[0]["exact"] == "True"
    assert all(line["layers"].endswith("+lbp:lbp:chi-square+hog:hog:chi-square") for line in table)
    assert table[0]["layers"] == "+".join(part["row"] for part in saved["rows"])

    parts = [
        (RunFolder(out / part["run"]).load_row(part["number"]), part["weight"]) for part in saved["rows"]
    ]
    fused = saved["offset"] + sum(weight * kept.trial_scores.astype(float) for (_, kept), weight in parts)
    assert plain_metrics(RunFolder(runs[0]).trials().genuine, fused)[0] == pytest.approx(eers[0], abs=1e-3)
    assert eers[0] < min(row.eer for (row, _), _ in parts)
    record = json.loads((out / "run.json").read_text())
    assert (
        record["eer_nested"]
        == result["eer_nested"]
        == pytest.approx(np.mean([f["eer"] for f in record["folds"]]))
    )
    assert (
        len(record["folds"]) == 5
        and "Nested EER" in call("fuse", *runs[:2], "--with", *runs[2:], "--out", out).stdout
    )


@pytest.mark.parametrize("text", ["{", "[]", '{"offset": 0, "rows": [{"run": "a"}]}'])
def test_damaged_weights_are_named(tmp_path, text):
    (tmp_path / "weights.json").write_text(text)
    with pytest.raises(EarsweepError, match="damaged"):
        FusionFolder(tmp_path).weights()


def test_one_run_fuses_its_own_rows_within_a_limit(runs, tmp_path):
    result = earsweep.fuse(runs[0], out=tmp_path / "all")
    assert result.combinations == 3
    (small,) = earsweep.fuse(runs[0], max_learnables="10k", out=tmp_path / "small").top
    assert small.learnables == 9536 and small.layers == "resnet18:conv1:channel+resnet18:maxpool:channel"
    (joined,) = earsweep.fuse(runs[0], with_=runs[2], join_last=True, out=tmp_path / "joined").top
    assert joined.layers.startswith(result.top[0].layers + "+lbp")
    with pytest.raises(EarsweepError, match="the smallest combination has 9,536"):
        earsweep.fuse(runs[0], max_learnables=100, out=tmp_path / "none")
    with pytest.raises(EarsweepError, match="holds an earsweep run"):
        earsweep.fuse(runs[0], out=runs[0], overwrite=True)
    with pytest.raises(EarsweepError, match="nothing to fuse"):
        earsweep.fuse(runs[2], out=tmp_path / "none")


def test_each_run_may_have_its_own_limit(runs, tmp_path):
    settings = FuseSettings.parse({"runs": [runs[0], runs[2]], "out": tmp_path / "fused"})
    assert fuse(settings, earsweep.Progress(), [10_000]).combinations == 2
    with pytest.raises(EarsweepError, match="no row of at most 100 learnables"):
        fuse(settings, earsweep.Progress(), [100])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"where": ["subject=001", "subject=002"]}, "60 and 10 samples; only one has 003/1.jpg"),
        ({"protocol": "first-second"}, "all-pairs and first-second"),
    ],
)
def test_runs_over_other_pairs_are_refused(ears, tmp_path, other, cause):
    both = sweeps(ears, tmp_path, a={"model": "lbp"}, b={"model": "hog", **other})
    with pytest.raises(EarsweepError, match=cause):
        earsweep.fuse(both, out=tmp_path / "fused")


@pytest.fixture
def sampled(ears, tmp_path, monkeypatch):
    """Two runs whose trial list is a sample, and their twins with all pairs."""
    data = shutil.copytree(ears, tmp_path / "ears")
    full = sweeps(data, tmp_path / "full", a=RESNET, b={"model": "hog"})
    monkeypatch.setattr(trials.trial_list, "__defaults__", (700,))
    monkeypatch.chdir(tmp_path)
    earsweep.extract("ears", model="hog", size=32, device="cpu", out="hog.zarr")
    made = sweeps("ears", tmp_path, resnet18=RESNET) + sweeps("hog.zarr", tmp_path, hog={})
    monkeypatch.chdir(tmp_path / "full")
    assert len(RunFolder(made[0]).trials().pairs) < len(RunFolder(full[0]).trials().pairs)
    return made, full


def test_the_leaders_are_scored_again_on_all_pairs(sampled, tmp_path, caplog):
    made, full = sampled
    result = earsweep.fuse(made, out=tmp_path / "fused")
    saved = json.loads((tmp_path / "fused" / "weights.json").read_text())["rows"]
    fused = sum(
        p["weight"] * RunFolder(run).load_row(p["number"])[1].trial_scores
        for p, run in zip(saved, full, strict=True)
    )
    assert result.exact and result.eer_in_sample == pytest.approx(
        plain_metrics(RunFolder(full[0]).trials().genuine, fused)[0], abs=1e-9
    )

    shutil.copy(tmp_path / "ears/001/1.jpg", tmp_path / "ears/001/2.jpg")
    estimate = earsweep.fuse(made, out=tmp_path / "estimate")
    assert (
        not estimate.exact
        and "the images changed" in caplog.text
        and estimate.eer_nested != result.eer_nested
    )
    assert "estimates" in (tmp_path / "estimate" / "report.html").read_text()


@pytest.mark.parametrize("which", [0, 1])
def test_a_rows_scores_leave_as_csv_and_as_a_matrix(sampled, tmp_path, which):
    run, whole = sampled[which][0], RunFolder(sampled[1][0])
    row, kept = whole.load_row(1)
    found = earsweep.evaluate(earsweep.scores(run, row="maxpool", out=tmp_path / "s.csv"))
    assert (found.eer, found.auc, found.impostor) == pytest.approx((row.eer, row.auc, row.impostor))
    assert found.eer_low < found.eer < found.eer_high

    group = zarr.open_group(earsweep.scores(run, row="maxpool:channel", out=tmp_path / "s.zarr"))
    matrix, (a, b) = group["scores"][:], whole.trials().pairs.T
    np.testing.assert_allclose([matrix[a, b], matrix[b, a]], [kept.trial_scores] * 2, atol=1e-6)
    assert np.isnan(np.diag(matrix)).all() and group["path"][0] == "001/1.jpg"
    with pytest.raises(EarsweepError, match="--overwrite"):
        earsweep.scores(run, out=tmp_path / "s.zarr")


def test_too_few_people_give_no_nested_figure(own_ears, tmp_path):
    three = {"where": ["subject=001", "subject=002", "subject=003"]}
    both = sweeps(own_ears, tmp_path, a={"model": "lbp", **three}, b={"model": "hog", **three})
    assert earsweep.fuse(both, out=tmp_path / "fused").eer_nested is None
