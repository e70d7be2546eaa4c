"""Screening, kept blocks, equal layers and overlap change a sweep's time, and never its exact figures."""

from dataclasses import asdict

import numpy as np
import pytest
import timm
import torch
from torch import nn

import earsweep
from earsweep.allpairs import executor
from earsweep.data.synthetic import write_ears
from earsweep.features.capture import NetworkSource, TracedNetwork
from earsweep.features.models import load_network
from earsweep.store.run import RunFolder
from earsweep.sweeping import screen
from tests.support import metrics, read_csv


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(arguments), real(*arguments))[1])
    return calls


def test_screening_finds_the_best_row_and_marks_the_rest(job, tmp_path, monkeypatch):
    monkeypatch.setattr(screen, "FIRST", 80)
    data, job = write_ears(tmp_path / "ears", 40, 10), job | {"centre": True}
    full = earsweep.sweep(data, **job | {"out": tmp_path / "full"})
    raced = earsweep.sweep(data, screen=True, keep=2, **job)
    exact = [row.exact for row in raced.rows]
    assert sum(exact) == 4 and exact[np.argmin([row.eer for row in full.rows])]
    np.testing.assert_allclose(metrics(raced)[exact], metrics(full)[exact], atol=1e-6)
    for line in read_csv(raced.out / "results.csv"):
        assert int(line["genuine"]) + int(line["impostor"]) in (
            (79800,) if line["exact"] == "True" else (3160, 19900)
        )
    assert "12 row(s) are estimates" in (raced.out / "report.html").read_text()
    assert earsweep.fuse(raced.out, out=tmp_path / "fused").combinations == 6

    (raced.out / "rows" / f"{exact.index(True):05d}.npz").unlink()
    monkeypatch.setattr(screen._Screening, "_score_sample", None)
    assert earsweep.sweep(data, screen=True, keep=2, **job).rows == raced.rows
    with pytest.raises(earsweep.EarsweepError, match="finalists was 2"):
        earsweep.sweep(data, **job)


def test_a_set_too_small_to_sample_is_scored_whole(ears, job):
    assert all(row.exact for row in earsweep.sweep(ears, screen=True, **job).rows)


def test_a_sample_has_several_images_of_many_subjects():
    subjects = np.repeat(np.arange(100), np.arange(100) % 3 * 20 + 20)
    order = screen.sample_order(subjects)
    counts = np.bincount(subjects[order[:400]])
    assert sorted(order) == list(range(len(subjects))) and (counts % 4 == 0).all() and (counts > 0).sum() > 70


@pytest.mark.parametrize("model", ["test_resnet", "test_vit", "test_convnext"])
def test_passes_that_start_from_a_kept_block_give_the_same_figures(
    ears, tmp_path, monkeypatch, device, model
):
    torch.manual_seed(0)
    module = timm.create_model(model, **{"img_size": 32} if "vit" in model else {})
    job = {"model": module, "size": 32, "norms": "whole", "centre": True, "device": device}
    resumed = count_calls(monkeypatch, NetworkSource, "resume")
    whole = earsweep.sweep(ears, out=tmp_path / "whole", **job)
    assert not resumed
    tight = earsweep.sweep(ears, out=tmp_path / "tight", memory="2MB" if "res" in model else "1MB", **job)
    sound = [not row.flat for row in whole.rows]
    assert resumed and RunFolder(tight.out).record()["passes"] > 3
    np.testing.assert_allclose(metrics(tight)[sound], metrics(whole)[sound], atol=0.002)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh()) for _ in range(4))

    def forward(self, images):
        first = self.blocks[0](images)
        return self.blocks[3](self.blocks[2](self.blocks[1](first) + first))


def test_no_pass_starts_from_a_block_that_a_connection_skips():
    found = [layer.name for layer in TracedNetwork(load_network(Skipping(), 8, False)).cache_points]
    assert found == ["blocks.0", "blocks.2", "blocks.3"]


def test_equal_templates_are_scored_once(ears, job, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    scored = count_calls(monkeypatch, executor, "measure")
    rows = earsweep.sweep(ears, **job | {"model": model}, norms="whole,spatial-mean").rows
    assert (len(rows), len(scored)) == (6, 4) and rows[3].eer == rows[4].eer == rows[5].eer != rows[2].eer


@pytest.mark.gpu
def test_overlapped_tallies_give_the_same_rows(ears, job, tmp_path, monkeypatch):
    overlapped = earsweep.sweep(ears, **job | {"device": "cuda"})
    asked = []
    monkeypatch.setattr(
        executor, "prefetch_map", lambda work, tasks, _, on: asked.append(on) or map(work, tasks)
    )
    plain = earsweep.sweep(ears, **job | {"out": tmp_path / "plain", "device": "cuda"})
    for ours, theirs in zip(overlapped.rows, plain.rows, strict=True):  # atomic sums come in any order
        assert asdict(ours) == asdict(theirs) | {"d_prime": pytest.approx(theirs.d_prime, 1e-5)}
    assert asked == [True]


def test_sorting_in_parts_and_masking_in_strips_give_the_same_rows(ears, job, tmp_path, monkeypatch, tune):
    plain = earsweep.sweep(ears, **job | {"out": tmp_path / "plain"})
    monkeypatch.setattr("earsweep_kernels.tally_numba.CHUNK", 500)
    tune(MASKED_ROWS=16)
    for ours, theirs in zip(earsweep.sweep(ears, **job).rows, plain.rows, strict=True):
        for field, value in asdict(theirs).items():
            assert getattr(ours, field) == (pytest.approx(value, 1e-5) if isinstance(value, float) else value)
