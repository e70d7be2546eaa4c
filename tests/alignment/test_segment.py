import json

import numpy as np
import pytest
import torch
import zarr
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.alignment import compact
from earsweep.alignment.geometry import ellipse, hull_iou
from tests.support import load, metrics, need_weights, oval, read_csv, save


class Bright(torch.nn.Module):
    """Calls the bright pixels ear, in each form that a user's model may take."""

    def __init__(self, form="logits"):
        super().__init__()
        self.form = form

    def forward(self, images):
        logits = (images[:, :1] - 0.5) * 20
        if self.form == "classes":
            return torch.cat([-logits, logits], 1)
        return logits.sigmoid()[:, 0] if self.form == "probabilities" else logits


def blobs(folder, count):
    """Bright ovals on dark noise. Returns each one's true mask."""
    random, truths = np.random.default_rng(0), {}
    for number in range(count):
        shape = random.uniform([0.45, 0.45, 0.2, 0.33, -0.6], [0.55, 0.55, 0.3, 0.43, 0.6])
        name = f"{number % 4}/{number}.png"
        truths[name] = oval(70, 100, shape[:2], shape[2:4], shape[4])
        pixels = np.where(truths[name][..., None], [215, 160, 140], 40) + random.normal(0, 6, (100, 70, 3))
        save(folder / name, pixels.clip(0, 255).astype(np.uint8))
    return truths


def agreement(folder, truths):
    return np.mean([hull_iou(load(folder / name) > 0, truth) for name, truth in truths.items()])


@pytest.fixture
def model(tmp_path):
    torch.jit.script(Bright()).save(tmp_path / "bright.pt")
    return tmp_path / "bright.pt"


@pytest.mark.parametrize("form", ["logits", "probabilities", "classes"])
@pytest.mark.parametrize("suffix", ["pt", "onnx"])
def test_the_users_model_gives_masks_at_the_images_size(tmp_path, form, suffix):
    truths, file = blobs(tmp_path / "data", 3), tmp_path / f"model.{suffix}"
    if suffix == "onnx":  # with a fixed batch of 2 and a fixed side
        pytest.importorskip("onnxruntime")
        torch.onnx.export(Bright(form), (torch.rand(2, 3, 128, 128),), file, dynamo=False)
    else:
        torch.jit.script(Bright(form)).save(file)
    out = earsweep.segment(tmp_path / "data", segmenter=file, out=tmp_path / "out").out
    assert agreement(out, truths) > 0.97
    assert Image.open(out / "0/0.png").info["Comment"].startswith("Model-labelled")


def test_an_implausible_mask_becomes_the_ellipse_and_stays_listed(tmp_path, model):
    blobs(tmp_path / "data", 8)
    odd = {"empty": oval() & False, "whole frame": oval() | True, "sliver": oval(radii=(0.06, 0.6))}
    for name, region in odd.items():
        save(tmp_path / "data" / "0" / f"{name}.png", region)
    (tmp_path / "data/0/bad.png").write_text("?")
    job = {"data": tmp_path / "data", "segmenter": model, "out": tmp_path / "data" / "masks"}
    for reused in (0, 11):  # the masks inside the set must not become images of it
        result = earsweep.segment(**job)
        assert (result.images, result.images_reused, len(result.skipped)) == (11, reused, 1)
        assert {
            path: name in reason for name in odd for path, reason in result.fallbacks if name in path
        } == {f"0/{name}.png": True for name in odd}
    np.testing.assert_array_equal(load(job["out"] / "0/sliver.png") > 0, ellipse())
    assert len(earsweep.warp(job["data"], masks=job["out"], out=tmp_path / "canvases").fallbacks) == 3


