"""A first pass that runs beside decoding gives what one after it gives, whatever goes wrong on the way."""

from contextlib import contextmanager

import pytest
import torch

import earsweep
from earsweep.core import lane
from earsweep.core.progress import Progress
from earsweep.data.synthetic import write_ears
from earsweep.features.capture import NetworkSource
from earsweep.imaging import pixels
from earsweep.imaging.decoder import PillowDecoder
from earsweep.jobs.plan import MOST_BATCH


@pytest.fixture
def data(tmp_path):
    return write_ears(tmp_path / "ears", 30, 4)


@pytest.fixture
def sweep(data, job, tmp_path, monkeypatch, device):
    """Gives the result, and the decodes and forward calls in their order."""
    monkeypatch.setattr(pixels, "BATCH", 8)
    events = []

    def note(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (events.append(name), real(*given))[1])

    note(PillowDecoder, "decode")
    note(NetworkSource, "feed")

    def run(overlap, **settings):
        events.clear()
        monkeypatch.setitem(lane.OVERLAPS, device.type, overlap)
        monkeypatch.setitem(MOST_BATCH, device.type, 32)
        given = job | {"device": device, "out": tmp_path / str(overlap)} | settings
        return earsweep.sweep(data, **given), list(events)

    return run


@pytest.mark.parametrize("settings", [{}, {"centre": True, "memory": "2MB"}, {"protocol": "first-second"}])
def test_the_network_starts_before_decoding_ends_and_runs_no_more_often(sweep, settings):
    (plain, after), (early, beside) = sweep(False, **settings), sweep(True, **settings)
    assert early.rows == plain.rows and sorted(after) == after
    assert sorted(beside) == after or "memory" in settings  # a second tally takes room from the passes
    assert "decode" in beside[beside.index("feed") :] or "protocol" in settings


def test_the_bar_counts_the_early_pass(sweep):
    done = {}

    class Counting(Progress):
        @contextmanager
        def task(self, description, total):
            amounts = []
            yield amounts.append
            done[description] = sum(amounts) / total

    sweep(True, progress=Counting())
    assert done == pytest.approx({"Decoding": 1, "Sweeping": 1}, abs=0.02)


@pytest.mark.parametrize("protocol", ["all-pairs", "first-second"])
@pytest.mark.parametrize("broken", [0, 70, -1])
def test_an_unusable_file_undoes_the_early_pass(sweep, data, broken, protocol):
    sorted(data.glob("*/*"))[broken].write_bytes(b"no image")
    (plain, _), (early, events) = sweep(False, protocol=protocol), sweep(True, protocol=protocol)
    assert early.rows == plain.rows and early.images == 119 and events.count("decode") == 15


def test_a_refused_file_costs_no_earlier_run(sweep, data):
    first, _ = sweep(True)
    sorted(data.glob("*/*"))[70].write_bytes(b"no image")
    with pytest.raises(earsweep.EarsweepError, match="leave out --strict"):
        sweep(True, strict=True, overwrite=True)
    assert (first.out / "results.csv").exists()


@pytest.mark.parametrize(("owner", "name"), [(PillowDecoder, "decode"), (NetworkSource, "feed")])
def test_running_out_of_memory_in_the_early_pass_loses_no_image(sweep, monkeypatch, owner, name):
    plain, real, calls = sweep(False)[0], getattr(owner, name), []

    def failing(*given):
        calls.append(name)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*given)

    monkeypatch.setattr(owner, name, failing)
    assert sweep(True)[0].rows == plain.rows and len(calls) > 2
