"""Every command that takes `--device` gives on a GPU what it gives on a CPU."""

import json
from dataclasses import fields

import numpy as np
import pytest
import torch
import zarr

import earsweep
from earsweep.core.precision import fp32_precision
from earsweep.data import trials
from earsweep.jobs import demo as demo_job
from earsweep.settings import COMMANDS
from earsweep.store.run import RunFolder
from tests.support import SMALL_BENCH, SMALL_FIT, TinyNet, load, metrics, need_weights, read_csv

pytestmark = pytest.mark.gpu

PILLOW = {"decoder": "pillow"}  # DALI's pixels differ a little, and have their own tests
TINY = {"model": TinyNet(), "size": 24, **PILLOW}
TRAINING = {
    "recipe": "paw-vit",
    "random_weights": True,
    "size": 32,
    "batch": 20,
    "epochs": 1,
    "learning_rate": 1e-6,
    **PILLOW,
}


@pytest.fixture
def agree(tmp_path):
    """Calls `command(device=..., out=...)` for both devices, and compares the arrays that it gives."""

    def compare(command, tolerance, suffix=""):
        cpu, gpu = (command(device=name, out=tmp_path / f"{name}{suffix}") for name in ("cpu", "cuda"))
        assert np.size(cpu) and np.isfinite(cpu).all()
        np.testing.assert_allclose(gpu, cpu, rtol=0, atol=tolerance)

    return compare


@pytest.fixture
def sampled_run(ears, tmp_path, monkeypatch):
    """Its trial list is a sample, so that all pairs have to be scored again."""
    monkeypatch.setattr(trials.trial_list, "__defaults__", (200,))
    job = {"model": "test_resnet", "random_weights": True, "size": 32, "layers": "conv1,act1", **PILLOW}
    run = earsweep.sweep(ears, device="cpu", out=tmp_path / "run", **job).out
    assert len(RunFolder(run).trials().pairs) < 1770
    return run


@pytest.fixture(scope="module")
def encoder(ears, tmp_path_factory):
    return earsweep.fit(ears, device="cpu", out=tmp_path_factory.mktemp("fit") / "e", **SMALL_FIT).out


@pytest.fixture(scope="module")
def narrow_templates(tmp_path_factory):
    """All their scores lie within 0.001 of 1."""
    random, subjects = np.random.default_rng(0), np.arange(120) // 4
    values = 1 + 0.01 * (random.normal(size=(120, 64)) + 0.5 * random.normal(size=(30, 64))[subjects])
    values = (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float32)
    file = tmp_path_factory.mktemp("templates") / "narrow.npz"
    np.savez(file, templates=values, paths=np.arange(120).astype(str), subjects=subjects.astype(str))
    return file


def sound_metrics(result):
    return [(row.eer, row.auc, row.rank1 or 0) for row in result.rows if not row.flat]


def test_no_command_is_left_out():
    takers = {name for name, kind in COMMANDS.items() if "device" in {entry.name for entry in fields(kind)}}
    assert takers == {name.split("_")[1] for name in globals() if name.startswith("test_")} - {"no"}


@pytest.mark.parametrize(
    "changes",
    [
        {"norms": "all", "centre": True, "layers": "act,add"},
        {"protocol": "first-second", "size": 112, "layers": "act,add"},
        {"orient": "auto", "random_weights": True, "layers": "act", "where": ["subject=001", "subject=002"]},
        {"model": "lbp"},
        {"model": "hog"},
        {"model": "sift", "size": 64},
    ],
    ids=str,
)
def test_sweep(agree, ears, changes):
    agree(lambda **on: sound_metrics(earsweep.sweep(ears, **TINY | changes, **on)), 1e-3)


@pytest.mark.parametrize("align", ["mask", "fan"])
def test_sweep_aligned_after_dali(agree, ears, masks, align):
    pytest.importorskip("nvidia.dali")
    job = TINY | {"decoder": "dali", "align": align, "masks": masks, "layers": "act,add", "norms": "channel"}
    agree(lambda **on: metrics(earsweep.sweep(ears, **job, **on)), 0.01)


def test_sweep_dry_run(agree, ears):
    def estimate(device, out):
        found = earsweep.sweep(ears, device=device, dry_run=True, **TINY)
        assert found.seconds["product"] > 0
        return found.rows, found.pairs, found.passes

    agree(estimate, 0)