def test_a_model_of_the_wrong_kind_is_refused(own_ears, tmp_path):
    (tmp_path / "text.pt").write_text("?")
    (tmp_path / "text.safetensors").write_text("?")
    torch.jit.script(torch.nn.Flatten()).save(tmp_path / "flat.pt")
    torch.jit.script(torch.nn.Conv2d(1, 1, 1)).save(tmp_path / "grey.pt")
    causes = {
        "text.pt": "does not load",
        "text.safetensors": "no usable",
        "flat.pt": "must give",
        "grey.pt": "fails on",
    }
    for name, cause in causes.items():
        with pytest.raises(EarsweepError, match=cause):
            earsweep.segment(own_ears, segmenter=tmp_path / name, out=tmp_path / "out", overwrite=True)


def test_a_distilled_network_labels_the_rest_and_serves_again(tmp_path, model, monkeypatch, device):
    monkeypatch.setattr(compact, "STEPS", 40)
    truths, job = blobs(tmp_path / "data", 40), {"data": tmp_path / "data", "device": device}
    result = earsweep.segment(segmenter=model, distil=20, random_weights=True, out=tmp_path / "out", **job)
    taught = {
        n: t for n, t in truths.items() if "network distilled" in Image.open(result.out / n).info["Comment"]
    }
    assert len(taught) == 20 and not result.fallbacks
    assert result.held_out_hull_iou > 0.85 and agreement(result.out, taught) > 0.85
    again = earsweep.segment(segmenter=result.out / "segmenter.safetensors", out=tmp_path / "again", **job)
    assert agreement(again.out, {name: load(result.out / name) > 0 for name in taught}) > 0.999


def test_sam_finds_ears_with_no_training(tmp_path):
    pytest.importorskip("transformers")
    need_weights("facebook/sam2.1-hiera-tiny")
    truths = blobs(tmp_path / "data", 3)
    assert agreement(earsweep.segment(tmp_path / "data", out=tmp_path / "out").out, truths) > 0.9


@pytest.mark.parametrize("align", ["fan", "mask"])
def test_a_sweep_segments_first_and_equals_a_sweep_of_the_canvases(tmp_path, model, job, align):
    data, aligned = tmp_path / "data", {"align": align, "segmenter": model}
    blobs(data, 16)
    job |= {"size": 112, "layers": "act,add"}
    assert (
        "segment" in earsweep.sweep(data, dry_run=True, **job, **aligned).seconds and not job["out"].exists()
    )
    direct = earsweep.sweep(data, **job, **aligned)
    assert read_csv(job["out"] / "results.csv")[0]["align"] == align
    assert "model-labelled" in (job["out"] / "report.html").read_text()
    assert earsweep.sweep(data, **job, **aligned).rows_reused == 4

    canvases = earsweep.warp(data, out=tmp_path / "canvases", **aligned).out
    store = earsweep.extract(
        data, align=align, masks=job["out"] / ".masks", **job | {"out": tmp_path / "x.zarr"}
    ).out
    assert zarr.open_group(store).attrs["identity"]["map"] == "segmentation"
    for other in (
        earsweep.sweep(canvases, **job | {"out": tmp_path / "a"}),
        earsweep.sweep(store, out=tmp_path / "b"),
    ):
        np.testing.assert_allclose(metrics(other), metrics(direct), atol=1e-3)
    assert json.loads((tmp_path / "b" / "run.json").read_text())["identity"]["align"] == align
    with pytest.raises(EarsweepError, match=f"--align {align}, not eye"):
        earsweep.sweep(store, align="eye", out=tmp_path / "c")


def test_canvases_are_resized_for_a_model_of_another_size(tmp_path, model, job):
    blobs(tmp_path / "data", 4)
    job |= {"model": torch.nn.Sequential(torch.nn.MaxPool2d(1)), "size": 160, "mean": "0,0,0", "std": "1,1,1"}
    earsweep.extract(tmp_path / "data", align="fan", segmenter=model, **job)
    canvases = earsweep.warp(tmp_path / "data", segmenter=model, out=tmp_path / "canvases").out
    expected = np.asarray(Image.open(canvases / "0/0.png").resize((160, 160), Image.BILINEAR))
    assert (
        np.abs(zarr.open_array(job["out"] / "layers/0")[0].transpose(1, 2, 0) * 255 - expected).max() < 1.01
    )
