import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from PIL import Image, ImageFilter

import earsweep
from earsweep import EarsweepError
from earsweep.encoder.folder import EncoderFolder
from earsweep.evaluation.discard import error_versus_discard
from earsweep.store.templates import read_templates
from tests.support import SMALL_FIT, call, coordinates, read_csv, save


@pytest.fixture
def spoilt(ears, tmp_path):
    """`ears`, with a bad image for each of four subjects."""
    data = shutil.copytree(ears, tmp_path / "set")
    ear = Image.open(data / "001/1.jpg")
    covered = np.array(ear)
    covered[: 2 * ear.height // 3] = (0, 60, 200)
    noise = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8)
    blurred = np.asarray(ear.filter(ImageFilter.GaussianBlur(40)))
    for number, pixels in enumerate((blurred, covered, noise, coordinates()), 1):
        save(data / f"00{number}/bad.png", pixels)
    return data


@pytest.mark.parametrize("suffix", ["npz", "zarr", "parquet", "mat"])
def test_bad_images_have_low_quality_and_can_be_skipped(encoder, spoilt, tmp_path, suffix):
    file = read_templates(earsweep.embed(spoilt, encoder=encoder, out=tmp_path / f"all.{suffix}").out)
    quality, is_bad = file.columns["quality"], np.char.endswith(file.paths, "bad.png")
    assert quality[is_bad].max() < np.quantile(quality[~is_bad], 0.2) and not file.other_keys
    in_memory = earsweep.Encoder(encoder).embed_with_quality([spoilt / path for path in file.paths])[1]
    np.testing.assert_allclose(in_memory, quality, rtol=1e-4)

    limit = float(np.sort(quality)[20])
    result = earsweep.embed(spoilt, encoder=encoder, min_quality=limit, out=tmp_path / f"good.{suffix}")
    assert {path for path, _ in result.skipped} == set(np.array(file.paths)[quality < limit])
    assert "below --min-quality" in result.skipped[0].reason and result.images == 44
    np.testing.assert_array_equal(read_templates(result.out).templates, file.templates[quality >= limit])
    with pytest.raises(EarsweepError, match="--overwrite"):
        earsweep.embed(spoilt, encoder=encoder, out=result.out)


def test_the_curve_drops_each_pair_with_a_dropped_image():
    quality = np.arange(20.0)
    pairs, rejected = np.array([[0, 19], [5, 3], [4, 9], [12, 13]]), np.array([True, True, False, False])
    curve = {point["discarded"]: point["fnmr"] for point in error_versus_discard(quality, pairs, rejected)}
    assert [curve[share] for share in (0, 0.05, 0.15, 0.2, 0.5)] == pytest.approx([0.5, 1 / 3, 1 / 3, 0, 0])


def test_the_reports_curve_is_the_fnmr_of_the_pairs_that_remain(encoder, spoilt, tmp_path):
    path = earsweep.embed(spoilt, encoder=encoder, out=tmp_path / "t.npz").out
    result = earsweep.evaluate(path, include_training=True, out=tmp_path / "a")
    file = read_templates(path)
    subjects, quality, values = np.array(file.subjects), file.columns["quality"], file.floats()
    a, b = np.nonzero(np.triu(subjects[:, None] == subjects, 1))
    rejected = (values[a] * values[b]).sum(1) < result.threshold_at_eer - 1e-6
    for point in read_csv(tmp_path / "a/tables/discard.csv"):
        kept = np.minimum(quality[a], quality[b]) >= float(point["min_quality"])
        assert float(point["fnmr"]) == pytest.approx(rejected[kept].mean())


@pytest.mark.plots
def test_the_report_has_the_curve_and_the_worst_images(encoder, spoilt, tmp_path):
    file = earsweep.embed(spoilt, encoder=encoder, out=tmp_path / "sub/t.npz").out
    earsweep.evaluate(file, out=tmp_path / "a")
    page, curve = (tmp_path / "a/report.html").read_text(), read_csv(tmp_path / "a/tables/discard.csv")
    shown = tmp_path / "a/pictures.html"
    assert shown.read_text().count("<img") == 24 and "003/bad.png" in shown.read_text()
    assert "Images discarded" in page and "bad.png" not in page
    assert float(curve[4]["fnmr"]) < float(curve[0]["fnmr"])
    moved = spoilt.rename(tmp_path / "moved")
    for flags, pictures in (((), 0), (("--data", moved), 24), (("--data", moved, "--no-pictures"), 0)):
        call("evaluate", file, *flags, "--out", tmp_path / "a")
        assert (shown.read_text().count("<img") if shown.exists() else 0) == pictures


def test_an_encoder_from_a_sweep_has_quality_unless_it_lacks_its_mean(ears, spoilt, tmp_path):
    run = earsweep.sweep(ears, norms="channel", out=tmp_path / "run", **SMALL_FIT).out
    folder = EncoderFolder(earsweep.fit(ears, from_=run, out=tmp_path / "e").out)
    file = np.load(earsweep.embed(spoilt, encoder=folder.path, out=tmp_path / "a.npz").out)
    assert file["paths"][file["quality"].argmin()].endswith("bad.png")

    tensors = safetensors.torch.load_file(weights := folder.path / "weights.safetensors")
    safetensors.torch.save_file({k: v.clone() for k, v in tensors.items() if k != "head.0.0.mean"}, weights)
    folder.update(fingerprint=folder._fingerprint(json.loads((folder.path / "encoder.json").read_text())))
    assert "quality" not in np.load(earsweep.embed(ears, encoder=folder.path, out=tmp_path / "b.npz").out)
    with pytest.raises(EarsweepError, match="lacks the mean"):
        earsweep.embed(ears, encoder=folder.path, min_quality=1, out=tmp_path / "c.npz")
