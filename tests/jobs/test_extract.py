import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from PIL import Image, ImageOps

import earsweep
from earsweep import EarsweepError
from earsweep.alignment import orient
from earsweep.features.capture import NetworkSource
from earsweep.imaging import readers
from earsweep.store.features import FeatureStore
from earsweep.store.run import RunFolder
from tests.support import TinyNet, metrics, plain_images


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-2)])
def test_plain_zarr_reads_each_layer_in_its_own_shape(own_ears, job, device, precision, tolerance):
    (own_ears / "001" / "0.jpg").touch()
    earsweep.extract(own_ears, precision=precision, **job | {"device": device})
    group = zarr.open_group(job["out"])
    paths = group["samples/path"][:].tolist()
    assert paths[:2] == ["001/1.jpg", "001/2.jpg"] and group["samples/subject"][:][-1] == "004"
    expected = TinyNet().plain_layers(plain_images([own_ears / path for path in paths], 24))
    assert set(group["layers"]) == set(expected)
    for name, values in expected.items():
        assert group[f"layers/{name}"].dtype == precision.replace("fp", "float")
        np.testing.assert_allclose(group[f"layers/{name}"][:], values, atol=tolerance)


def test_a_batch_is_written_while_the_next_computes(ears, job, monkeypatch):
    second_began, write, feed = threading.Event(), FeatureStore.write, NetworkSource.feed

    def watched_feed(self, layers, samples, start, sink):
        if start:
            second_began.set()
        feed(self, layers, samples, start, sink)

    def held_write(*arguments):
        assert second_began.wait(30)
        write(*arguments)

    monkeypatch.setattr(NetworkSource, "feed", watched_feed)
    monkeypatch.setattr(FeatureStore, "write", held_write)
    assert earsweep.extract(ears, **job).images == 60


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("target", "damage", "reused"),
    [
        ("layers/add/c.1.0.0.0", flip_a_bit, 32),
        ("layers/add/c.0.0.0.0", lambda path: path.unlink(), 28),
        ("layers/add/c.1.0.0.0", lambda path: path.write_bytes(b""), 32),
        ("layers/add/c.1.0.0.0", lambda path: path.write_bytes(path.read_bytes()[:100]), 32),
        ("layers/add/zarr.json", lambda path: path.write_text("{"), 0),
        ("layers/add", shutil.rmtree, 0),
        ("samples/subject/c/0", lambda path: path.unlink(), 60),
        ("samples/subject/c/0", flip_a_bit, 60),
    ],
)
def test_a_damaged_store_is_refused_and_then_mended(ears, job, tmp_path, target, damage, reused):
    store, run = (
        earsweep.extract(ears, **job).out,
        {"out": tmp_path / "run", "overwrite": True, "layers": "add"},
    )
    expected = metrics(earsweep.sweep(store, **run))
    damage(store / target)
    with pytest.raises(EarsweepError, match="the store is damaged"):
        earsweep.sweep(store, **run)
    assert earsweep.extract(ears, memory="300kB", **job).images_reused == reused
    np.testing.assert_allclose(metrics(earsweep.sweep(store, **run)), expected, atol=1e-4)


def test_an_unfinished_store_holds_nan_and_is_refused(ears, job, tmp_path, monkeypatch):
    write = FeatureStore.write

    def fill_the_disk(self, name, start, values):
        if start:
            raise OSError(28, "No space left on device")
        write(self, name, start, values)

    with monkeypatch.context() as patch, pytest.raises(EarsweepError, match="the disk is full"):
        patch.setattr(FeatureStore, "write", fill_the_disk)
        earsweep.extract(ears, **job)
    assert np.isnan(zarr.open_group(job["out"])["layers/stem"][32:]).all()
    with pytest.raises(EarsweepError, match="unfinished"):
        earsweep.sweep(job["out"], out=tmp_path / "run")
    assert earsweep.extract(ears, **job).images_reused == 32


