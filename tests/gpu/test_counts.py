"""What decides a GPU's time, as counts: host waits, hooks, pipelines, passes and waves."""

import json
from contextlib import suppress

import numpy as np
import pytest
import timm
import torch
from torch import nn

import earsweep
from earsweep.allpairs import plan
from earsweep.core import tuning
from earsweep.core.ops import choose_op
from earsweep.data.pairs import AllPairs
from earsweep.data.synthetic import write_ears
from earsweep.locating import locator
from earsweep.scoring.grid import cut_strips, cut_triangle, waves
from earsweep.scoring.tiles import BlockTile
from earsweep.store.run import RunFolder
from tests.kernels.compiling import assert_compiles_cleanly
from tests.simulated_gpu import simulated_gpu
from tests.support import ROOT, SMALL_FIT, TinyNet, oval, save


def resnet():
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", zero_init_last=False)
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            for values in (part.bias, part.running_mean):
                nn.init.normal_(values, std=0.1)
            nn.init.uniform_(part.weight, 0.3, 0.8)
    return model


def test_a_row_takes_two_host_waits_however_many_tiles_it_has(gpu, job, tmp_path, tune):
    data, job = write_ears(tmp_path / "ears", 2, 66), job | {"device": "cuda", "overwrite": True}
    tune(STRIP_HEIGHTS=range(16, 17, 16))

    def counts(layers):
        with simulated_gpu():
            earsweep.sweep(data, layers=layers, norms="channel", **job)
            return np.array([gpu.counts["host waits"], gpu.counts["gemmEx calls"]])

    counts("stem")  # the self-checks run once
    assert (counts("stem,act,conv,add") - counts("stem,act")).tolist() == [2 * 2, 2 * 9]


def test_hooks_are_registered_once_for_all_batches_of_a_pass(ears, job, monkeypatch, tune):
    calls, real = [], nn.Module.register_forward_hook
    monkeypatch.setattr(nn.Module, "register_forward_hook", lambda *given: calls.append(1) or real(*given))
    tune(SWEEP_BATCH=4)
    for command in (earsweep.sweep, earsweep.extract):
        calls.clear()
        command(ears, **job | {"out": job["out"] / command.__name__})
        assert len(calls) == 2 * len(list(TinyNet().modules()))  # to trace, and for the one pass


def test_a_job_builds_one_dali_pipeline_for_all_its_sizes_and_parts(gpu, own_ears, tmp_path, tune):
    pytest.importorskip("nvidia.dali")
    tune(PART=4, DECODE_BATCH=4, ENCODER_BATCH=4)
    earsweep.fit(own_ears, device="cuda", out=tmp_path / "e", **SMALL_FIT | {"orient": "auto"})
    assert gpu.counts["DALI pipelines"] == 1
    earsweep.embed(own_ears, encoder=tmp_path / "e", device="cuda", out=tmp_path / "t.npz")
    assert gpu.counts["DALI pipelines"] == 2


@pytest.mark.parametrize("count", [5, 793, 14_165, 28_412, 40_000])
@pytest.mark.parametrize("multiprocessors", [108, 132])
def test_strips_cover_each_pair_once_in_few_waves(count, multiprocessors):
    strips = cut_strips(count, tuning.STRIP_HEIGHTS.gpu, multiprocessors)
    assert [row for strip in strips for row in strip.rows] == list(range(count))
    assert all(strip.columns == range(strip.rows.start, count) for strip in strips)
    ours, blocks = (
        sum(waves(len(block.rows), len(block.columns), multiprocessors) for block in tiling)
        for tiling in (strips, cut_triangle(AllPairs(np.arange(count)), 1024, 16384).blocks)
    )
    assert ours <= blocks and (count < 28_000 or count**2 / 2 > 0.9 * ours * multiprocessors * 128 * 256)


@pytest.mark.parametrize(("norm", "shuffled"), [("channel", True), ("patch", False), ("whole", False)])
def test_derived_layers_save_passes_and_keep_their_scores(
    ears, tmp_path, monkeypatch, device, norm, shuffled
):
    files = sorted(ears.glob("*/*"))[:24]
    lines = (f"{file},{file.parent.name}\n" for file in (files[1::2] + files[::2] if shuffled else files))
    (data := tmp_path / "set.csv").write_text("path,subject\n" + "".join(lines))
    job = {
        "model": resnet(),
        "size": 96,
        "norms": norm,
        "layers": "conv1,bn1,act1,layer1.0.*",
        "device": device,
    }
    tight = {"memory": "17MB" if device.type == "cpu" else "12MB"}

    whole = RunFolder(earsweep.sweep(data, out=tmp_path / "whole", **job).out)
    derived = RunFolder(earsweep.sweep(data, out=tmp_path / "derived", **job, **tight).out)
    monkeypatch.setattr(plan, "DERIVED_VALUE_COST", 10**9)
    captured = earsweep.sweep(data, dry_run=True, **job, **tight)
    assert whole.record()["passes"] == 1 and derived.record()["passes"] < captured.passes
    for (_, ours), (_, theirs) in zip(derived.all_rows(), whole.all_rows(), strict=True):
        np.testing.assert_allclose(
            ours.trial_scores, theirs.trial_scores, atol=1e-5 if device.type == "cpu" else 1e-4
        )


