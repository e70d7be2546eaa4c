"""A sweep decodes while it starts, and only if it needs the images."""

import json
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import earsweep
from earsweep.alignment import orient
from earsweep.core.progress import Progress
from earsweep.data.reading import read_data, read_samples
from earsweep.data.synthetic import write_ears
from earsweep.imaging import pixels, stream
from earsweep.pipeline.preprocess import Preprocessor
from earsweep.settings.sweeping import SweepSettings
from earsweep.sweeping import spec
from earsweep.sweeping.resume import SweepRun
from tests.support import metrics

PATIENCE = 60  # seconds, after which a test fails in place of hanging


@pytest.fixture
def decoded(monkeypatch):
    """How often the readers have prepared each file."""
    counts, load = Counter(), stream.load

    def counted(task):
        counts.update(list(task.files))
        return load(task)

    monkeypatch.setattr(stream, "load", counted)
    return counts


@pytest.fixture
def during_checks(monkeypatch):
    """Holds the ops' self-checks back until a batch is decoded, and then calls the given function."""
    has_batch, keep, choose = threading.Event(), pixels.keep_digests, spec.choose_backend
    monkeypatch.setattr(pixels, "keep_digests", lambda *given: keep(*given) or has_batch.set())

    def hold_back(then):
        def later(device):
            assert has_batch.wait(PATIENCE)
            then()
            return choose(device)

        monkeypatch.setattr(spec, "choose_backend", later)

    return hold_back


@pytest.mark.quick
def test_decoding_beside_the_self_checks_gives_the_figures_of_decoding_after_them(
    ears, job, device, during_checks, monkeypatch, tune, tmp_path
):
    tune(DECODE_BATCH=8)
    job, checks = job | {"device": str(device), "layers": "add", "norms": "channel"}, []
    with monkeypatch.context() as patch:
        patch.setattr("earsweep.jobs.sweep.may_resume", lambda *_: True)
        after = earsweep.sweep(ears, **job | {"out": tmp_path / "after"})
    during_checks(lambda: checks.append(1))
    np.testing.assert_array_equal(metrics(earsweep.sweep(ears, **job)), metrics(after))
    assert checks == [1]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, earsweep.EarsweepError])
def test_a_start_that_fails_leaves_no_thread_and_no_folder(ears, job, during_checks, tune, fault):
    def fail():
        raise fault("planted")

    tune(DECODE_BATCH=2)
    during_checks(fail)
    before = set(threading.enumerate())
    with pytest.raises(fault, match="planted"):
        earsweep.sweep(ears, **job)
    assert set(threading.enumerate()) <= before and not job["out"].exists()


def test_a_bad_setting_is_named_before_a_bad_image(own_ears, job):
    next(own_ears.glob("*/*")).write_bytes(b"no image")
    before = set(threading.enumerate())
    with pytest.raises(earsweep.EarsweepError, match="has no column `age`"):
        earsweep.sweep(own_ears, strict=True, by="age", **job)
    with pytest.raises(earsweep.EarsweepError, match="leave out --strict"):
        earsweep.sweep(own_ears, strict=True, **job)
    assert set(threading.enumerate()) <= before and not job["out"].exists()


def test_one_reading_serves_the_orienter_and_the_network(ears, job, decoded, monkeypatch, device):
    def every_third(count, read, progress):
        (seen,) = read(np.arange(count))
        assert seen.shape[1:] == (orient.SIZE, orient.SIZE, 3)
        return orient.Sides(np.arange(count) % 3 == 0, np.zeros(count, bool))

    monkeypatch.setattr(Preprocessor, "orienter", lambda self: SimpleNamespace(sides=every_third))
    settings = SweepSettings.parse(job | {"data": ears, "orient": "auto"})
    preprocessor = Preprocessor(settings, samples := read_data(settings), device, None)
    with preprocessor.decoding_ahead(24):
        found = preprocessor.pixels(24, Progress())
    assert decoded == Counter(list(samples.files)) and found.mirrored == list(samples.paths[::3])
    plain = np.stack(
        [Image.open(file).convert("RGB").resize((24, 24), Image.BILINEAR) for file in samples.files]
    )
    plain[::3] = plain[::3, :, ::-1].copy()
    np.testing.assert_array_equal(found.values.cpu(), plain)


def test_the_readers_digests_give_the_fingerprint_of_a_separate_reading(own_ears, monkeypatch):
    next(own_ears.glob("*/*")).write_bytes(b"no image")
    expected, samples = read_samples(own_ears).fingerprint, read_samples(own_ears)
    pixels.Reader("pillow", torch.device("cpu"), False, Progress()).decode(samples, 8)
    monkeypatch.setattr("earsweep.data.samples.file_digests", None)
    assert samples.fingerprint == expected


def test_a_dry_run_decodes_only_its_sample_and_a_refused_run_nothing(ears, job, decoded, tmp_path):
    earsweep.sweep(write_ears(tmp_path / "more", 30, 10), dry_run=True, **job)
    assert decoded.total() == 256
    earsweep.sweep(ears, layers="add", **job)
    decoded.clear()
    with pytest.raises(earsweep.EarsweepError, match="made with other settings"):
        earsweep.sweep(ears, layers="conv", **job)
    assert not decoded


@pytest.mark.quick
def test_a_finished_run_decodes_nothing_and_keeps_its_record(own_ears, job, decoded):
    def record():
        stored = json.loads((job["out"] / "run.json").read_text())
        return stored | dict.fromkeys(("timings", "peak_memory", "rows_reused", "passes"))

    job |= {"layers": "add,conv", "memory": "50MB"}
    first, before = earsweep.sweep(own_ears, **job), record()
    decoded.clear()
    assert earsweep.sweep(own_ears, **job).rows == first.rows and record() == before and not decoded
    next(job["out"].glob("rows/*.npz")).unlink()
    assert earsweep.sweep(own_ears, **job).rows == first.rows and decoded.total() == 12


def test_a_finished_run_with_a_skipped_image_is_still_refused_under_strict(own_ears, job):
    next(own_ears.glob("*/*")).write_bytes(b"no image")
    earsweep.sweep(own_ears, **job)
    assert earsweep.sweep(own_ears, **job).images == 11
    with pytest.raises(earsweep.EarsweepError, match="leave out --strict"):
        earsweep.sweep(own_ears, strict=True, **job)


def test_a_row_that_vanishes_from_a_finished_run_is_scored_by_the_next_command(own_ears, job, monkeypatch):
    first, claim = earsweep.sweep(own_ears, **job), SweepRun.claim
    with monkeypatch.context() as patch:
        patch.setattr(
            SweepRun, "claim", lambda run, *more: run.folder.row_file(0).unlink() or claim(run, *more)
        )
        with pytest.raises(earsweep.EarsweepError, match="Run the command again"):
            earsweep.sweep(own_ears, **job)
    np.testing.assert_array_equal(metrics(earsweep.sweep(own_ears, **job)), metrics(first))


def test_a_fresh_sweep_reads_each_file_once(ears, job, decoded, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("earsweep.data.samples.file_digests", None)
        earsweep.sweep(ears, layers="add", **job)
    identity = json.loads((job["out"] / "run.json").read_text())["identity"]
    assert decoded.total() == 60 and identity["images_fingerprint"] == read_samples(ears).fingerprint
