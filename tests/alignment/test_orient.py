import json
import os

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from scipy.stats import norm

import earsweep
from earsweep.alignment import orient
from earsweep.core.progress import Progress
from earsweep.data.synthetic import draw_ear
from earsweep.features.hub import WeightsUnavailable
from earsweep.features.models import load_network
from tests.support import SMALL_FIT, metrics, need_weights, save


def sided_ears(folder, mirrored):
    """Ears with a cheek on one side, of which the given ones face the other way."""
    for number in range(24):
        ear = draw_ear(number // 4, number % 4).resize((96, 136))
        ImageDraw.Draw(ear).polygon([(0, 0), (12, 0), (40, 136), (0, 136)], fill="wheat")
        (folder / str(number // 4)).mkdir(parents=True, exist_ok=True)
        (ImageOps.mirror(ear) if number in mirrored else ear).save(
            folder / str(number // 4) / f"{number}.png"
        )
    return folder


@pytest.mark.parametrize(
    ("mirrored", "expected"), [([], []), ([0, 5, 6, 23], [0, 5, 6, 23]), (range(3, 24), [0, 1, 2])]
)
def test_the_smaller_group_is_mirrored_also_beyond_the_sample(tmp_path, job, monkeypatch, mirrored, expected):
    need_weights("timm/resnet18.a1_in1k")
    monkeypatch.setattr(orient, "SAMPLE", 10)
    result = earsweep.sweep(sided_ears(tmp_path / "data", mirrored), orient="auto", layers="act", **job)
    assert json.loads((job["out"] / "run.json").read_text())["mirrored"] == [
        f"{n // 4}/{n}.png" for n in expected
    ]
    one_sided = sided_ears(tmp_path / "one-sided", set(mirrored) ^ set(expected))
    plain = earsweep.sweep(one_sided, layers="act", **job | {"out": tmp_path / "plain"})
    np.testing.assert_allclose(metrics(result), metrics(plain), atol=1e-3)


def test_a_resumed_run_keeps_its_flags(tmp_path, job, monkeypatch):
    job |= {"data": sided_ears(tmp_path / "data", [1, 7]), "orient": "auto", "random_weights": True}
    first = earsweep.sweep(**job)
    assert json.loads((job["out"] / "run.json").read_text())["mirrored"]
    (job["out"] / "rows" / "00000.npz").unlink()
    monkeypatch.setattr(orient.Orienter, "sides", None)
    np.testing.assert_array_equal(metrics(earsweep.sweep(**job)), metrics(first))


@pytest.mark.parametrize(
    ("variable", "centre", "expected"),
    [
        ("EARSWEEP_EARVN_6", False, (0.393, 0.639)),
        ("EARSWEEP_EARVN_6", True, (0.370, 0.681)),
        ("EARSWEEP_IITD_221", False, (0.072, 0.983)),
        ("EARSWEEP_IITD_221", True, (0.036, 0.994)),
    ],
)
def test_real_ears_give_the_reference_figures(tmp_path, variable, centre, expected):
    if variable not in os.environ:
        pytest.skip(f"needs {variable} set to that data set")
    job = {"model": orient.MODEL, "size": 112, "layers": orient.LAYER, "norms": "channel", "out": tmp_path}
    result = earsweep.sweep(os.environ[variable], orient="auto", centre=centre, **job)
    np.testing.assert_allclose(metrics(result)[0], expected, atol=0.01)


def test_the_quick_copy_decides_as_the_stored_network_does_and_leaves_it_alone():
    torch.manual_seed(0)
    network, pixels = (
        load_network(orient.MODEL, orient.SIZE, True),
        (torch.rand(24, 112, 112, 3) * 255).byte(),
    )
    pixels[:16, :, :56] = pixels[16:, :, 56:] = 0  # two sides
    for name, tensor in network.module.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else tensor.normal_(std=0.1)
    before, orienter = network.fingerprint(), orient.Orienter(network)
    learnt = orienter.sides(24, lambda rows: [pixels[rows]], Progress()).mirror
    assert 0 < learnt.sum() <= 12 and network.fingerprint() == before
    again = orienter.sides(24, lambda rows: [pixels[rows]], Progress())
    assert learnt.tolist() == orienter(pixels).tolist() == again.mirror.tolist()


def test_the_pixels_that_orient_are_reused_unchanged(tmp_path, job):
    job |= {"data": sided_ears(tmp_path / "data", [1, 7]), "orient": "auto", "random_weights": True}
    first = earsweep.sweep(**job | {"size": orient.SIZE})
    assert json.loads((job["out"] / "run.json").read_text())["mirrored"]
    for row in (job["out"] / "rows").iterdir():  # a resumed run decodes with the flags instead
        row.unlink()
    assert earsweep.sweep(**job | {"size": orient.SIZE}).rows == first.rows


def test_the_margin_is_where_the_rarer_side_becomes_nine_times_as_likely():
    strength = np.random.default_rng(0).normal(5, 1, 2000)
    for rarer in (1000, 100, 0):
        margin = orient.weak_margin(np.where(np.arange(2000) < rarer, -strength, strength))
        likelihoods = norm.pdf(-margin, [-strength.mean(), strength.mean()], strength.std())
        assert likelihoods[0] * (rarer + 1) / (likelihoods[1] * (2001 - rarer)) == pytest.approx(9)
    assert orient.weak_margin(np.zeros(3)) == 0


def test_an_image_of_uncertain_side_is_left_alone_and_reported(tmp_path, job, caplog):
    need_weights("timm/resnet18.a1_in1k")
    caplog.set_level("INFO", "earsweep")
    data = sided_ears(tmp_path / "data", [1])
    ear = Image.open(data / "0/0.png")
    Image.blend(ear, ImageOps.mirror(ear), 0.52).save(data / "0/0.png")  # faintly the other side
    store = earsweep.extract(data, orient="auto", layers="act", **job | {"out": tmp_path / "s.zarr"}).out
    assert "The side of 1 of 24 images is uncertain" in caplog.text
    earsweep.sweep(store, out=tmp_path / "stored")
    for _ in range(2):  # a resumed run keeps the list
        earsweep.sweep(data, orient="auto", layers="act", **job)
    for run in (job["out"], tmp_path / "stored"):
        record = json.loads((run / "run.json").read_text())
        assert (record["mirrored"], record["uncertain_side"]) == (["0/1.png"], ["0/0.png"])
        assert "The side of 1 image(s) is uncertain" in (run / "report.html").read_text()


def mirrored_in(run):
    return json.loads((run / "run.json").read_text())["mirrored"]


def test_ears_are_oriented_by_default(tmp_path, job, orienting):
    data, job = sided_ears(tmp_path / "data", [1, 7]), job | {"layers": "act"}
    result = earsweep.sweep(data, **job)
    assert mirrored_in(job["out"]) == ["0/1.png", "1/7.png"] and result.rows[0].orient == "auto"
    store = earsweep.extract(data, **job | {"out": tmp_path / "s.zarr"}).out
    assert mirrored_in(earsweep.sweep(store, out=tmp_path / "stored").out) == mirrored_in(job["out"])
    warped = earsweep.warp(data, align="resize", out=tmp_path / "warped").out
    assert json.loads((warped / "earsweep.json").read_text())["mirrored"] == mirrored_in(job["out"])


@pytest.mark.parametrize(
    ("sides", "method"), [("LR", "labels"), (["left", "R"], "labels"), ("RR", "none"), (["L", ""], "auto")]
)
def test_the_default_follows_the_side_column(tmp_path, own_ears, job, orienting, sides, method):
    files = enumerate(sorted(own_ears.glob("*/*")))
    lines = [f"{file},{file.parent.name},{sides[row % 2]}\n" for row, file in files]
    (tmp_path / "m.csv").write_text("path,subject,side\n" + "".join(lines))
    assert earsweep.sweep(tmp_path / "m.csv", layers="act", **job).rows[0].orient == method
    assert method == "auto" or len(mirrored_in(job["out"])) == 6 * (method == "labels")


def test_things_with_no_side_stay_as_they_are(tmp_path, job, orienting):
    random = np.random.default_rng(0)
    for number in range(60):  # symmetric patterns, each turned a little
        half = np.random.default_rng(number // 4).integers(0, 255, (12, 6), np.uint8)
        picture = Image.fromarray(np.c_[half, half[:, ::-1]]).resize((96, 96), Image.BICUBIC)
        save(tmp_path / f"data/{number // 4}/{number}.png", np.asarray(picture.rotate(random.normal(0, 6))))
    earsweep.sweep(tmp_path / "data", layers="act", **job)
    record = json.loads((job["out"] / "run.json").read_text())
    assert (record["identity"]["orient"], record["mirrored"], record["uncertain_side"]) == ("auto", [], [])


def test_a_group_that_only_differs_from_the_rest_is_no_side():
    evidence = np.array([3.0] * 6 + [-3.0] * 2)
    for own, expected in ((1, True), (9, False)):  # what else the rarer group's differences hold
        differences = np.c_[evidence, own * (evidence < 0)]
        assert orient.has_sides(evidence, differences @ differences.T, 1.0) is expected


def test_without_the_orienting_network_the_remedy_is_named(own_ears, job, orienting, monkeypatch):
    def offline(*_, **__):
        raise WeightsUnavailable("no connection")

    monkeypatch.setattr(orient, "load_network", offline)
    with pytest.raises(earsweep.EarsweepError, match=r"cannot be downloaded.*--orient none"):
        earsweep.sweep(own_ears, **job)
    assert earsweep.sweep(own_ears, orient="none", **job).rows


def test_an_encoder_that_orients_by_labels_needs_every_side(tmp_path, own_ears):
    files = sorted(own_ears.glob("*/*"))
    for name, sides in (("full", "LR"), ("partial", ["L", ""])):
        lines = [f"{file},{file.parent.name},{sides[row % 2]}\n" for row, file in enumerate(files)]
        (tmp_path / f"{name}.csv").write_text("path,subject,side\n" + "".join(lines))
    encoder = earsweep.fit(tmp_path / "full.csv", out=tmp_path / "e", **SMALL_FIT | {"orient": "labels"}).out
    job = {"encoder": encoder, "out": tmp_path / "t.npz"}
    with pytest.raises(earsweep.EarsweepError, match=r"6 image\(s\) have no side"):
        earsweep.embed(tmp_path / "partial.csv", **job)
    assert earsweep.embed(tmp_path / "partial.csv", orient="labels", **job).images == 12