@pytest.fixture
def goal(monkeypatch, capsys):
    """Runs bench/gpu/goal.py in this process, and gives what it prints."""
    monkeypatch.syspath_prepend(ROOT / "bench/gpu")
    import goal

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["goal.py", *map(str, arguments)])
        with suppress(SystemExit):
            goal.main()
        return json.loads(capsys.readouterr().out)

    return run


def test_the_headline_plan_keeps_to_its_waits_and_its_modelled_time(goal):
    found = goal("--plan")
    assert (found["rows"], found["images"], found["precision"]) == (174, 28_412, "fp16")
    assert found["host_waits_per_row"] <= 5 and found["seconds"]["total"] <= 85
    assert goal("--plan", "--precision", "fp32")["seconds"]["total"] <= 145


def test_the_models_counts_are_those_of_a_run(gpu, goal, monkeypatch, tune):
    pytest.importorskip("nvidia.dali")
    tune(MIN_IMAGES_FOR_DALI=0)
    tiles, real = [], BlockTile.compute
    monkeypatch.setattr(BlockTile, "compute", lambda *given, add: tiles.append(1) or real(*given, add))
    choose_op.cache_clear()  # a command starts with the self-checks
    job = "--model", "test_resnet", "--size", 32, "--images", 32, "--memory", "3MB"
    planned, run = goal("--plan", *job), goal(*job)
    assert planned["derived_rows"] and planned["image_runs_by_depth"] < planned["image_runs"] / 2
    assert (planned["passes"], planned["tiles"]) == (run["passes"], len(tiles))
    assert planned["image_runs"] == gpu.counts["image runs"]
    assert 0 <= planned["host_waits"]["total"] - gpu.counts["host waits"] <= planned["passes"]


def test_the_launches_of_real_jobs_compile(gpu, own_ears, job, tmp_path):
    """With the constants, strides and alignments for which Triton specialises them."""
    pytest.importorskip("triton")
    for file in own_ears.glob("*/*"):
        save(tmp_path / "masks" / file.relative_to(own_ears).with_suffix(".png"), oval())
    headline = {
        "model": "resnet50",
        "random_weights": True,
        "size": 224,
        "precision": "fp16",
        "norms": "channel",
    }
    for changes in (
        headline
        | {"layers": "conv1,bn1,act1,layer1.0.conv1,layer2.0.conv2,layer3.0.conv2,layer4.0.conv2,fc"}
        | {"memory": "80MB"},
        {"size": 112, "layers": "act", "norms": "all", "align": "fan", "masks": tmp_path / "masks"},
        {"model": "lbp", "size": 224},
        {"model": "hog", "size": 224},
    ):
        earsweep.sweep(own_ears, **job | {"device": "cuda", "overwrite": True} | changes)
    assert {launch.kernel.__name__ for launch in gpu.triton_launches} >= {
        "_pack_kernel",
        "_tally_kernel",
        "_fan_kernel",
        "_lbp_kernel",
        "_hog_kernel",
        "_chi_square_kernel",
    }
    for launch in gpu.triton_launches:
        assert_compiles_cleanly(launch, 90)


def test_locating_takes_three_host_waits_however_many_photographs_a_batch_has(gpu, monkeypatch):
    monkeypatch.setattr(locator, "WHOLE_SIZE", 84)
    monkeypatch.setattr(locator, "CLOSE_UP_SIZE", 56)
    monkeypatch.setattr(locator, "MAX_PEAKS", 2)
    monkeypatch.setattr(locator, "MIN_PEAK", 0)
    find = locator.Locator(0, torch.device("cuda:0"), random_weights=True)
    for count in (1, 4):
        pixels = torch.full((count, 96, 96, 3), 128, dtype=torch.uint8, device="cuda:0")
        find(pixels, [(200, 100)] * count)  # it captures the graphs
        before = gpu.counts["host waits"]
        assert len(find(pixels, [(200, 100)] * count)) == count and gpu.counts["host waits"] - before == 3
