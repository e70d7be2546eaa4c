"""The weights that come with the package, on real photographs that they were not trained on."""

import json
import logging
import runpy

import numpy as np
import pytest
import torch
from safetensors import safe_open

import earsweep
from earsweep import EarsweepError
from earsweep.core.device import use_device
from earsweep.features.hub import WeightsUnavailable
from earsweep.locating import backbone, crop_check, heads
from tests.support import ROOT, need_weights, oval, read_csv, save

FIT = {"model": "resnet18.a1_in1k", "size": 48, "layers": "layer2", "orient": "none"}


@pytest.fixture(scope="module")
def located(photos, tmp_path_factory):
    return earsweep.locate(photos, out=tmp_path_factory.mktemp("located")).manifest


@pytest.mark.quick
def test_the_heads_are_small_and_credit_their_data():
    assert heads.FILE.stat().st_size <= 10**6
    with safe_open(heads.FILE, "pt") as file:
        assert "CC BY 4.0" in file.metadata()["credit"]


def test_the_training_script_teaches_a_head_its_boxes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/locator")
    script = runpy.run_path(str(ROOT / "tools/locator/train.py"))
    outline = np.array([[14.0, 10], [42, 60]])
    wanted = script["targets"]([script["Label"](heads.EAR, outline, side=1)], 84).expand(200, -1, -1, -1, -1)
    with use_device("cpu") as device, torch.random.fork_rng([]):
        torch.manual_seed(0)
        head, tokens = heads.DetectionHead(), torch.randn(1, 6, 6, 1152).bfloat16()
        script["fit_head"].__globals__.update(TOKENS_PER_STEP=72, EPOCHS=2)
        script["fit_head"](head, tokens.expand(200, -1, -1, -1), wanted, device)
    found = head(tokens.float().movedim(3, 1))[0, heads.EAR].detach().flatten(1)
    logit, *box, side = found[:, found[heads.LOGIT].argmax()].tolist()
    np.testing.assert_allclose(np.multiply(box, 84), [28, 35, 28, 50], atol=2)
    assert logit > 0 and side > 0


def test_the_backbone_is_dinov2(monkeypatch):
    need_weights(backbone.REPO)
    theirs = (
        pytest.importorskip("transformers").AutoModel.from_pretrained(backbone.REPO).requires_grad_(False)
    )
    monkeypatch.setattr(backbone, "fastest_float", lambda device: torch.float32)
    pixels = torch.rand(1, 518, 518, 3, generator=torch.Generator().manual_seed(0)) * 255
    images = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    wanted = theirs(images.permute(0, 3, 1, 2)).last_hidden_state[0, 1:]
    found = backbone.Backbone(torch.device("cpu"))(pixels)[0, -backbone.WIDTH :].flatten(1).T
    torch.testing.assert_close(found, wanted, atol=0.01, rtol=0)


def test_ears_are_found_and_change_their_side_in_a_mirror(located):
    def ears(name):
        lines = [line for line in read_csv(located) if line["path"].endswith(name)]
        return [
            (line["side"], [int(line[key]) for key in ("left", "top", "right", "bottom")]) for line in lines
        ]

    ((side, box),), ((other, mirrored),) = ears("b/0.png"), ears("b/2.png")
    assert (side, other) == ("R", "L")
    np.testing.assert_allclose(box, [119, 126, 137, 156], atol=2)
    np.testing.assert_allclose(mirrored, [320 - box[2], box[1], 320 - box[0], box[3]], atol=2)
    assert [side for side, _ in ears("a/0.png")] == ["R", "L"]


def test_eyes_are_found_and_a_landscape_has_none(photos, tmp_path):
    lines = read_csv(earsweep.locate(photos / "c/0.png", find="eyes", out=tmp_path / "eyes").manifest)
    assert [line["side"] for line in lines] == ["R", "L"]
    np.testing.assert_allclose(
        [[float(line[k]) for k in "xy"] for line in lines], [[123, 101], [167, 103]], atol=2
    )
    landscape = save(tmp_path / "rocket.png", pytest.importorskip("skimage.data").rocket())
    for find in ("ears", "eyes"):
        found = earsweep.locate(landscape, find=find, out=tmp_path / f"no-{find}")
        assert found.skipped == [("rocket.png", f"no {find[:-1]} was found")]


@pytest.fixture
def masks(photos, tmp_path):
    for file in photos.glob("*/*"):
        save(tmp_path / "masks" / file.relative_to(photos), oval())
    return tmp_path / "masks"


def test_commands_that_need_crops_stop_on_photographs(photos, masks, checking_crops, tmp_path, job):
    job |= {"layers": "act", "out": tmp_path / "run"}
    for command in (
        lambda: earsweep.segment(photos, out=tmp_path / "out"),
        lambda: earsweep.warp(photos, masks=masks, out=tmp_path / "out"),
        lambda: earsweep.sweep(photos, align="fan", **job),
    ):
        with pytest.raises(EarsweepError, match=r"9 of 9 images checked are no ear crops.*earsweep locate"):
            command()
    assert not (tmp_path / "out").exists()
    assert earsweep.warp(photos, masks=masks, no_crop_check=True, out=tmp_path / "out").images == 9
    assert earsweep.sweep(photos, overwrite=True, **job).images == 9


def test_only_an_encoder_of_ears_refuses_photographs(photos, located, checking_crops, tmp_path):
    need_weights("timm/resnet18.a1_in1k")
    of_ears, of_faces = (
        earsweep.fit(data, out=tmp_path / data.stem, **FIT).out for data in (located, photos)
    )
    assert earsweep.embed(photos, encoder=of_faces, out=tmp_path / "faces.npz").images == 9
    assert earsweep.embed(located, encoder=of_ears, out=tmp_path / "ears.npz").images == len(
        read_csv(located)
    )
    with pytest.raises(EarsweepError, match="no ear crops"):
        earsweep.embed(photos, encoder=of_ears, out=tmp_path / "wrong.npz")


def test_an_earlier_encoder_with_sides_refuses_photographs(
    photos, ears, checking_crops, tmp_path, monkeypatch
):
    monkeypatch.setattr("earsweep.alignment.orient.has_sides", lambda *_: True)  # drawn ears have none
    need_weights("timm/resnet18.a1_in1k")
    encoder = earsweep.fit(ears, out=tmp_path / "encoder", **FIT | {"orient": "auto"}).out
    record = json.loads((encoder / "encoder.json").read_text())
    del record["ear_crops"]
    (encoder / "encoder.json").write_text(json.dumps(record))
    assert earsweep.embed(ears, encoder=encoder, out=tmp_path / "drawn.npz").images == 60
    with pytest.raises(EarsweepError, match="no ear crops"):
        earsweep.embed(photos, encoder=encoder, out=tmp_path / "wrong.npz")


def test_a_machine_without_the_backbone_goes_on(photos, masks, checking_crops, tmp_path, monkeypatch, caplog):
    def offline(names):
        raise WeightsUnavailable("no connection")

    monkeypatch.setattr(backbone, "_pretrained_weights", offline)
    with caplog.at_level(logging.WARNING, crop_check.log.name):
        assert earsweep.warp(photos, masks=masks, out=tmp_path / "out").images == 9
    assert "nothing checks that these images are ear crops" in caplog.text
