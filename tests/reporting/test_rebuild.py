"""`report` gives the page that each command wrote, from its folder alone."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.store.folder import REPORT
from tests.data.packing import pack_folder
from tests.gallery.sites import people, save
from tests.support import SMALL_BENCH, SMALL_FIT

OUT = Path("out")
DATA = OUT / "report-data.json"
SMALL = {"size": 32, "orient": "none", "random_weights": True}


@pytest.fixture(scope="module")
def encoder(ears, tmp_path_factory):
    return earsweep.fit(ears, out=tmp_path_factory.mktemp("fitted") / "encoder", **SMALL_FIT).out


@pytest.fixture
def inputs(ears, tmp_path, monkeypatch):
    """The folder of everything that a command reads. Its ears hold one copy."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ears, "kim/ears")
    shutil.copy("kim/ears/001/1.jpg", "kim/ears/001/copy.jpg")
    return tmp_path / "kim"


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def delete_reports(folder):
    for path in [path for name in REPORT for path in folder.rglob(name)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def of_scores(inputs):
    scores = np.random.default_rng(0).normal(size=(2, 200))
    earsweep.evaluate(genuine=[*scores[0], np.nan], impostor=scores[1] + 2, distance=True, out=OUT)


def of_groups(inputs):
    earsweep.evaluate(save(inputs / "t.npz", people(0, 12, 4)), by="subject", fmr=0.01, out=OUT)


def of_uerc(inputs):
    templates = people(0, 12, 4)
    templates[0, 0] = 0
    earsweep.evaluate(save(inputs / "t.npz", templates), protocol="uerc2023", out=OUT)


def of_gallery(inputs):
    templates = people(0, 40, 4)
    gallery, probes = save(inputs / "g.npz", templates[:10, :1]), save(inputs / "p.npz", templates)
    earsweep.evaluate(gallery=gallery, probes=probes, out=OUT)


def of_comparison(inputs):
    earsweep.train(inputs / "ears", arch="test_resnet", epochs=1, out=inputs / "net", **SMALL)
    job = {"layers": "embedding", "norms": "whole", "include_training": True, "orient": "none"}
    earsweep.sweep(inputs / "ears", model=str(inputs / "net/model.pt"), out=inputs / "a", **job)
    earsweep.sweep(inputs / "ears", out=inputs / "b", **SMALL_FIT)
    earsweep.compare(inputs / "a", inputs / "b", out=OUT)


def of_study(inputs):
    """It holds sweeps and fusions, with reports of their own."""
    models = {"cnns": "test_resnet", "vits": "test_vit", "handcrafted": "lbp,hog", "norms": "channel"}
    earsweep.study(inputs / "ears", no_pictures=True, out=OUT, **models, **SMALL)


def of_training(inputs):
    earsweep.train(inputs / "ears", arch="test_resnet", epochs=1, repeats=2, out=OUT, **SMALL)


def of_table(inputs):
    job = {"archs": "test_resnet", "rows": "resize", "epochs": 1, "repeats": 1, "include_training": True}
    earsweep.table(inputs / "ears", tests=[inputs / "ears"], out=OUT, **job, **SMALL)


def of_benchmark(inputs):
    job = {"model": "test_resnet", "size": 32, "batch": "4,8", "precision": "fp32,tf32", **SMALL_BENCH}
    earsweep.bench(inputs / "ears", out=inputs / "before", **job)
    earsweep.bench(inputs / "ears", against=inputs / "before", out=OUT, **job)


DRAWN = [of_scores, of_groups, of_uerc, of_gallery, of_comparison, of_benchmark]


@pytest.mark.parametrize(
    "command",
    [*(pytest.param(each, marks=pytest.mark.plots) for each in DRAWN), of_study, of_training, of_table],
)
def test_a_deleted_report_comes_back_the_same_without_the_inputs(command, inputs):
    command(inputs)
    first = files(OUT)
    assert "kim" not in first.get(DATA, b"").decode()
    shutil.rmtree(inputs)
    delete_reports(OUT)
    assert earsweep.report(OUT) == OUT / "report.html"
    assert files(OUT) == first


def of_quality(data, encoder, **settings):
    file = earsweep.embed(data, encoder=encoder, out="kim/t.npz").out
    earsweep.evaluate(file, include_training=True, out=OUT, **settings)


def of_audit(data, encoder, **settings):
    earsweep.audit(data, encoder=encoder, out=OUT, **settings)


@pytest.mark.parametrize("command", [of_quality, pytest.param(of_audit, marks=pytest.mark.plots)])
def test_pictures_come_back_unless_they_are_unwanted_or_their_images_are_gone(
    command, encoder, inputs, caplog
):
    command(inputs / "ears", encoder)
    first, pictures = files(OUT), OUT / "pictures.html"
    assert b"<img" in first[pictures]
    without = earsweep.report(OUT, no_pictures=True).read_text()
    assert not pictures.exists() and "pictures.html" not in without
    delete_reports(OUT)
    earsweep.report(OUT)
    assert files(OUT) == first and "cannot be read" not in caplog.text

    shutil.rmtree(inputs)
    assert earsweep.report(OUT).read_text() == without
    assert not pictures.exists() and "cannot be read" in caplog.text


@pytest.mark.parametrize("command", [of_quality, of_audit])
def test_a_command_without_pictures_stores_no_image_for_its_report(command, encoder, inputs):
    command(inputs / "ears", encoder, no_pictures=True)
    earsweep.report(OUT)
    assert ".jpg" not in DATA.read_text() and not (OUT / "pictures.html").exists()


@pytest.mark.parametrize("layout", ["manifest.csv", "shards", "shards/ears.zip"])
def test_an_audit_finds_its_images_after_both_have_moved(layout, encoder, inputs, tmp_path, caplog):
    pack_folder(inputs / "shards/ears.zip", inputs / "ears")
    with (inputs / "manifest.csv").open("w", newline="") as file:
        rows = [(image, image.parent.name) for image in sorted(inputs.glob("ears/*/*"))]
        csv.writer(file).writerows([("path", "subject"), *rows])
    out = earsweep.audit(inputs / layout, encoder=encoder, out=inputs / "audit").out
    first = (out / "pictures.html").read_text()
    assert "001/copy.jpg" in first and tmp_path.name not in (out / DATA.name).read_text()
    delete_reports(moved := inputs.rename(tmp_path / "moved") / "audit")
    earsweep.report(moved)
    assert (moved / "pictures.html").read_text() == first and "cannot be read" not in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "is missing.*same `evaluate` command again"),
        ("{", "is damaged"),
        ({"identity": {}}, "belongs to other results"),
        ({"format_version": 99}, "Upgrade earsweep"),
    ],
)
def test_a_folder_without_usable_report_data_keeps_its_report(change, message, inputs):
    of_scores(inputs)
    first = files(OUT)
    if change is None:
        DATA.unlink()
    else:
        DATA.write_text(change if isinstance(change, str) else json.dumps(json.loads(first[DATA]) | change))
    before = files(OUT)
    with pytest.raises(EarsweepError, match=message):
        earsweep.report(OUT)
    assert files(OUT) == before
    of_scores(inputs)
    assert files(OUT) == first


def test_uerc_needs_its_record_alone_and_by_is_for_sweeps(inputs, caplog):
    of_uerc(inputs)
    DATA.unlink()
    first = files(OUT)
    delete_reports(OUT)
    (OUT / "skipped.csv").unlink()
    earsweep.report(OUT, by="subject")
    assert files(OUT) == first and "--by and --fmr change nothing" in caplog.text
