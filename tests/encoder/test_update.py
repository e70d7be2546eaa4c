"""`embed --update`, shards, and resuming."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import earsweep
from earsweep import EarsweepError
from earsweep.core import limits
from earsweep.data.synthetic import write_ears
from earsweep.encoder.embedding import EmbedJob
from earsweep.store.templates import read_templates
from tests.support import TinyNet, environment, oval, save

TINY = {"size": 24, "device": "cpu"}
FORMS = [("t.npz", None), ("t.zarr", None), ("t.mat", None), ("t.parquet", None), ("t.parquet", 5)]


@pytest.fixture
def embedded(monkeypatch):
    """The paths that have gone through the stream."""
    paths, real = [], EmbedJob._as_part

    def noted(*given):
        paths.extend((part := real(*given)).paths.tolist())
        return part

    monkeypatch.setattr(EmbedJob, "_as_part", noted)
    return paths


def embed(data, out, **settings):
    return earsweep.embed(
        data, out=out, **({} if "encoder" in settings else TINY | {"model": TinyNet()}) | settings
    )


def contents(out):
    files = [file for file in (out, *out.rglob("*")) if file.is_file()]
    return {file.relative_to(out): file.read_bytes() for file in files}


def assert_same(a, b):
    a, b = read_templates(a), read_templates(b)
    assert (a.paths, a.subjects, a.encoder, a.about) == (b.paths, b.subjects, b.encoder, b.about)
    np.testing.assert_array_equal(a.columns["digests"], b.columns["digests"])
    np.testing.assert_allclose(a.templates, b.templates, atol=1e-3)


@pytest.mark.parametrize(("name", "shard_rows"), FORMS)
def test_update_embeds_only_what_is_new_or_changed(own_ears, ears, tmp_path, embedded, name, shard_rows):
    out = embed(own_ears, tmp_path / name, shard_rows=shard_rows).out
    shutil.copy(ears / "009/1.jpg", own_ears / "002/0.jpg")
    status = (own_ears / "003/1.jpg").stat()
    changed = (ears / "010/1.jpg").read_bytes()
    (own_ears / "003/1.jpg").write_bytes(changed)
    os.utime(own_ears / "003/1.jpg", ns=(status.st_atime_ns, status.st_mtime_ns))
    (own_ears / "001/2.jpg").unlink()
    before = contents(out)
    with pytest.raises(EarsweepError, match="Add --update"):
        embed(own_ears, out)
    assert contents(out) == before

    embedded.clear()
    result = embed(own_ears, out, update=True)
    assert embedded == ["002/0.jpg", "003/1.jpg"] and out.is_dir() == (name == "t.zarr" or bool(shard_rows))
    assert (result.images, result.images_reused, result.images_dropped) == (12, 10, 1)
    assert_same(out, embed(own_ears, tmp_path / f"fresh-{name}", shard_rows=shard_rows).out)
    written = out.stat().st_mtime_ns
    assert [embed(own_ears, out, update=again).images_reused for again in (True, False)] == [12, 12]
    assert out.stat().st_mtime_ns == written and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("shard_rows", [None, 5])
@pytest.mark.parametrize("fault", ["vanished", "empty", "manifest without images", "unreadable"])
def test_a_source_that_fails_leaves_the_file(own_ears, tmp_path, monkeypatch, fault, shard_rows):
    data = own_ears
    if fault == "manifest without images":
        data = tmp_path / "list.csv"
        data.write_text("\n".join(["path", *map(str, own_ears.glob("*/*"))]))
    out = embed(data, tmp_path / "t.parquet", shard_rows=shard_rows).out
    before, read = contents(out), Path.read_bytes

    def failing(path):
        if path == own_ears / "002/1.jpg":
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    if fault == "unreadable":
        monkeypatch.setattr(Path, "read_bytes", failing)
    else:
        shutil.rmtree(own_ears)
    if fault == "empty":
        own_ears.mkdir()
    with pytest.raises(
        EarsweepError, match=r"no such file|holds no images|no image can be used|Input/output"
    ):
        embed(data, out, update=True)
    assert contents(out) == before


def test_a_skipped_file_is_tried_again_and_changes_nothing_until_it_is_mended(own_ears, ears, tmp_path):
    (own_ears / "002/0.jpg").write_text("?")
    out = embed(own_ears, tmp_path / "t.npz").out
    again = embed(own_ears, out)
    assert (again.images_reused, again.skipped) == (12, [("002/0.jpg", "not an image")])
    shutil.copy(ears / "009/1.jpg", own_ears / "002/0.jpg")
    with pytest.raises(EarsweepError, match="Add --update"):
        embed(own_ears, out)
    assert embed(own_ears, out, update=True).images == 13


def test_labels_sides_and_masks_count_as_changes(own_ears, tmp_path, embedded):
    files = sorted(file.relative_to(own_ears) for file in own_ears.glob("*/*"))
    for file in files:
        save(tmp_path / "masks" / file.with_suffix(".png"), oval())
    lines = ["path,subject,side", *(f"{file},{file.parent},L" for file in files)]
    (data := own_ears / "m.csv").write_text("\n".join(lines))
    settings = {"orient": "labels", "align": "mask", "masks": tmp_path / "masks", "shard_rows": 5}
    out = embed(data, tmp_path / "t.parquet", **settings).out
    lines[1:3] = "001/1.jpg,other,L", "001/2.jpg,001,R"
    data.write_text("\n".join(lines))
    save(tmp_path / "masks/004/1.png", oval(radii=(0.3, 0.3)))
    embedded.clear()
    embed(data, out, update=True, **settings)
    assert embedded == ["001/2.jpg", "004/1.jpg"]
    assert_same(out, embed(data, tmp_path / "fresh.parquet", **settings).out)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_masks_are_made_for_the_new_images_alone(own_ears, ears, tmp_path, embedded):
    torch.manual_seed(0)
    torch.jit.trace(torch.nn.Conv2d(3, 1, 1), torch.rand(2, 3, 8, 8)).save(model := tmp_path / "masks.pt")
    (own_ears / "002/0.jpg").write_text("?")
    settings = {"align": "fan", "segmenter": model, "update": True}
    out = embed(own_ears, tmp_path / "t.npz", **settings).out
    assert embed(own_ears, out, **settings).images_reused == 12
    shutil.copy(ears / "009/1.jpg", own_ears / "002/0.jpg")
    embedded.clear()
    assert embed(own_ears, out, **settings).images == 13 and embedded == ["002/0.jpg"]
    assert_same(out, embed(own_ears, tmp_path / "fresh.npz", **settings).out)


def test_images_of_low_quality_are_remembered(own_ears, encoder, tmp_path, embedded):
    quality = np.load(embed(own_ears, tmp_path / "all.npz", encoder=encoder).out)["quality"]
    settings = {"encoder": encoder, "min_quality": float(np.median(quality))}
    out = embed(own_ears, tmp_path / "t.npz", **settings).out
    embedded.clear()
    assert embed(own_ears, out, update=True, **settings).images == 6 and not embedded
    assert embed(own_ears, out, update=True, encoder=encoder).images == 12 and len(embedded) == 6
    assert_same(out, tmp_path / "all.npz")


def test_an_update_keeps_the_orientation_that_the_file_learned(own_ears, tmp_path):
    settings = {"orient": "auto", "random_weights": True}
    before = read_templates(out := embed(own_ears, tmp_path / "t.npz", **settings).out)
    shutil.copy(own_ears / "001/1.jpg", own_ears / "004/9.jpg")
    assert embed(own_ears, out, update=True, **settings).images_reused == 12
    after = read_templates(out)
    assert after.encoder == before.encoder
    np.testing.assert_allclose(after.templates[-1], before.templates[0], atol=1e-3)


def test_an_update_mixes_no_encoders_and_spares_a_gallery(own_ears, tmp_path):
    out = embed(own_ears, tmp_path / "t.npz").out
    with pytest.raises(EarsweepError, match="another encoder"):
        embed(own_ears, out, update=True, model=TinyNet(1))
    earsweep.enrol(out, gallery=tmp_path / "g.npz")
    with pytest.raises(EarsweepError, match="is a gallery"):
        embed(own_ears, tmp_path / "g.npz", update=True)


def test_each_file_is_read_once(own_ears, tmp_path, monkeypatch):
    opened, real = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path) or real(path, *a, **k))
    embed(own_ears, tmp_path / "t.npz")
    assert sorted(path for path in opened if own_ears in path.parents) == sorted(own_ears.glob("*/*"))


@pytest.mark.parametrize("decoder", ["pillow", "dali"])
def test_reader_processes_give_what_threads_give(own_ears, tmp_path, monkeypatch, decoder):
    pytest.importorskip("nvidia.dali")
    (own_ears / "002/0.jpg").write_text("?")
    monkeypatch.chdir(tmp_path)
    in_threads = embed("ears", tmp_path / "a.npz", decoder=decoder).out
    monkeypatch.setattr(limits, "MIN_IMAGES_FOR_PROCESSES", 1)
    monkeypatch.setattr("earsweep.imaging.readers.read_files", None)  # in this process alone
    assert embed("ears", tmp_path / "b.npz", decoder=decoder).out.read_bytes() == in_threads.read_bytes()


# It has no `__main__` guard. The slow disk keeps it alive long enough to be killed anywhere.
SCRIPT = f"""
import os, sys, time, earsweep
from earsweep.core import limits, tuning
from tests.support import TinyNet
tuning.DECODE_BATCH, tuning.PART, limits.MIN_IMAGES_FOR_PROCESSES = 8, tuning.PerDevice(8, 8), 1
rename = os.replace
os.replace = lambda *paths: (time.sleep(0.05), rename(*paths))
earsweep.embed(sys.argv[1], model=TinyNet(), out=sys.argv[2], shard_rows=20, update=True, **{TINY})
"""


def test_killed_commands_end_with_the_same_file_and_leave_no_process(tmp_path, embedded):
    data, out, delays = write_ears(tmp_path / "ears", 16, 5), tmp_path / "t.parquet", random.Random(0)
    (script := tmp_path / "job.py").write_text(SCRIPT)
    for step, finished in enumerate((0, 80)):
        with subprocess.Popen([sys.executable, script, data, out], env=environment()) as child:
            while len(list(tmp_path.glob(".t.parquet.unfinished/parts/*.npz"))) < 4 and child.poll() is None:
                time.sleep(0.005)
            time.sleep(delays.uniform(0, 0.1))
            readers = psutil.Process(child.pid).children()
            child.kill()
        assert child.returncode == -signal.SIGKILL and readers
        if finished:
            assert len(read_templates(out).paths) == finished
        else:
            assert (out / "part-00000.parquet").exists()
            with pytest.raises(EarsweepError, match="unfinished"):
                read_templates(out)
        embedded.clear()
        result = embed(data, out, shard_rows=20, update=True)
        assert result.images_reused == result.images - len(embedded) >= finished + 32
        assert contents(out) == contents(embed(data, tmp_path / f"{step}.parquet", shard_rows=20).out)
        alive = psutil.wait_procs(readers, 20)[1] if step else []
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
        write_ears(data, 32, 5)


def test_an_update_keeps_what_another_tool_noted(own_ears, job, tmp_path):
    job |= {"out": tmp_path / "t.npz"}
    stored = dict(np.load(earsweep.embed(own_ears, **job).out))
    about = json.loads(str(stored["about"])) | {"consent": "form 7"}
    np.savez(job["out"], **stored | {"about": json.dumps(about)})
    (own_ears / "001/1.jpg").unlink()
    assert earsweep.embed(own_ears, update=True, **job).images_dropped == 1
    assert json.loads(str(np.load(job["out"])["about"]))["consent"] == "form 7"


def test_an_update_does_not_go_on_in_an_fp16_that_nobody_chose(own_ears, job, tmp_path):
    job |= {"out": tmp_path / "t.npz", "layers": "stem", "norms": "spatial-mean"}
    stored = dict(np.load(earsweep.embed(own_ears, dtype="fp16", **job).out))
    assert earsweep.embed(own_ears, update=True, **job).images_reused == 12
    about = {key: value for key, value in json.loads(str(stored["about"])).items() if key != "dtype"}
    np.savez(job["out"], **stored | {"about": json.dumps(about)})
    with pytest.raises(EarsweepError, match="--dtype"):
        earsweep.embed(own_ears, update=True, **job)