def test_a_store_that_cannot_fit_is_refused_before_any_layer_is_computed(ears, job, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.setattr(NetworkSource, "feed", None)
    with pytest.raises(EarsweepError, match=r"1\.1 MB more is needed"):
        earsweep.extract(ears, **job)


def test_values_that_overflow_are_not_stored(own_ears, job):
    job["model"].stem.weight.data *= 1e5
    with pytest.raises(EarsweepError, match="`stem` holds NaN or infinite"):
        earsweep.extract(own_ears, precision="fp16", layers="stem", **job)


def test_a_store_serves_filters_and_other_names_and_refuses_other_settings(ears, job, tmp_path):
    store = earsweep.extract(ears, **job | {"out": tmp_path / "x.zarr", "layers": "add,head.3"}).out
    ask = {"where": ["subject=002", "subject=005", "subject=011"], "layers": "head", "norms": "whole"}
    stored = earsweep.sweep(store, out=tmp_path / "run", device="cpu", **ask)
    assert stored.rows[0].layer == "head" and stored.images == 15
    np.testing.assert_allclose(metrics(stored), metrics(earsweep.sweep(ears, **job, **ask)), atol=1e-9)
    for setting, cause in (({"layers": "stem"}, "no layer `stem`"), ({"size": 32}, "--size 24, not 32")):
        with pytest.raises(EarsweepError, match=cause):
            earsweep.sweep(store, out=tmp_path / "other", **setting)


def test_a_dry_run_gives_the_stores_size(ears, job):
    estimate = earsweep.extract(ears, dry_run=True, layers="stem", **job)
    assert estimate.disk == 60 * 6 * 12 * 12 * 4 and not job["out"].exists()


def test_overwrite_never_takes_the_users_images(own_ears, job):
    data = own_ears.rename(own_ears.with_name("samples"))
    for out, cause in ((data.parent, "folder `samples` of yours"), (data, "is DATA itself")):
        with pytest.raises(EarsweepError, match=cause):
            earsweep.extract(data, overwrite=True, **job | {"out": out})
    assert len(list(data.glob("*/*.jpg"))) == 12


def test_a_resumed_extraction_decodes_only_what_is_missing(ears, job, monkeypatch):
    job |= {"batch": 8, "orient": "auto", "random_weights": True}
    store = earsweep.extract(ears, **job).out
    expected = zarr.open_array(store / "layers/add")[:]
    (store / "layers/add/c.2.0.0.0").unlink()
    decoded, real = [], readers._prepare
    monkeypatch.setattr(readers, "_prepare", lambda *given: decoded.append(1) or real(*given))
    assert earsweep.extract(ears, **job).images_reused == 52 and len(decoded) == 8
    np.testing.assert_array_equal(zarr.open_array(store / "layers/add")[:], expected)


def test_a_set_too_large_to_hold_is_oriented_as_in_a_sweep(own_ears, job, tmp_path, monkeypatch):
    monkeypatch.setattr(orient, "SAMPLE", 6)
    for file in sorted(own_ears.glob("*/*"))[::3]:
        ImageOps.mirror(Image.open(file)).save(file)
    (own_ears / "001/0.jpg").write_text("?")
    job |= {"orient": "auto", "random_weights": True, "layers": "add", "batch": 5}
    store = earsweep.extract(own_ears, **job | {"out": tmp_path / "x.zarr"}).out
    direct = earsweep.sweep(own_ears, **job)
    assert zarr.open_group(store).attrs["mirrored"] == RunFolder(direct.out).record()["mirrored"] != []
    np.testing.assert_allclose(
        metrics(earsweep.sweep(store, out=tmp_path / "run")), metrics(direct), atol=1e-6
    )


def test_a_flat_folder_is_extracted_inspected_and_timed(own_ears, job, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for number, file in enumerate(own_ears.glob("*/*")):
        file.rename(flat / f"photo{number}.jpg")
    assert earsweep.extract(flat, **job).images == 12
    with pytest.raises(EarsweepError, match="without subjects"):
        earsweep.sweep(job["out"], out=tmp_path / "run")
    found = earsweep.inspect(flat, sheet=tmp_path / "sheet.jpg")
    assert (found.images, found.subjects, found.genuine, found.impostor) == (12, 0, 0, 0)
    small = {"images": 8, "values": 8, "dense": 8, "size": 32, "model": "test_resnet"}
    small |= {"repeats": 2, "seconds": 0.01}
    assert earsweep.bench(flat, batch=5, precision="bf16", **small).settings["batch"] == 5
