import json
import shutil

import numpy as np
import pytest
import torch

import earsweep
from earsweep import EarsweepError
from earsweep.encoder import projection
from earsweep.encoder.folder import EncoderFolder
from earsweep.encoder.heads import pooling
from earsweep.encoder.whitening import Statistics
from earsweep.evaluation.thresholds import pair_scores, thresholds
from earsweep.features.layer import Layer
from earsweep.store.run import RunFolder
from tests.support import SMALL_FIT, TinyNet, call, need_weights, python


def templates(data, encoder, out, **settings):
    return np.load(earsweep.embed(data, encoder=encoder, out=out, dtype="fp32", **settings).out)["templates"]


def test_the_projection_beats_the_raw_layers_on_unseen_people(encoder, ears, tmp_path):
    raw = earsweep.sweep(ears, **SMALL_FIT, norms="all", out=tmp_path / "run")
    found = earsweep.evaluate(earsweep.embed(ears, encoder=encoder, out=tmp_path / "t.npz").out)
    assert found.auc > max(row.auc for row in raw.rows)
    record = json.loads((encoder / "encoder.json").read_text())
    assert (
        record["held_out"]["auc"] > 0.8
        and record["thresholds"]["1e-2"]
        and record["thresholds"]["1e-4"] is None
    )
    assert sorted(file.name for file in encoder.iterdir()) == [
        "card.md",
        "encoder.json",
        "weights.safetensors",
    ]


def test_the_centre_of_a_plain_crop_counts_most_but_not_that_of_a_fan(ears, masks, tmp_path):
    def cell_weights(**settings):
        job = SMALL_FIT | {"size": 56, "layers": "layer1"} | settings
        (head,) = EncoderFolder(earsweep.fit(ears, **job).out).load().graph.heads
        return head.scale.view(5, 5, -1)[..., 0]

    crop = cell_weights(out=tmp_path / "crop")
    assert crop[2, 2] > 1.5 * crop[0, 2] > 2.25 * crop[0, 0]
    torch.testing.assert_close(crop, crop.flip(0, 1).T)
    fan = cell_weights(align="fan", masks=masks, out=tmp_path / "fan")
    assert (fan == fan[0, 0]).all()


def test_a_fit_that_was_stopped_before_its_card_gets_one(ears, tmp_path):
    card = earsweep.fit(ears, out=tmp_path, **SMALL_FIT).out / "card.md"
    text = card.read_text()
    card.unlink()
    earsweep.fit(ears, out=tmp_path, **SMALL_FIT)
    assert card.read_text() == text


def test_statistics_in_batches_equal_the_definition():
    random = np.random.default_rng(0)
    subjects = random.integers(9, size=80)
    values = (random.normal(size=(80, 6)) + random.normal(size=(9, 6))[subjects]).astype(np.float32)
    statistics = Statistics(subjects, np.arange(9) % 3, 3, 6)
    for rows in np.array_split(np.arange(80), 7):
        statistics.add(rows, values[rows])
    mean, directions, ratios = statistics.directions(0.3, 4, without=1)

    kept, labels = values[subjects % 3 != 1], subjects[subjects % 3 != 1]
    within = np.cov((kept - [kept[labels == label].mean(0) for label in labels]).T, bias=True)
    within = 0.7 * within + 0.3 * np.trace(within) / 6 * np.eye(6)
    np.testing.assert_allclose(mean, kept.mean(0), atol=1e-6)
    np.testing.assert_allclose(directions.T @ within @ directions, np.eye(4), atol=1e-4)
    np.testing.assert_allclose(np.cov((kept @ directions).T, bias=True), np.diag(ratios), atol=1e-4)
    assert (np.diff(ratios) < 0).all()


def test_the_card_has_the_accept_rate_at_the_encoders_own_threshold(ears, job, tmp_path):
    run = earsweep.sweep(ears, norms="channel", **job).out
    result = earsweep.fit(ears, from_=run, model=job["model"], out=tmp_path / "e")
    file = np.load(earsweep.embed(ears, encoder=result.out, model=job["model"], out=tmp_path / "t.npz").out)
    genuine, _ = pair_scores(file["templates"].astype("f4"), file["subjects"])
    one, rare, *five = result.held_out["accept_rates"]
    assert one["gar"] == pytest.approx((genuine >= result.thresholds["1e-2"]).mean(), abs=0.01)
    assert one["low"] < one["gar"] < one["high"] and [each["gar"] for each in (rare, *five)] == [None] * 3
    line = f"FMR of 1%, one image enrolled | {one['gar']:.1%} (95% interval {one['low']:.1%} to"
    assert line in (result.out / "card.md").read_text()


def test_a_threshold_is_the_lowest_that_keeps_to_its_fmr():
    impostor = np.arange(2500, dtype=np.float32)
    found = thresholds([(impostor, impostor[:1000]), (impostor, impostor[1000:])])
    assert (impostor >= found["1e-2"]).sum() == 25 and found["1e-2"] < 2474.01 and found["1e-3"] is None


def test_a_class_token_is_left_out_of_the_map():
    weights = pooling(Layer("tokens", "", (17, 8), 1, 0, 0, 1, True, 0), 2, (4, 4))
    assert not weights[0].any() and torch.allclose(weights.sum(0), torch.ones(4))
    assert weights[[1, 4, 13, 16]].argmax(1).tolist() == [0, 1, 2, 3]  # the corners


