import json
from unittest.mock import ANY

import pytest

import earsweep
from earsweep.data.config import read_config
from earsweep.settings import COMMANDS
from tests.support import ROOT, call, python, read_csv

QUICK = ("--model", "resnet18", "--random-weights", "--size", "32", "--device", "cpu")


@pytest.mark.parametrize("command", [[], ["sweep"]])
def test_help_imports_nothing_heavy(command):
    done = python("-X", "importtime", "-m", "earsweep", *command, "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "Usage" in done.stdout
    assert "typer" in imported and not imported & {"torch", "timm", "numpy", "zarr", "matplotlib"}


def test_inspect_counts_and_lists(own_ears):
    (own_ears / "001" / "bad.jpg").write_text("?")
    (own_ears / "002" / "9.jpg").write_bytes((own_ears / "001" / "1.jpg").read_bytes() + b"other bytes")
    assert json.loads(call("inspect", own_ears, "--json").stdout) == {
        "layout": "subject folders",
        "images": 13,
        "subjects": 4,
        "genuine": 15,
        "impostor": 63,
        "skipped": [{"path": "001/bad.jpg", "reason": "not an image"}],
        "duplicates": [["001/1.jpg", "002/9.jpg"]],
        "duplicates_across": [["001/1.jpg", "002/9.jpg"]],
        "columns": ["path", "subject"],
        "images_per_subject": {"least": 3, "median": 3, "most": 4},
        "width": ANY,
        "height": ANY,
        "sheet": None,
        "two_sided_subjects": 0,
    }
    assert "001/1.jpg = 002/9.jpg" in call("inspect", own_ears).stdout


def test_layers_needs_no_download(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    done = python("-m", "earsweep", "layers", "resnet18.a1_in1k", "--size", 112, "--json", env=offline)
    first = json.loads(done.stdout)[0]
    assert [first[key] for key in ("name", "kind", "shape", "learnables")] == [
        "conv1",
        "Conv2d",
        [64, 56, 56],
        9408,
    ]
    assert "layer4.1.add" in call("layers", "resnet18", "--size", 32).stdout


@pytest.mark.plots
def test_extract_sweep_and_report_work_together(ears, tmp_path):
    store, run = tmp_path / "x.zarr", tmp_path / "run"
    assert "Disk" in call("extract", ears, *QUICK, "--layers", "layer1.0.*", "--dry-run").stdout
    assert "7 layer(s)" in call("extract", ears, *QUICK, "--layers", "layer1.0.*", "--out", store).stdout
    assert "Passes" in call("sweep", store, "--dry-run").stdout
    printed = call("sweep", store, "--out", run).stdout
    best = min(
        (row for row in read_csv(run / "results.csv") if row["flat"] == "False"),
        key=lambda r: float(r["eer"]),
    )
    assert "RANDOM weights" in printed and f"{float(best['eer']):.2%}" in printed
    assert json.loads(call("sweep", store, "--out", run, "--json").stdout)["rows_reused"] == 14

    (run / "report.html").unlink()
    call("report", run)
    page = (run / "report.html").read_text()
    assert "<svg" in page and "random weights" in page and "spatial-mean: " in page
    assert "src=" not in page and "<link" not in page


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "resnet81"], "Nearest: resnet"),
        (["--layers", "layer4.0.akt1"], "Nearest: layer4.0.act1"),
        (["--norms", "chanel"], "expected one of channel"),
        (["--memory", "4"], "400MB"),
        (["--memory", "1kB"], "Use --memory"),
        (["--size", "0"], "--size 0"),
        (["--std", "1,0,1"], "--std"),
        (["--device", "cuda:99"], "--device cpu"),
        (["--protocol", "first"], "no such protocol"),
        (["--where", "side"], "COLUMN=VALUE"),
        (["--min-sessions", "2"], "no column `session`"),
        (["--out", "/dev/null"], "not a regular file"),
        (["--out", __file__], "must be a folder"),
        (["--out", "/dev/null/run"], "Check the path"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(ears, tmp_path, flags, cause):
    result = call("sweep", ears, *QUICK, "--out", tmp_path / "run", *flags, "--json", code=2)
    assert cause in result.stderr and result.stderr.count("Error:") == 1 and not result.stdout


def test_a_config_runs_and_flags_win(ears, tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text(
        f"data: {ears}\nmodel: resnet18\nRandom-Weights: yes\nsize: 32\nlayers: [conv1, bn1]\nmemory:\n"
        f"where: [subject=001, subject=010]\nnorms: all\nout: {tmp_path / 'run'}\njson: true\n"
    )
    result = json.loads(call("run", config, "--norms", "patch").stdout)
    assert result["images"] == 10 and [row["norm"] for row in result["rows"]] == ["patch"] * 2
    config.write_text(f"command: inspect\ndata: {ears}\nwhere:\n  subject: 010\n")
    assert earsweep.run(config).images == 5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("modle: resnet18", "Nearest: model"),
        ("command: swep", "Nearest: sweep"),
        ("size: 1\nsize: 2", "line 2: `size` is set twice"),
        ("a: [", "not valid YAML"),
        ("", "no settings"),
        ("model: resnet18", "DATA is missing"),
    ],
)
def test_a_faulty_config_is_named(tmp_path, text, cause):
    (tmp_path / "job.yaml").write_text(text)
    message = call("run", tmp_path / "job.yaml", code=2).stderr
    assert "job.yaml" in message and cause in message


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_need_only_the_data(config):
    command, given = read_config(config)
    settings = COMMANDS[command].parse(
        given | {"data": "ears"} | ({"tests": "more"} if command == "table" else {})
    )
    if command == "train":
        assert settings.fit and settings.arch == "convnext_tiny.fb_in22k"
    else:
        assert len(settings.rows) == 6 if command == "table" else len(settings.norms) == 5


def test_the_demo_runs_offline_with_a_notice(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    done = python("-m", "earsweep", "demo", env=offline, cwd=tmp_path)
    assert done.returncode == 0 and "the demo uses random weights" in done.stderr, done.stderr
    rows = read_csv(tmp_path / "earsweep-demo" / "results.csv")
    assert len(rows) == 136 and min(float(row["eer"]) for row in rows) < 0.35


def test_the_demo_does_not_replace_a_real_run(own_ears, job):
    earsweep.sweep(own_ears, **job)
    assert "not the demo's" in call("demo", "--out", job["out"], code=2).stderr


def test_doctor_passes_here(device):
    found = json.loads(call("doctor", "--device", device, "--json").stdout)
    checked = {check["name"] for check in found["checks"] if check["ok"]}
    assert checked >= ({"blas product", "zarr"} if device.type == "cpu" else {"triton pack", "cupy product"})


def test_doctor_exits_with_1_on_a_faulty_back_end(monkeypatch):
    monkeypatch.setattr("earsweep.store.features.FeatureStore.write", lambda *_: None)
    assert "FAILED" in call("doctor", "--device", "cpu", code=1).stdout


def test_bench_reports_every_stage(ears, device):
    flags = (
        "--size",
        32,
        "--layers",
        "conv1",
        "--images",
        64,
        "--values",
        100,
        "--dense",
        64,
        *("--repeats", 2, "--seconds", 0.01),
        "--device",
        device,
    )
    found = json.loads(call("bench", ears, *flags, "--json").stdout)
    assert list(found["images_per_second"]) == ["decode", "network", "templates", "extract"]
    assert found["scoring_tflops"] * 1e12 == pytest.approx(found["pairs_per_second"] * 200)
    assert "pairs/s" in call("bench", ears, *flags).stdout
