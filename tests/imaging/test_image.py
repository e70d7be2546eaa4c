"""Formats and bit depths, as the commands meet them."""

import json
import sys

import cv2
import numpy as np
import pytest
from PIL import EpsImagePlugin, Image, features

import earsweep
from earsweep import EarsweepError
from earsweep.data.synthetic import draw_ear
from earsweep.imaging.image import UnusableImage, read_image, readable_formats, upright_size
from tests.support import coordinates, load, metrics, save

pytestmark = pytest.mark.quick


@pytest.fixture
def twelve_bit(own_ears, tmp_path):
    """The same grey images with 12 of 16 bits, and with 8."""
    for file in own_ears.glob("*/*"):
        grey = np.asarray(Image.open(file).convert("L")).clip(51, 204)
        name = file.relative_to(own_ears).with_suffix(".png")
        save(tmp_path / "twelve" / name, np.rint(grey / 255 * 4095).astype(np.uint16))
        save(tmp_path / "eight" / name, grey)
    return tmp_path / "twelve", tmp_path / "eight"


def test_other_formats_are_read_and_unreadable_pictures_are_listed(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_, **__: pytest.fail("a program was started"))
    forms = {"jfif": "JPEG", "avif": "AVIF" if features.check("avif") else "PNG", "jp2": "JPEG2000"}
    for subject in range(4):
        (tmp_path / str(subject)).mkdir()
        for shot, (suffix, form) in enumerate(forms.items()):
            draw_ear(subject, shot).save(tmp_path / f"{subject}/{shot}.{suffix}", form)
    for name, form in {"4.nef": "TIFF", "5.eps": "EPS", "6.jpg": "EPS"}.items():
        draw_ear(0, 4).save(tmp_path / "0" / name, form)
    found = earsweep.inspect(tmp_path)
    assert (found.images, found.genuine, found.impostor) == (12, 12, 54)
    assert [entry.path for entry in found.skipped] == ["0/4.nef", "0/5.eps", "0/6.jpg"]
    assert "Skipped 3 unusable file(s); the first is 0/4.nef (a camera's raw file" in caplog.text


def test_heic_is_turned_once_and_names_its_extra_where_that_is_missing(tmp_path, monkeypatch):
    pytest.importorskip("pillow_heif")
    assert "HEIF" in readable_formats()
    exif = Image.Exif()
    exif[0x0112] = 6
    file = save(tmp_path / "a.heic", np.rot90(coordinates(120, 90)), exif=exif.tobytes(), quality=100)
    assert upright_size(file) == (120, 90)
    assert np.abs(np.asarray(read_image(file), int) - coordinates(120, 90)).mean() < 2

    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr("earsweep.imaging.image.readable_formats", readable_formats.__wrapped__)
    with pytest.raises(UnusableImage, match=r"pip install '\.\[heic\]'"):
        read_image(file)


def test_unused_bits_get_one_warning_with_their_range(twelve_bit, job, caplog):
    twelve, eight = twelve_bit
    values = np.concatenate([load(file).ravel() for file in twelve.glob("*/*")])
    earsweep.sweep(twelve, **job)
    assert (
        caplog.text.count(f"from {values.min()} to {values.max()}") == 1 and "--bit-depth 12" in caplog.text
    )
    caplog.clear()
    for file in eight.glob("*/*"):
        save(file, load(file).astype(np.uint16) * 257)
    earsweep.inspect(eight)
    earsweep.inspect(twelve, bit_depth=12)
    assert "--bit-depth" not in caplog.text


def test_the_bit_depth_reaches_sweeps_stores_pictures_and_identities(twelve_bit, job, tmp_path):
    twelve, eight = twelve_bit
    expected = metrics(earsweep.sweep(eight, **job | {"out": tmp_path / "plain"}))
    assert "bit_depth" not in json.loads((tmp_path / "plain/run.json").read_text())["identity"]
    np.testing.assert_array_equal(metrics(earsweep.sweep(twelve, bit_depth=12, **job)), expected)
    pictures = [
        {part.partition('"')[0] for part in (run / "report.html").read_text().split("image/jpeg")[1:]}
        for run in (job["out"], tmp_path / "plain")
    ]
    assert pictures[0] and pictures[0] == pictures[1]
    with pytest.raises(EarsweepError, match="bit_depth was 12"):
        earsweep.sweep(twelve, **job)

    store = earsweep.extract(twelve, bit_depth=12, **job | {"out": tmp_path / "s.zarr"}).out
    np.testing.assert_allclose(metrics(earsweep.sweep(store, out=tmp_path / "stored")), expected, atol=1e-6)
    with pytest.raises(EarsweepError, match="--bit-depth 12, not 14"):
        earsweep.sweep(store, bit_depth=14, out=tmp_path / "other")
    with pytest.raises(EarsweepError, match="--bit-depth 17"):
        earsweep.inspect(twelve, bit_depth=17)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_bit_depth_keeps_the_exif_orientation(tmp_path, suffix, channels):
    values = coordinates(30, 20)[..., :channels].astype(np.uint16) * 257
    exif = Image.Exif()
    exif[0x0112] = 6
    file = tmp_path / f"a.{suffix}"
    if channels == 1:
        save(file, values[..., 0], exif=exif)
    elif suffix == "png":
        cv2.imwriteWithMetadata(
            file, values[..., ::-1], [cv2.IMAGE_METADATA_EXIF], [np.frombuffer(exif.tobytes()[6:], "u1")]
        )
    else:
        pytest.importorskip("tifffile").imwrite(file, values, extratags=[(0x0112, "H", 1, 6)])
    np.testing.assert_array_equal(read_image(file).getchannel("R"), np.rot90(coordinates(30, 20)[..., 0], -1))
    np.testing.assert_array_equal(read_image(file, 16), read_image(file))


def test_inspect_counts_the_subjects_that_hold_two_sides(own_ears):
    sides = dict(
        zip(sorted(own_ears.glob("*/*")), ["L", "right", "L", *"RRR", "L", "", "L", *"lrl"], strict=True)
    )
    lines = [f"{file.relative_to(own_ears)},{file.parent.name},{side}" for file, side in sides.items()]
    (own_ears / "m.csv").write_text("\n".join(["path,subject,side", *lines]))
    assert earsweep.inspect(own_ears / "m.csv").two_sided_subjects == 2
