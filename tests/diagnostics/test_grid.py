"""`bench` over a grid: its lines, its folder, and what it does when a combination cannot run."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import earsweep
from earsweep import EarsweepError
from earsweep.diagnostics import combination, grid
from earsweep.encoder.writing import TemplateWriter
from tests.simulated_gpu import simulated_gpu
from tests.support import SMALL_BENCH, SMALL_FIT, TinyNet, call, oval, read_csv, save

TINY = {"model": TinyNet(), "size": 24, "device": "cpu", **SMALL_BENCH}
ON_GPU = TINY | {"device": "cuda", "decoder": "pillow"}
FIGURES = (
    *("images_per_second", "network_images_per_second", "plain_images_per_second"),
    *("latency_ms_p50", "latency_ms_p99", "peak_memory", "cosine"),
)


def statuses(result):
    return [line.status for line in result.lines]


def test_every_combination_is_a_line_of_the_folder(ears, tmp_path):
    job = TINY | {"model": [TinyNet(), "test_resnet"], "size": 32, "batch": [2, 8], "precision": "fp32,bf16"}
    found = earsweep.bench(ears, out=tmp_path / "out", **job)
    lines = read_csv(found.out / "bench.csv")
    assert [(line["model"], line["precision"], line["batch"]) for line in lines] == [
        *product(("TinyNet", "test_resnet"), ("fp32", "bf16"), ("2", "8"))
    ]
    for line, own in zip(lines, found.lines, strict=True):
        assert (line["size"], line["decoder"], line["status"]) == ("32", "pillow", "ok")
        assert all(float(line[key]) == getattr(own, key) > 0 for key in FIGURES)
        assert own.spread >= 0 and own.latency_ms_p50 <= own.latency_ms_p99
        assert line["bottleneck"] in ("read", "decode", "network", "write")
    record = json.loads((found.out / "run.json").read_text())
    assert (record["format"], record["format_version"]) == ("earsweep benchmark", 1)
    assert record["settings"]["batch"] == [2, 8] and record["data"]["images"] == 60
    assert record["date"] and record["hardware"]["cpu"] and record["versions"]["torch"]
    assert all(text.split()[0] in (found.out / "report.html").read_text() for text in found.answer)


def test_the_cosine_is_that_of_embeds_own_templates(own_ears, tmp_path):
    def templates(precision):
        job = {"model": TinyNet(), "size": 24, "device": "cpu", "dtype": "fp32", "precision": precision}
        return np.load(earsweep.embed(own_ears, out=tmp_path / f"{precision}.npz", **job).out)["templates"]

    exact, rounded = earsweep.bench(own_ears, precision="fp32,bf16", **TINY).lines
    error = 1 - (templates("fp32").astype(float) * templates("bf16")).sum(1).min()
    assert 1 - exact.cosine < 1e-9 and 1 - rounded.cosine == pytest.approx(error, rel=0.1) and error > 1e-6


def test_repeats_take_turns_through_embeds_writer(own_ears, monkeypatch):
    batches, write = [], TemplateWriter.write

    def noted(writer, progress):
        batches.append(writer._job.batch)
        return write(writer, progress)._replace(seconds=1.0)

    monkeypatch.setattr(TemplateWriter, "write", noted)
    found = earsweep.bench(own_ears, batch="4,40", **TINY | {"repeats": 3})
    assert batches == [4, 40] * 4  # one round warms up, and a set of 12 images does not shrink a batch
    assert [(line.images_per_second, line.spread, line.repeats) for line in found.lines] == [
        (16, 0, 3),
        (80, 0, 3),
    ]


def test_an_encoder_runs_beside_a_model(ears, tmp_path, device):
    encoder = earsweep.fit(ears, out=tmp_path / "mine", device="cpu", **SMALL_FIT | {"orient": "auto"}).out
    job = TINY | {"encoder": encoder, "batch": 4, "device": str(device), "decoder": "pillow"}
    found = earsweep.bench(ears, **job)
    assert [(line.model, line.size, line.status) for line in found.lines] == [
        ("TinyNet", 24, "ok"),
        ("mine", 48, "ok"),
    ]
    alone = earsweep.bench(ears, **job | {"model": None, "size": None})
    assert alone.settings["model"] == "test_resnet" and "--size" not in alone.answer[0]
    assert alone.lines[0].plain_images_per_second > 0


def test_what_the_device_lacks_has_no_figures(own_ears, monkeypatch):
    def absent(device, batch):
        raise EarsweepError("DALI is not installed.")

    monkeypatch.setattr(grid, "dali_decoder", absent)
    found = earsweep.bench(own_ears, precision="tf32,fp32", decoder="dali,auto,pillow", **TINY)
    ran = [(line.precision, line.decoder) for line in found.lines if line.images_per_second]
    assert ran == [("fp32", "pillow")] and statuses(found) == ["unavailable"] * 3 + ["ok"]
    assert (found.settings["precision"], found.backends["decoder"]) == ("fp32", "pillow")
    assert "DALI is not installed" in " ".join(found.notices) and "no TF32" in " ".join(found.notices)


def test_a_model_that_aligns_by_masks_needs_them(own_ears, tmp_path):
    for file in own_ears.glob("*/*.jpg"):
        save(
            tmp_path / "masks" / file.relative_to(own_ears).with_suffix(".png"), oval(*Image.open(file).size)
        )
    job = {"arch": "test_resnet", "random_weights": True, "size": 32, "epochs": 1, "orient": "none"}
    trained = earsweep.train(own_ears, align="fan", masks=tmp_path / "masks", out=tmp_path / "net", **job)
    job = TINY | {"model": trained.trainings[0].model, "size": 32}
    without = earsweep.bench(own_ears, **job)
    assert statuses(without) == ["unavailable"] and "give --masks" in without.notices[0]
    assert without.images_per_second["network"] > 0
    (line,) = earsweep.bench(own_ears, masks=tmp_path / "masks", **job).lines
    assert (line.model, line.status) == ("model.pt", "ok")


def test_an_old_card_has_no_tf32(gpu, own_ears, monkeypatch):
    job = ON_GPU | {"batch": 4, "precision": "tf32"}
    assert statuses(earsweep.bench(own_ears, **job)) == ["ok"]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75"])
    assert statuses(earsweep.bench(own_ears, **job)) == ["unavailable"]


def test_a_precision_that_overflows_says_so(own_ears):
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False))
    model[0].weight.data.fill_(6e4)
    found = earsweep.bench(own_ears, precision="fp16,fp32", mean="-9,-9,-9", **TINY | {"model": model})
    assert statuses(found) == ["not finite", "ok"] and "--precision fp32" in found.answer[0]


def test_a_batch_that_would_get_the_process_killed_is_not_tried(own_ears, tmp_path):
    found = earsweep.bench(own_ears, batch=10**9, out=tmp_path / "out", **TINY)
    assert statuses(found) == ["out of memory"] and "Try a smaller --batch" in found.answer[0]
    assert "out of memory" in (tmp_path / "out" / "report.html").read_text()


def test_running_out_of_gpu_memory_is_a_line_and_no_smaller_batch(gpu, own_ears, caplog):
    wide = nn.Sequential(nn.Conv2d(3, 256, 1), nn.ReLU(), nn.Conv2d(256, 4, 1))  # 1.2 MB per image
    with simulated_gpu(memory=100 * 10**6):
        found = earsweep.bench(own_ears, batch="256,32,4", precision="fp32", **ON_GPU | {"model": wide})
    assert statuses(found) == ["out of memory", "ok", "ok"] and "half the" not in caplog.text
    failed, large, small = found.lines
    assert all(getattr(failed, key) is None for key in FIGURES)
    assert large.peak_memory > small.peak_memory > 0
    assert (
        small.peak_memory
        == earsweep.bench(own_ears, batch=4, precision="fp32", **ON_GPU | {"model": wide})
        .lines[0]
        .peak_memory
    )


def test_on_a_gpu_the_clock_is_read_only_once_the_graph_has_run(gpu, own_ears, monkeypatch):
    finished, clock = [], combination.time.perf_counter

    class Time:
        @staticmethod
        def perf_counter():
            finished.append(torch.cuda.current_stream().record_event().query())
            return clock()

    monkeypatch.setattr(combination, "time", Time)
    found = earsweep.bench(own_ears, batch=4, precision="fp16", **ON_GPU)
    assert finished and all(finished)
    assert gpu.counts["graph replays"] >= 2 * found.lines[0].images / 4


def test_unusable_files_are_skipped_and_named(own_ears, caplog):
    (own_ears / "001" / "1.jpg").write_bytes(b"no picture")
    (line,) = earsweep.bench(own_ears, **TINY).lines
    assert (
        line.plain_images_per_second > 0
        and "Skipped 1 unusable file(s); the first is 001/1.jpg" in caplog.text
    )
    for file in own_ears.glob("*/*.jpg"):
        file.write_bytes(b"no picture")
    with pytest.raises(EarsweepError, match="no image can be used"):
        earsweep.bench(own_ears, **TINY)


def test_a_finished_result_is_replaced_only_by_overwrite_and_by_no_bad_command(own_ears, tmp_path):
    out = earsweep.bench(own_ears, out=tmp_path / "out", **TINY).out
    first = (out / "bench.csv").read_bytes()
    for changes, message in (
        ({}, "holds a finished benchmark"),
        ({"overwrite": True, "model": "no_such_net"}, "Unknown model"),
        ({"overwrite": True, "layers": "nothing"}, "nothing"),
        ({"overwrite": True, "against": own_ears}, "holds no finished benchmark"),
    ):
        with pytest.raises(EarsweepError, match=message):
            earsweep.bench(own_ears, out=out, **TINY | changes)
    assert (out / "bench.csv").read_bytes() == first
    earsweep.bench(own_ears, out=out, overwrite=True, batch=3, **TINY)
    assert [line["batch"] for line in read_csv(out / "bench.csv")] == ["3"]


def test_against_divides_by_the_stored_rate(own_ears, tmp_path):
    before = earsweep.bench(own_ears, batch="2,4", out=tmp_path / "before", **TINY)
    record = json.loads((file := before.out / "run.json").read_text())
    record["lines"][1]["images_per_second"], record["hardware"]["cpu"] = 1e-3, "Abacus"
    file.write_text(json.dumps(record))
    found = earsweep.bench(own_ears, batch="4,8", against=before.out, **TINY)
    matched, new = found.lines
    assert matched.ratio == pytest.approx(matched.images_per_second / 1e-3) and matched.beyond_noise
    assert new.ratio is None and "1 faster, 0 slower" in found.answer[-1]
    assert "cpu was Abacus" in found.notices[-1]
    for damage, message in (
        ({"format_version": 2}, "Upgrade"),
        ({"lines": [{"batch": 4}]}, "damaged"),
        ({"data": None}, "damaged"),
    ):
        file.write_text(json.dumps(record | damage))
        with pytest.raises(EarsweepError, match=message):
            earsweep.bench(own_ears, against=before.out, **TINY)


@pytest.mark.plots
def test_the_folder_holds_no_absolute_path_and_a_name_stays_text(ears, tmp_path):
    home, name = tmp_path / "kim", "=1+<b>$x$"
    encoder = earsweep.fit(ears, out=home / name, device="cpu", **SMALL_FIT).out
    data = shutil.copytree(ears, home / "ears")
    out = earsweep.bench(data, encoder=encoder, out=home / "out", device="cpu", **SMALL_BENCH).out
    texts = {
        file.name: file.read_text()
        for file in out.rglob("*")
        if file.suffix in (".csv", ".json", ".html", ".tex")
    }
    assert not [file for file, text in texts.items() if "kim" in text]
    assert (
        read_csv(out / "bench.csv")[0]["model"]
        == read_csv(out / "tables/rates.csv")[0]["model"]
        == f"'{name}"
    )
    assert "<b>" not in texts["report.html"] and texts["report.html"].count("<svg") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--batch", "8,0"), "whole number"),
        (("--precision", "fp32,fp8"), "expected one of"),
        (("--repeats", 1), "no spread"),
        (("--encoder", "e", "--size", 32), "Leave out --size"),
        (("--model", "a", "--model", "b", "--weights", "w.pt"), "Give one --model"),
    ],
)
def test_bad_settings_say_what_to_change(flags, message):
    assert message in call("bench", *flags, code=2).output
