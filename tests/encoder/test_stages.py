"""`embed`'s rate and bottleneck, on a clock that only the stages themselves move."""

import threading
import time

import pytest

import earsweep
from earsweep.encoder.parts import UnfinishedFolder
from earsweep.encoder.runner import Runner
from earsweep.encoder.stages import bottleneck
from earsweep.imaging import readers
from tests.support import TinyNet, call

STEPS = {
    "read": ("earsweep.data.files", "_read_path"),
    "decode": (readers, "read_crop"),
    "network": (Runner, "templates"),
    "write": (UnfinishedFolder, "save"),
}


@pytest.mark.parametrize("stage", STEPS)
def test_the_stage_that_takes_the_time_is_named(stage, ears, tmp_path, monkeypatch, tune, device):
    tune(DECODE_BATCH=8, PART=16, MAX_READERS=1)
    owner, name = STEPS[stage]
    owner = pytest.importorskip(owner) if isinstance(owner, str) else owner
    own, step = threading.local(), getattr(owner, name)

    def slow(*given):
        own.now = getattr(own, "now", 0) + 1
        return step(*given)

    monkeypatch.setattr(time, "perf_counter", lambda: getattr(own, "now", 0))
    monkeypatch.setattr(owner, name, slow)
    monkeypatch.setattr("earsweep.encoder.writing.Throughput.images_per_second", None)
    job = {"model": TinyNet(), "size": 16, "batch": 8, "decoder": "pillow", "device": str(device)}
    assert earsweep.embed(ears, out=tmp_path / "t.npz", **job).bottleneck == stage


def test_reading_and_decoding_add_up_against_the_network():
    assert bottleneck({"read": 3, "decode": 4, "network": 6, "write": 1}) == "decode"
    assert bottleneck({"read": 1, "decode": 4, "network": 6, "write": 1}) == "network"


def test_the_rate_counts_only_what_was_embedded(own_ears, tmp_path):
    job = {"model": "test_resnet", "random_weights": True, "size": 32, "out": tmp_path / "t.npz"}
    first = earsweep.embed(own_ears, **job)
    assert 12 / first.seconds["total"] < first.images_per_second < 12 / first.seconds["encode"]
    again = earsweep.embed(own_ears, update=True, **job)
    assert (again.images_per_second, again.bottleneck) == (None, None)
    flags = "--model", "test_resnet", "--random-weights", "--size", 32, "--out", tmp_path / "u.npz"
    assert "images/s; the bottleneck is " in call("embed", own_ears, *flags).stdout.splitlines()[-1]
