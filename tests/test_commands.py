"""Every command once, through the command line, on tiny networks and with no download."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from PIL import Image

from earsweep.settings import COMMANDS
from tests.support import call, load, plain_metrics, read_csv

pytestmark = pytest.mark.quick

CPU = ("--device", "cpu")
SMALL = ("--random-weights", "--size", 32, *CPU)
RESNET = ("--model", "test_resnet", "--layers", "conv1,layer2", *SMALL)


def result(*arguments):
    return json.loads(call(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def made(ears, tmp_path_factory):
    """Runs a command whose output others need, once, and gives its result."""
    home, results = tmp_path_factory.mktemp("made"), {}
    torch.jit.script(Centre()).save(home / "centre.pt")
    commands = {
        "run": lambda: ("sweep", ears, *RESNET),
        "encoder": lambda: ("fit", ears, *RESNET, "--orient", "none", "--values", 16),
        "gallery.npz": lambda: ("embed", ears, "--encoder", make("encoder")["out"], *CPU),
        "masks": lambda: ("segment", ears, "--segmenter", home / "centre.pt", "--input-size", 32, *CPU),
    }

    def make(name):
        if name not in results:
            results[name] = result(*commands[name](), "--out", home / name)
        return results[name]

    return make


class Centre(torch.nn.Module):
    """A segmenter that takes a disc in the middle of each 32 x 32 image for the ear."""

    def forward(self, images):
        squares = (torch.arange(32) - 15.5) ** 2
        return (12.0**2 - squares[:, None] - squares).expand(len(images), 1, 32, 32)


def test_no_command_is_left_out():
    tested = {name.removeprefix("test_") for name in globals() if name.startswith("test_")}
    assert tested - {"no_command_is_left_out"} == {*COMMANDS, "run"}


def test_demo(tmp_path, monkeypatch):
    monkeypatch.setattr("earsweep.jobs.demo.SUBJECTS", 3)
    found = result("demo", "--random-weights", *CPU, "--out", tmp_path)
    assert (found["images"], len(found["rows"])) == (18, 136) and max(
        row["auc"] for row in found["rows"]
    ) > 0.7


def test_locate(ears, tmp_path):
    found = result("locate", ears / "001/1.jpg", "--random-weights", *CPU, "--out", tmp_path)
    assert found["images"] == 1 and found["found"] == len(read_csv(found["manifest"]))
    assert bool(found["found"]) != bool(found["skipped"])


def test_inspect(ears):
    found = result("inspect", ears)
    assert [found[name] for name in ("images", "subjects", "genuine", "impostor")] == [60, 12, 120, 1650]


def test_layers():
    first = result("layers", "resnet18", "--size", 32)[0]
    assert (first["name"], first["shape"]) == ("conv1", [64, 16, 16])


def test_sweep(made):
    found = made("run")
    genuine = np.load(Path(found["out"], "trials.npz"))["genuine"]
    assert len(found["rows"]) == 4 and max(row["auc"] for row in found["rows"]) > 0.7
    for number, row in enumerate(found["rows"]):
        scores = np.load(Path(found["out"], f"rows/{number:05d}.npz"))["trial_scores"]
        assert (row["eer"], row["auc"]) == pytest.approx(plain_metrics(genuine, scores))


def test_run(made, ears, tmp_path):
    (tmp_path / "job.yaml").write_text(f"data: {ears}\nmodel: test_resnet\nlayers: [conv1]\nnorms: channel\n")
    (row,) = result("run", tmp_path / "job.yaml", *SMALL, "--out", tmp_path / "run")["rows"]
    assert row["auc"] == pytest.approx(made("run")["rows"][0]["auc"], abs=1e-4)


def test_extract(made, ears, tmp_path):
    store = result("extract", ears, *RESNET, "--out", tmp_path / "x.zarr")["out"]
    assert zarr.open_group(store)["layers/conv1"].shape == (60, 32, 16, 16)
    row = result("sweep", store, *CPU, "--out", tmp_path / "run")["rows"][0]
    assert row["auc"] == pytest.approx(made("run")["rows"][0]["auc"], abs=1e-4)


def test_fuse(made, tmp_path):
    found = result("fuse", made("run")["out"], *CPU, "--out", tmp_path)
    assert found["combinations"] == 6 and found["exact"] and 0 < found["eer_nested"] < 0.5
    assert found["eer_in_sample"] <= min(row["eer"] for row in made("run")["rows"]) + 0.01


def test_study(own_ears, tmp_path):
    models = ("--cnns", "test_resnet", "--vits", "test_vit", "--handcrafted", "none", "--norms", "channel")
    assert Path(result("study", own_ears, *models, *SMALL, "--quick", "--out", tmp_path / "study")).is_file()
    systems = [line["system"] for line in read_csv(tmp_path / "study/tables/table-2.csv")]
    assert (
        systems == ["test_resnet", "test_vit"] and len(read_csv(tmp_path / "study/tables/table-3.csv")) == 1
    )


def test_evaluate(tmp_path):
    (tmp_path / "scores.csv").write_text("score,genuine\n0.9,1\n0.4,1\n0.5,0\n0.1,0\n")
    found = result("evaluate", tmp_path / "scores.csv")
    assert (found["eer"], found["auc"]) == (0.5, 0.75)


def test_compare(made, tmp_path):
    systems = made("run")["out"] + ":conv1:channel", "ours=" + made("gallery.npz")["out"]
    found = result("compare", *systems, *CPU, "--include-training", "--out", tmp_path)
    (a, b), (difference,) = found["systems"], found["differences"]
    assert (
        a["eer"] == made("run")["rows"][0]["eer"] and b["learnables"] == made("encoder")["card"]["parameters"]
    )
    assert (difference["b"], difference["difference"]) == ("ours", a["eer"] - b["eer"])
    assert "p, Holm" in call("compare", *systems, *CPU, "--include-training", "--out", tmp_path).stdout


def test_audit(made, own_ears, tmp_path):
    (own_ears / "002/copy.jpg").write_bytes((own_ears / "001/1.jpg").read_bytes())
    command = "audit", own_ears, "--encoder", made("encoder")["out"], *CPU, "--out", tmp_path / "audit"
    found = result(*command)
    assert (found["images"], found["counts"]["exact_duplicates_across_subjects"]) == (13, 1)
    assert "EER, without duplicates" in call(*command).stdout


def test_submission(made, tmp_path):
    file = result("submission", made("gallery.npz")["out"], "--out", tmp_path / "features.npy")
    assert np.load(file, allow_pickle=True).item()["012/5.jpg"].shape == (16,)


def test_scores(made, tmp_path):
    file = result("scores", made("run")["out"], "--row", "conv1:channel", *CPU, "--out", tmp_path / "s.csv")
    lines, row = read_csv(file), made("run")["rows"][0]
    genuine = [line["probe_subject_id"] == line["bio_ref_subject_id"] for line in lines]
    assert len(lines) == 1770
    assert plain_metrics(genuine, [float(line["score"]) for line in lines]) == pytest.approx(
        (row["eer"], row["auc"])
    )


@pytest.mark.plots
def test_report(made):
    Path(made("run")["out"], "report.html").unlink()
    page = Path(result("report", made("run")["out"])).read_text()
    assert "<svg" in page and f"{min(row['eer'] for row in made('run')['rows']):.2%}" in page


def test_fit(made):
    found = made("encoder")
    assert (found["images"], found["subjects"], found["values"]) == (60, 12, 16) and found["held_out"][
        "auc"
    ] > 0.7


def test_embed(made):
    file = np.load(made("gallery.npz")["out"])
    assert file["templates"].shape == (60, 16) and file["encoder"] == made("encoder")["encoder"]
    np.testing.assert_allclose(np.linalg.norm(file["templates"], axis=1), 1, atol=2e-3)


def test_calibrate(made, tmp_path):
    flags = *CPU, "--include-training", "--out", tmp_path / "site.json"
    found = result("calibrate", made("gallery.npz")["out"], *flags)
    assert json.loads((tmp_path / "site.json").read_text())["training_included"] == 60
    assert found["people"] == 12 and found["fmr"]["0.001"] is None
    assert found["fmr"]["0.01"]["low"] < found["fmr"]["0.01"]["threshold"] < 1


def test_enrol(made, tmp_path):
    found = result("enrol", made("gallery.npz")["out"], "--pool", "--gallery", tmp_path / "g.npz")
    assert (found["added"], found["entries"]) == (60, 12) and len(np.load(found["gallery"])["paths"]) == 12


def test_match(made):
    gallery = made("gallery.npz")["out"]
    found = result("match", gallery, gallery, "--threshold", 0.99, *CPU)
    assert [each["decision"] for each in found] == [f"{number // 5 + 1:03d}" for number in range(60)]


def test_export(made, ears, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    file = result("export", made("encoder")["out"], "--out", tmp_path / "e.onnx")["out"]
    pixels = np.asarray(Image.open(ears / "001/1.jpg").resize((32, 32), Image.BILINEAR))
    (templates,) = onnxruntime.InferenceSession(file).run(None, {"pixels": pixels[None]})
    np.testing.assert_allclose(templates[0], np.load(made("gallery.npz")["out"])["templates"][0], atol=2e-3)


def test_segment(made):
    found = made("masks")
    assert found["images"] == 60 and not found["fallbacks"]
    assert (load(Path(found["out"], "012/5.png")) > 0).mean() == pytest.approx(
        np.pi * (12 / 32) ** 2, abs=0.02
    )


def test_warp(made, ears, tmp_path):
    found = result("warp", ears, "--masks", made("masks")["out"], *CPU, "--out", tmp_path)
    assert found["images"] == 60 and load(tmp_path / "012/5.png").shape == (112, 112, 3)
    fans = np.load(tmp_path / "fans.npz")["fan"]  # the disc's centre, then points on its edge
    np.testing.assert_allclose(np.linalg.norm(fans[:, 1:] - fans[:, :1], axis=2), 112 * 12 / 32, atol=2)


def test_train(ears, tmp_path):
    job = ("--arch", "test_resnet", "--orient", "none", "--epochs", 3, "--batch", 16, "--learning-rate", 3e-3)
    job += ("--augment", "none")  # twelve steps are too few to learn from turned and recoloured images
    (trained,) = result("train", ears, *job, *SMALL, "--out", tmp_path)["trainings"]
    history = json.loads((tmp_path / "run.json").read_text())["history"]
    assert history[-1]["loss"] < 0.8 * history[0]["loss"]
    assert result("layers", trained["model"])[-1]["name"] == "embedding"


def test_table(own_ears, ears, tmp_path):
    job = ("--tests", ears, "--archs", "test_resnet", "--rows", "resize", "--repeats", 1, "--epochs", 1)
    job += ("--recipe", "paw-vit")
    assert Path(result("table", own_ears, *job, *SMALL, "--out", tmp_path / "table")).is_file()
    (cell,) = read_csv(tmp_path / "table/tables/trainings.csv")
    assert (cell["model"], cell["row"]) == ("test_resnet", "resize") and float(cell["auc"]) > 0.5


def test_doctor():
    found = result("doctor", *CPU)
    assert found["ok"] and {"blas product", "zarr"} <= {
        each["name"] for each in found["checks"] if each["ok"]
    }


def test_bench(own_ears):
    small = ("--images", 64, "--values", 100, "--dense", 64, "--repeats", 2, "--seconds", 0.01)
    found = result("bench", own_ears, *RESNET, *small)
    assert [(line["model"], line["status"]) for line in found["lines"]] == [("test_resnet", "ok")]
    assert list(found["images_per_second"]) == ["decode", "network", "templates", "extract"]
    assert min(*found["images_per_second"].values(), found["pairs_per_second"], found["dense_tflops"]) > 0
