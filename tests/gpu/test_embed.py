"""`embed` and `extract` on the simulated GPU: their waits, their memory and the choice of a precision."""

import logging

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import earsweep
from earsweep.pipeline import extraction
from tests.simulated_gpu import simulated_gpu
from tests.support import SMALL_FIT, TinyNet


@pytest.mark.parametrize("decoder", ["pillow", "dali"])
def test_embed_waits_once_per_batch_and_empties_no_pool(gpu, ears, own_ears, tmp_path, tune, decoder):
    pytest.importorskip("nvidia.dali")
    tune(DECODE_BATCH=6, PART=12)
    settings = SMALL_FIT | {"orient": "auto", "size": 32, "device": "cpu"}
    job = {"encoder": earsweep.fit(ears, out=tmp_path / "e", **settings).out, "batch": 6, "decoder": decoder}
    job |= {"dtype": "fp32", "out": tmp_path / "t.npz", "overwrite": True}

    def counts(data):
        with simulated_gpu():
            earsweep.embed(data, device="cuda", **job)
            return gpu.counts

    few, many = counts(own_ears), counts(ears)
    assert many["host waits"] - few["host waits"] == (60 - 12) / 6 and few["host waits"] <= 2 + 6
    assert (
        many["graph replays"] - few["graph replays"] == 2 * (60 - 12) / 6
    )  # the orienter's, and the model's
    assert not many["pools emptied"]
    found = np.load(job["out"])["templates"]
    exact = np.load(earsweep.embed(ears, device="cpu", **job).out)["templates"]
    cosines = (found * exact).sum(1)
    assert cosines[:6].min() >= 0.9999 and cosines.min() > 0.999
    in_fp32 = earsweep.embed(ears, device="cuda", precision="fp32", **job)
    np.testing.assert_allclose(np.load(in_fp32.out)["templates"], exact, atol=1e-4)


def scaled(gain, offset=0.0):
    """A network whose first layer is `gain` times as large, and lies `offset` from zero."""
    torch.manual_seed(0)
    first, second = nn.Conv2d(3, 8, 3, bias=False), nn.Conv2d(8, 8, 1, bias=False)
    first.weight.data *= gain
    second.weight.data /= gain
    if offset:
        first.bias = nn.Parameter(torch.full([8], offset))
        second.bias = nn.Parameter(-offset * second.weight.data.sum((1, 2, 3)))
    return nn.Sequential(first, second, nn.ReLU())


@pytest.mark.parametrize(
    ("gain", "offset", "allowed"), [(1, 0, {"fp16"}), (1e6, 0, {"bf16", "tf32"}), (1, 1e3, {"fp32"})]
)
def test_the_fastest_precision_that_agrees_is_taken(gpu, own_ears, tmp_path, caplog, gain, offset, allowed):
    job = {"model": scaled(gain, offset), "size": 16, "dtype": "fp32", "decoder": "pillow"}
    with caplog.at_level(logging.INFO, "earsweep"):
        result = earsweep.embed(own_ears, device="cuda", out=tmp_path / "gpu.npz", **job)
    exact = earsweep.embed(own_ears, device="cpu", out=tmp_path / "cpu.npz", **job)
    assert result.precision in allowed and f"Computing in {result.precision}" in caplog.text
    assert exact.precision == "fp32"
    assert (np.load(result.out)["templates"] * np.load(exact.out)["templates"]).sum(1).min() >= 0.9999


def test_a_later_batch_that_overflows_is_computed_again_in_fp32(gpu, tmp_path, tune):
    tune(DECODE_BATCH=2)
    for number, grey in enumerate((1, 2, 255, 3)):
        Image.new("RGB", (8, 8), (grey,) * 3).save(tmp_path / f"{'abcd'[number]}.png")
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False))
    model[0].weight.data = torch.tensor([4e4, 3e4, 2e4, 1e4]).view(4, 1, 1, 1).repeat(1, 3, 1, 1)
    job = {"model": model, "size": 8, "mean": "0,0,0", "std": "1,1,1", "batch": 2, "device": "cuda"}
    result = earsweep.embed(tmp_path, out=tmp_path / "t.npz", **job)
    assert result.precision == "fp16,fp32"
    np.testing.assert_allclose(
        np.load(result.out)["templates"], [np.arange(4, 0, -1) / 30**0.5] * 4, atol=1e-3
    )
    with pytest.raises(earsweep.EarsweepError, match="Use --precision fp32"):
        earsweep.embed(tmp_path, out=tmp_path / "asked.npz", precision="fp16", **job)


def test_extract_pins_no_more_than_the_host_has_room_for(gpu, ears, tmp_path, monkeypatch):
    def pinned(free):
        monkeypatch.setattr(extraction, "free_host_memory", lambda: free)
        with simulated_gpu():
            job = {"model": TinyNet(), "size": 96, "decoder": "dali", "out": tmp_path / f"{free}.zarr"}
            earsweep.extract(ears, device="cuda", **job)
            return gpu.counts["pinned bytes"]

    pytest.importorskip("nvidia.dali")
    assert pinned(12 * 10**6) <= 6 * 10**6 < pinned(10**10)
