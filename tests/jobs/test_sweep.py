import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.allpairs import executor
from earsweep.core.norms import NORMS
from earsweep.data.pairs import FirstSecond, listed
from earsweep.data.reading import read_samples
from earsweep.store.fingerprint import fingerprint
from earsweep.store.run import RunFolder
from tests.support import ROOT, TinyNet, metrics, plain_images, plain_metrics, plain_scores, read_csv


@pytest.mark.parametrize("memory", ["1GB", "300kB"])
@pytest.mark.parametrize("route", ["images", "store"])
def test_every_row_matches_the_plain_definition(ears, job, tmp_path, device, route, memory):
    job |= {"device": device, "memory": memory}
    if route == "store":
        store = earsweep.extract(ears, **job | {"out": tmp_path / "x.zarr"}).out
        earsweep.sweep(store, norms="all", out=job["out"], memory=memory, device=device)
    else:
        earsweep.sweep(ears, norms="all", **job)

    trials = np.load(job["out"] / "trials.npz")
    layers = TinyNet().plain_layers(plain_images([ears / path for path in trials["path"]], 24))
    rows = read_csv(job["out"] / "results.csv")
    assert [(row["layer"], row["norm"]) for row in rows] == [
        (name, norm) for name in layers for norm in NORMS
    ]
    for number, row in enumerate(rows):
        kept = np.load(job["out"] / "rows" / f"{number:05d}.npz")["trial_scores"]
        expected = plain_scores(layers[row["layer"]], row["norm"])[tuple(trials["pairs"].T)]
        np.testing.assert_allclose(kept, expected, atol=1e-5)
        assert (float(row["eer"]), float(row["auc"])) == pytest.approx(plain_metrics(trials["genuine"], kept))
        assert (row["genuine"], row["impostor"]) == ("120", "1650")
    assert (json.loads((job["out"] / "run.json").read_text())["passes"] > 1) == (memory == "300kB")


def test_half_precision_stays_close(ears, job, tmp_path, device):
    job |= {"device": device, "layers": "act,add", "norms": "channel"}
    half = earsweep.sweep(ears, **job | {"precision": "fp16", "out": tmp_path / "half"})
    np.testing.assert_allclose(metrics(half), metrics(earsweep.sweep(ears, **job)), atol=0.002)


def test_a_shuffled_manifest_and_a_list_of_all_pairs_give_the_folders_figures(ears, job, tmp_path):
    files = np.random.default_rng(0).permutation(sorted(ears.glob("*/*")))
    manifest, pairs = tmp_path / "set.csv", tmp_path / "pairs.csv"
    manifest.write_text("path,subject\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    pairs.write_text(
        "path_a,path_b\n" + "".join(f"{a},{b}\n" for i, a in enumerate(files) for b in files[:i])
    )
    job |= {"layers": "act,add", "norms": "channel", "overwrite": True}
    expected = metrics(earsweep.sweep(ears, **job))
    for protocol in ("all-pairs", pairs):
        np.testing.assert_allclose(
            metrics(earsweep.sweep(manifest, protocol=protocol, **job)), expected, atol=1e-4
        )


def test_two_names_of_one_tensor_give_two_rows_from_one_scoring(ears, job, monkeypatch):

    calls, measure = [], executor.measure
    monkeypatch.setattr(executor, "measure", lambda *given: calls.append(1) or measure(*given))
    first, second = earsweep.sweep(ears, layers="head,head.3", norms="whole", **job).rows
    assert (first.layer, second.layer, first.eer, len(calls)) == ("head.3", "head", second.eer, 1)


def test_unusable_files_are_listed_and_shift_nothing(own_ears, job):
    clean = earsweep.sweep(own_ears, **job)
    (own_ears / "=1+1").mkdir()
    (own_ears / "=1+1" / "<b>.jpg").write_text("no picture")
    (own_ears / "002" / "0.png").touch()
    np.testing.assert_array_equal(metrics(earsweep.sweep(own_ears, overwrite=True, **job)), metrics(clean))
    assert read_csv(job["out"] / "skipped.csv") == [
        {"path": "002/0.png", "reason": "empty file"},
        {"path": "'=1+1/<b>.jpg", "reason": "not an image"},
    ]
    page = (job["out"] / "report.html").read_text()
    assert "2 file(s) were skipped" in page and "=1+1" not in page
    with pytest.raises(EarsweepError, match=r"002/0\.png: empty file"):
        earsweep.sweep(own_ears, strict=True, **job)


@pytest.mark.parametrize(
    ("remove", "cause"), [("*/[23].jpg", "no genuine pair"), ("00[234]/*", "no impostor pair")]
)
def test_a_set_without_both_classes_is_refused_and_leaves_nothing(own_ears, job, remove, cause):
    for file in own_ears.glob(remove):
        file.write_bytes(b"")
    with pytest.raises(EarsweepError, match=cause):
        earsweep.sweep(own_ears, max_skipped=1, **job)
    assert not job["out"].exists()


def test_identical_images_give_flat_rows(own_ears, job):
    for file in own_ears.glob("*/*"):
        Image.new("RGB", (9, 9), "tan").save(file)
    assert all(row.flat for row in earsweep.sweep(own_ears, **job).rows)


