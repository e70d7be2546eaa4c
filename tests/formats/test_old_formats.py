"""Every archive here must open, whole, in every later release."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

import earsweep
from earsweep.features.checkpoint import read_checkpoint
from earsweep.features.models import load_network
from earsweep.features.network import TrainingFacts
from earsweep.store.features import FeatureStore
from earsweep.store.templates import read_templates
from earsweep.store.training import TrainingFolder
from tests.support import load, metrics, read_csv

pytestmark = pytest.mark.quick

JOB = {"model": "training/model.pt", "layers": "norm,embedding"}


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name
)
def _unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_a_run_a_store_and_a_checkpoint_give_their_figures():
    saved = [(float(line["eer"]), float(line["auc"])) for line in read_csv("run/results.csv")]
    resumed = earsweep.sweep("ears", **JOB, out="run")
    assert resumed.rows_reused == len(saved) == 4
    for result in (resumed, earsweep.sweep("store.zarr", out="a"), earsweep.sweep("ears", **JOB, out="b")):
        np.testing.assert_allclose(metrics(result), saved, atol=0.01)
    assert earsweep.extract("ears", **JOB, out="store.zarr").images_reused == 18


def test_a_store_that_lists_no_trained_people_has_none():
    assert "trained_people" not in zarr.open_group("store.zarr", mode="r").attrs
    assert FeatureStore(Path("store.zarr")).finished_record()["trained_people"] == []


def test_a_fusion_and_a_score_matrix_open():
    record = json.loads(Path("fusion/run.json").read_text())
    assert earsweep.fuse("run", out="fusion").eer_nested == record["eer_nested"]
    assert f"{record['eer_nested']:.2%}" in earsweep.report("fusion").read_text()
    old, new = (
        zarr.open_group(path)["scores"][:] for path in ("scores.zarr", earsweep.scores("run", out="new.zarr"))
    )
    np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("suffix", ["npz", "zarr", "parquet", "mat"])
def test_an_encoder_gives_the_templates_that_it_gave(suffix):
    old = Path(f"templates.{suffix}")
    new = earsweep.embed("ears", encoder="encoder", out="new.npz").out
    np.testing.assert_allclose(read_templates(new).floats(), read_templates(old).floats(), atol=0.01)
    assert (read_templates(new).columns["quality"] > 0).all()
    assert earsweep.enrol(new, gallery=old).entries == 18
    assert all(found.candidates[0].path == found.probe for found in earsweep.match(old, new, threshold=0.9))


def test_a_training_resumes():
    before = read_checkpoint(Path("training/last.pt"))["history"]
    Path("training/run.json").write_text(
        Path("training/run.json").read_text().replace('"complete": true', '"complete": false')
    )
    (trained,) = earsweep.train("ears", arch="start.pt", epochs=2, out="training").trainings
    assert trained.auc == max(entry["auc"] for entry in before)


def test_a_training_that_names_no_recipe_goes_on_as_paw_vit():
    last = read_checkpoint(Path("training/last.pt"))
    torch.save(last | {"history": last["history"][:1]}, "training/last.pt")
    marker = Path("training/run.json")
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"complete": False}))
    earsweep.train("ears", arch="start.pt", epochs=2, out="training")
    record = json.loads(marker.read_text())
    assert record["history"][0] == last["history"][0] and record["history"][1] != last["history"][1]
    assert [record["identity"][key] for key in ("recipe", "mirror_classes", "part_share")] == [
        "paw-vit",
        False,
        0,
    ]
    assert record["format_version"] == TrainingFolder.version
    assert "they also chose that epoch" in earsweep.report("training").read_text()


def test_a_checkpoint_without_training_facts_has_none():
    network = load_network("training/model.pt", None, False)
    assert (network.training, network.preprocessing.margin) == (TrainingFacts(), 0)


def test_an_encoder_without_a_card_or_digests_knows_its_whole_set():
    stored = Path("encoder/encoder.json").read_bytes()
    new = read_templates(earsweep.embed("ears", encoder="encoder", out="new.npz").out)
    assert new.encoder == json.loads(stored)["fingerprint"] and new.about["parameters"] is None
    assert set(new.columns["training"]) == {"image"}
    assert Path("encoder/encoder.json").read_bytes() == stored


def test_a_template_file_that_names_no_dtype_keeps_its_own_in_an_update():
    before = read_templates(Path("templates.npz"))
    earsweep.embed("ears", encoder="encoder", update=True, out="templates.npz")
    after = read_templates(Path("templates.npz"))
    assert "dtype" not in before.about and after.templates.dtype == before.templates.dtype
    assert (after.about["dtype"], after.about["precision"]) == ("fp16", "fp32")


def test_a_segmenter_and_its_masks_open():
    assert earsweep.segment("ears", segmenter="segmenter.safetensors", out="masks").images_reused == 18
    earsweep.segment("ears", segmenter="segmenter.safetensors", out="new")
    np.testing.assert_array_equal(load("masks/002/1.png"), load("new/002/1.png"))