def test_demo(agree, monkeypatch):
    monkeypatch.setattr(demo_job, "SUBJECTS", 3)
    monkeypatch.setattr("earsweep.imaging.stream.MAX_DISAGREEMENT", -1)  # so `auto` takes Pillow
    agree(lambda **on: [row.auc for row in earsweep.demo(random_weights=True, **on).rows[:8]], 1e-3)


def test_extract(agree, ears):
    agree(
        lambda **on: zarr.open_array(earsweep.extract(ears, **TINY, **on).out / "layers/add")[:],
        1e-5,
        ".zarr",
    )


def test_fuse(agree, sampled_run):
    def fuse(**on):
        result = earsweep.fuse(sampled_run, **on)
        assert result.exact
        return result.eer_in_sample, result.eer_nested

    agree(fuse, 1e-3)


def test_scores(agree, sampled_run):
    def scores(**on):
        file = earsweep.scores(sampled_run, row="act1:spatial-mean", **on)
        return [float(line["score"]) for line in read_csv(file)]

    agree(scores, 2e-6, ".csv")


def test_report(agree, sampled_run):
    def report(device, out):
        RunFolder(sampled_run).update(groups=None)
        earsweep.report(sampled_run, by="subject", fmr=0.01, device=device)
        return [float(line["threshold"]) for line in read_csv(sampled_run / "groups.csv")]

    agree(report, 2e-6)


def test_compare(agree, narrow_templates):
    systems = f"a={narrow_templates}", f"b={narrow_templates}"
    agree(lambda **on: [each.eer_high for each in earsweep.compare(systems, **on).systems], 1e-3)


def test_audit(agree, own_ears):
    def audit(**on):
        found = earsweep.audit(own_ears, random_weights=True, **PILLOW, **on)
        return found.eer["all"], *found.counts.values()

    agree(audit, 1e-3)


def test_study(agree, own_ears):
    def study(**on):
        job = {"cnns": "test_resnet", "vits": "test_vit", "handcrafted": "none", "norms": "channel"}
        folder = earsweep.study(own_ears, size=32, random_weights=True, **job, **PILLOW, **on).parent
        return [json.loads(file.read_text())["eer_in_sample"] for file in folder.glob("fusions/*/run.json")]

    agree(study, 1e-3)


def test_evaluate(agree, narrow_templates):
    def evaluate(device, out):
        found = earsweep.evaluate(narrow_templates, device=device)
        return found.eer, found.auc

    agree(evaluate, 1e-3)


def test_match_with_the_callers_tf32_on(agree, narrow_templates):
    def match(device, out):
        found = earsweep.match(narrow_templates, narrow_templates, threshold=0.5, device=device)
        return [[candidate.score for candidate in each.candidates] for each in found]

    with fp32_precision("tf32", torch.device("cuda")):
        agree(match, 2e-6)


def test_calibrate(agree, narrow_templates):
    def calibrate(**on):
        found = earsweep.calibrate(narrow_templates, gallery_size=5, **on)
        return found.fmr["0.01"].threshold, found.fpir["0.1"].threshold

    agree(calibrate, 2e-6, ".json")


def test_fit(agree, ears):
    agree(lambda **on: earsweep.fit(ears, **SMALL_FIT, **PILLOW, **on).held_out["auc"], 1e-3)


def test_embed(agree, ears, encoder, tune):
    tune(PART=16, DECODE_BATCH=16)
    job = {"encoder": encoder, "dtype": "fp32", "precision": "fp32", "batch": 16, **PILLOW}
    agree(lambda **on: np.load(earsweep.embed(ears, **job, **on).out)["templates"], 1e-3, ".npz")


def test_train(agree, ears):
    def train(**on):
        result = earsweep.train(ears, arch="test_resnet", augment="shift,colour,erase", **TRAINING, **on)
        return result.trainings[0].auc, json.loads((result.out / "run.json").read_text())["history"][0][
            "loss"
        ] / 100

    agree(train, 0.03)