def test_a_run_resumes_with_other_memory_and_redoes_only_missing_or_damaged_rows(ears, job, tmp_path):
    first = earsweep.sweep(ears, **job)
    (job["out"] / "rows" / "00002.npz").unlink()
    damaged = bytearray((file := job["out"] / "rows" / "00005.npz").read_bytes())
    damaged[-2000] ^= 1
    file.write_bytes(damaged)
    again = earsweep.sweep(shutil.copytree(ears, tmp_path / "moved"), memory="5MB", **job)
    assert again.rows_reused == json.loads((job["out"] / "run.json").read_text())["rows_reused"] == 14
    np.testing.assert_allclose(metrics(again), metrics(first), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"size": 32}, "size was 24, now 32"),
        ({"norms": "patch"}, "norms was"),
        ({"layers": "stem"}, "layers"),
        ({"protocol": "first-second"}, "protocol was all-pairs"),
        ({"model": TinyNet(seed=1)}, "the weights changed"),
        ({"where": ["subject=001", "subject=002"]}, "the images changed"),
        ({}, "the images changed"),
    ],
)
def test_other_settings_or_inputs_are_refused_until_overwritten(own_ears, job, change, cause):
    earsweep.sweep(own_ears, **job)
    (job["out"] / "notes.txt").write_text("mine")
    before = (job["out"] / "results.csv").read_bytes()
    if not change:
        shutil.copy(own_ears / "001" / "1.jpg", own_ears / "001" / "2.jpg")
    with pytest.raises(EarsweepError, match=cause):
        earsweep.sweep(own_ears, **job | change)
    assert (job["out"] / "results.csv").read_bytes() == before
    assert earsweep.sweep(own_ears, overwrite=True, **job | change).rows_reused == 0
    assert (job["out"] / "notes.txt").read_text() == "mine"


def test_files_of_others_a_second_writer_and_a_newer_format_are_refused(own_ears, job):
    job["out"].mkdir()
    (job["out"] / "results.csv").write_text("mine")
    with pytest.raises(EarsweepError, match=r"holds results\.csv"):
        earsweep.sweep(own_ears, **job)
    with RunFolder(job["out"]).locked(), pytest.raises(EarsweepError, match="another earsweep command"):
        earsweep.sweep(own_ears, overwrite=True, **job)
    assert (job["out"] / "results.csv").read_text() == "mine"
    (job["out"] / "run.json").write_text('{"format": "earsweep run", "format_version": 99}')
    with pytest.raises(EarsweepError, match="Upgrade earsweep"):
        earsweep.report(job["out"])


def test_a_dry_run_writes_nothing_and_counts_the_real_passes(ears, job):
    estimate = earsweep.sweep(ears, dry_run=True, memory="300kB", **job)
    assert not job["out"].exists()
    assert (estimate.rows, estimate.pairs) == (16, 1770) and estimate.seconds["total"] > 0
    earsweep.sweep(ears, memory="300kB", **job)
    assert estimate.passes == json.loads((job["out"] / "run.json").read_text())["passes"]
    assert earsweep.sweep(ears, dry_run=True, **job).rows == 0


def test_progress_ends_at_its_total(ears, job):

    shares = {}

    class Watcher(earsweep.Progress):
        @contextmanager
        def task(self, description, total):
            amounts = []
            yield amounts.append
            shares[description] = sum(amounts) / total

    earsweep.sweep(ears, memory="300kB", progress=Watcher(), **job)
    assert shares == pytest.approx({"Decoding": 1, "Sweeping": 1})


@pytest.mark.parametrize("memory", [None, "400MB"])
@pytest.mark.parametrize("route", ["images", "store"])
@pytest.mark.parametrize("decoder", ["pillow", "dali"])
def test_real_ears_give_the_reference_figures(tmp_path, decoder, route, memory):
    if not (data := os.environ.get("EARSWEEP_EARVN_6")):
        pytest.skip("needs EARSWEEP_EARVN_6, the slice of EarVN1.0 that tests/reference/README.md describes")
    reference = ROOT / "tests" / "reference" / "earvn-6-resnet18.csv"
    expected = {
        (row["layer"], row["norm"]): (float(row["eer"]), float(row["auc"])) for row in read_csv(reference)
    }
    job = {
        "model": "resnet18.a1_in1k",
        "size": 112,
        "decoder": decoder,
        "orient": "none",
        "layers": [key[0] for key in expected],
    }
    if route == "store":
        data, job = earsweep.extract(Path(data), out=tmp_path / "x.zarr", memory=memory, **job).out, {}
    result = earsweep.sweep(data, norms="all", memory=memory, out=tmp_path / "run", **job)
    shutil.rmtree(tmp_path / "x.zarr", ignore_errors=True)
    worst = np.abs(metrics(result) - [expected[row.layer, row.norm] for row in result.rows]).max()
    print(f"\n{decoder}, {route}, {memory}: off by {worst:.6f} at most, in {result.seconds['total']:.0f} s")
    assert len(result.rows) == 70 and worst <= 0.002


def test_overwrite_drops_the_fingerprint_of_first_second_as_a_list(own_ears, job):
    run = RunFolder(earsweep.sweep(own_ears, protocol="first-second", **job).out)
    fresh, samples = run.record()["identity"], read_samples(own_ears)
    pairs = listed(FirstSecond(samples.subjects)).fingerprint()
    run.update(identity=fresh | {"pairs_fingerprint": fingerprint([list(samples.paths), pairs])})
    earsweep.sweep(own_ears, protocol="first-second", overwrite=True, **job)
    assert run.record()["identity"] == fresh


def test_all_pairs_are_not_listed_to_compare_them_with_a_run_of_first_second(tmp_path, monkeypatch):
    np.save(file := tmp_path / "x.npy", np.random.default_rng(0).normal(size=(40, 8)))
    given = {"subjects": np.arange(40) // 4, "out": tmp_path / "run", "device": "cpu"}
    earsweep.sweep(file, protocol="first-second", **given)
    monkeypatch.setattr("earsweep.sweeping.spec.listed", lambda _: pytest.fail("a large set would not fit"))
    with pytest.raises(EarsweepError, match="protocol was first-second"):
        earsweep.sweep(file, **given)
    assert earsweep.sweep(file, overwrite=True, **given).rows_reused == 0