def test_images_beyond_the_sample_count_and_bad_ones_are_listed(ears, tmp_path, monkeypatch):
    data = shutil.copytree(ears, tmp_path / "ears")
    (data / "001/0.jpg").write_text("?")
    monkeypatch.setattr(projection, "SAMPLE", 16)
    result = earsweep.fit(data, out=tmp_path / "e", **SMALL_FIT)
    assert (result.images, result.skipped) == (60, [("001/0.jpg", "not an image")]) and result.values < 16
    assert result.held_out["genuine"] == 120
    assert earsweep.fit(data, out=tmp_path / "e", **SMALL_FIT).encoder == result.encoder


@pytest.mark.parametrize("keep", [(2, 1, 0, 0), (3, 1, 1, 1), (2, 2, 2, 2)])
def test_a_tiny_set_gives_a_smaller_template(own_ears, tmp_path, keep):
    for folder, count in zip(sorted(own_ears.iterdir()), keep, strict=True):
        for file in sorted(folder.iterdir())[count:]:
            file.unlink()
    result = earsweep.fit(own_ears, out=tmp_path / "e", **SMALL_FIT)
    found = templates(own_ears, result.out, tmp_path / "t.npz")
    assert result.values < sum(keep) and np.allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)


def test_single_image_subjects_get_a_message(own_ears, tmp_path):
    for file in own_ears.glob("*/[23].jpg"):
        file.unlink()
    with pytest.raises(EarsweepError, match="two images of one subject"):
        earsweep.fit(own_ears, out=tmp_path / "e", **SMALL_FIT)


@pytest.mark.parametrize("centre", [False, True])
def test_an_encoder_from_a_sweep_gives_its_scores(ears, job, tmp_path, centre, caplog):
    run = RunFolder(earsweep.sweep(ears, centre=centre, norms="channel,patch", **job).out)
    with pytest.raises(EarsweepError, match="TinyNet"):
        earsweep.fit(ears, from_=run.path, out=tmp_path / "e")
    made = earsweep.fit(ears, from_=run.path, best=2, model=job["model"], out=tmp_path / "e").out
    with pytest.raises(EarsweepError, match="Pass such a module"):
        templates(ears, made, tmp_path / "t.npz")
    found, (a, b) = templates(ears, made, tmp_path / "t.npz", model=TinyNet(seed=9)), run.trials().pairs.T
    best = sorted(run.all_rows(), key=lambda each: (each[0].flat, each[0].eer, -each[0].auc))[:2]
    np.testing.assert_allclose(
        (found @ found.T)[a, b], np.mean([kept.trial_scores for _, kept in best], 0), atol=1e-5
    )
    default = earsweep.embed(ears, encoder=made, model=TinyNet(), out=tmp_path / "default.npz")
    assert default.bytes == default.values * (2 if centre else 4) and "can spoil" not in caplog.text
    earsweep.embed(ears, encoder=made, model=TinyNet(), out=tmp_path / "half.npz", dtype="fp16")
    assert ("fp16 can spoil them" in caplog.text) != centre


def test_an_encoder_from_a_fusion_gives_its_log_likelihood_ratios(ears, tmp_path):
    jobs = {"a": {"size": 32, "layers": "conv1"}, "b": {"size": 48, "layers": "layer2.0", "norms": "patch"}}
    runs = [
        earsweep.sweep(ears, model="test_resnet", random_weights=True, out=tmp_path / n, **j).out
        for n, j in jobs.items()
    ]
    fused = earsweep.fuse(runs, out=tmp_path / "fused").out
    saved = json.loads((fused / "weights.json").read_text())

    def fit_with(*weights):
        rows = [part | {"weight": weight} for part, weight in zip(saved["rows"], weights, strict=True)]
        (fused / "weights.json").write_text(json.dumps(saved | {"rows": rows}))
        return earsweep.fit(ears, from_=fused, out=tmp_path / "e").out

    with pytest.raises(EarsweepError, match="negative weight"):
        fit_with(3, -1)
    found = templates(ears, fit_with(3, 5), tmp_path / "t.npz")
    calibration = json.loads((tmp_path / "e/encoder.json").read_text())["calibration"]
    first, second = (
        RunFolder(run).load_row(p["number"])[1].trial_scores
        for run, p in zip(runs, saved["rows"], strict=True)
    )
    scores = (found @ found.T)[tuple(RunFolder(runs[0]).trials().pairs.T)]
    np.testing.assert_allclose(
        calibration["scale"] * scores + calibration["offset"],
        3 * first + 5 * second + saved["offset"],
        atol=1e-4,
    )
    assert earsweep.export(tmp_path / "e", out=tmp_path / "e.onnx").sizes == [48, 32]


def test_a_transformers_model_is_built_again_without_the_hub(own_ears, tmp_path):
    need_weights("facebook/dinov2-small")
    models = [
        "--model",
        "hf:facebook/dinov2-small",
        "--model",
        "resnet18.a1_in1k",
        "--layers",
        "encoder.layer.0",
    ]
    call("fit", own_ears, *models, "--size", 28, "--orient", "none", "--out", tmp_path / "e")
    dino, resnet = json.loads((tmp_path / "e/encoder.json").read_text())["models"]
    assert dino["network"]["revision"] and len(dino["heads"]) == 1 and len(resnet["heads"]) == 3

    no_hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    assert python("-m", "earsweep", "layers", "hf:facebook/dinov2-small", env=no_hub).returncode == 2
    done = python(
        "-m", "earsweep", "export", tmp_path / "e", "--out", tmp_path / "e.onnx", "--json", env=no_hub
    )
    assert done.returncode == 0 and json.loads(done.stdout)["cosine"] > 0.9999, done.stderr