def test_train_fine_tunes_with_a_teacher(gpu, ears, tmp_path):
    job = {"arch": "test_resnet", "orient": "none", **TRAINING, "recipe": "fine-tune"}
    teacher = earsweep.train(ears, device="cpu", out=tmp_path / "teacher", **job).trainings[0].model
    losses = []
    for name, given in (("alone", None), ("taught", teacher)):
        out = earsweep.train(ears, teacher=given, device="cuda", out=tmp_path / name, **job).out
        losses.append(json.loads((out / "run.json").read_text())["history"][0]["loss"])
    assert losses[1] - losses[0] == pytest.approx(30, abs=5)  # its weight times a cosine distance of about 1


def test_table(agree, ears, masks):
    def table(**on):
        job = {"archs": "test_resnet", "rows": "fan", "repeats": 1, "masks": masks, "test_masks": masks}
        folder = earsweep.table(ears, tests=ears, include_training=True, **job, **TRAINING, **on).parent
        return [float(cell["auc"]) for cell in read_csv(folder / "tables/trainings.csv")]

    agree(table, 0.01)


def test_segment(agree, ears):
    pytest.importorskip("transformers")
    need_weights("facebook/sam2.1-hiera-tiny")

    def segment(**on):
        folder = earsweep.segment(ears, where="path=001/1.jpg", input_size=128, **PILLOW, **on).out
        mask = load(folder / "001/1.png") > 0
        return [*mask.mean(0), *mask.mean(1)]

    agree(segment, 0.03)


def test_locate(agree, photos):
    photo = photos / "c/0.png"

    def locate(**on):
        lines = read_csv(earsweep.locate(photo, find="eyes", **PILLOW, **on).manifest)
        return [[float(line[name]) for name in ("x", "y", "radius")] for line in lines]

    agree(locate, 0.3)


def test_train_landmarks(agree, own_ears, tmp_path, monkeypatch):
    monkeypatch.setattr("earsweep.training.landmarks.EPOCH_IMAGES", 1)
    for file in own_ears.glob("*/*"):
        file.with_suffix(".txt").write_text("0.2 0.1\n0.8 0.2\n0.5 0.9")
    job = {"task": "landmarks", "epochs": 1, "batch": 4, "learning_rate": 1e-6, "random_weights": True}

    def train(**on):
        trained = earsweep.train(own_ears, landmarks=own_ears, **job, **PILLOW, **on)
        on["out"] = trained.out / "canvases"
        assert earsweep.warp(own_ears, landmarks=trained.model, **PILLOW, **on).images == 12
        return trained.error

    agree(train, 0.02)


def test_warp(agree, ears, masks):
    agree(lambda **on: load(earsweep.warp(ears, masks=masks, **PILLOW, **on).out / "012/5.png"), 1)


def test_doctor():
    found = earsweep.doctor(device="cuda")
    assert found.ok and found.device == "cuda:0"


def test_bench(own_ears):
    job = SMALL_BENCH | {
        "model": "test_resnet",
        "size": 32,
        "layers": "conv1",
        "images": 64,
        "values": 20_000,
    }
    found = earsweep.bench(own_ears, batch=4, device="cuda", **job)
    assert [found.backends[name] for name in ("device", "pack", "product")] == ["cuda:0", "triton", "cupy"]
    assert found.scoring_tflops * 1e12 == pytest.approx(found.pairs_per_second * 2 * 20_000)
    (line,) = found.lines
    chosen = {"model": "test_resnet", "random_weights": True, "size": 32, "batch": 4, "device": "cuda"}
    embedded = earsweep.embed(own_ears, out=own_ears.parent / "t.npz", **chosen)
    assert (line.status, line.precision, line.decoder) == ("ok", embedded.precision, embedded.decoder)
    assert line.plain_images_per_second > 0 and line.cosine >= 0.9999


@pytest.mark.gpu
@pytest.mark.parametrize(("fewest", "decoder"), [(61, "pillow"), (60, "dali")])
def test_sweep_of_few_images_takes_pillow(ears, tmp_path, tune, monkeypatch, fewest, decoder):
    pytest.importorskip("nvidia.dali")
    tune(MIN_IMAGES_FOR_DALI=fewest)
    monkeypatch.setattr("earsweep.imaging.stream.MAX_DISAGREEMENT", 1)
    earsweep.sweep(ears, model=TinyNet(), size=24, layers="act", orient="none", device="cuda", out=tmp_path)
    assert RunFolder(tmp_path).record()["backends"]["decoder"] == decoder
