"""Formats and bit depths, as the commands meet them."""

import json
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import cv2
import numpy as np
import pytest
import torch
from PIL import EpsImagePlugin, Image, ImageFile, features

import earsweep
from earsweep import EarsweepError
from earsweep.data.synthetic import draw_ear
from earsweep.imaging.image import UnusableImage, opened_image, read_image, readable_formats, upright_size
from tests.support import SMALL_FIT, TinyNet, coordinates, metrics, save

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


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("inspect", {}),
        ("sweep", {"model": "hog", "size": 32, "orient": "none", "out": "out"}),
        ("extract", {"model": TinyNet(), "size": 24, "orient": "none", "out": "out.zarr"}),
        ("embed", {"model": TinyNet(), "size": 24, "out": "out.npz"}),
        ("audit", {"random_weights": True, "out": "out"}),
        ("fit", SMALL_FIT | {"out": "out"}),
        ("warp", {"align": "resize", "orient": "none", "out": "out"}),
        ("segment", {"segmenter": "segmenter.pt", "out": "out"}),
    ],
)
def test_unused_bits_are_refused_until_their_number_is_given(
    twelve_bit, monkeypatch, tune, command, settings
):
    monkeypatch.chdir(twelve_bit[0].parent)
    tune(DECODE_BATCH=2, PART=2)
    torch.jit.script(torch.nn.Conv2d(3, 1, 1)).save("segmenter.pt")
    with pytest.raises(EarsweepError, match=r"001/1\.png: .*12 of the 12 .* add --bit-depth 12"):
        getattr(earsweep, command)("twelve", **settings)
    getattr(earsweep, command)("twelve", bit_depth=12, **settings)  # nothing is in its way


@pytest.mark.parametrize(
    ("peaks", "remedy"),
    [
        ([1023] * 12, "add --bit-depth 10"),
        ([16383] * 11 + [65535], "add --bit-depth 14"),
        ([65535] * 8 + [4095] * 4, "scale them to 16"),
        ([255] * 11 + [4095], "add --bit-depth 12"),  # among 8-bit images
        ([900] + [65535] * 11, None),
        ([9000] * 4 + [65535] * 8, None),
        ([0] + [255] * 11, None),
    ],
)
def test_the_whole_set_tells_dark_images_from_unused_bits(tmp_path, tune, peaks, remedy):
    tune(DECODE_BATCH=1)
    for number, peak in enumerate(peaks):
        values = np.linspace(0, peak, 64).reshape(8, 8).astype(np.uint8 if peak == 255 else np.uint16)
        save(tmp_path / f"data/{number:02d}.png", values)
    with pytest.raises(EarsweepError, match=remedy) if remedy else nullcontext():
        earsweep.warp(tmp_path / "data", align="resize", orient="none", out=tmp_path / "out")
    assert earsweep.inspect(tmp_path / "data", bit_depth=16).images == 12


def keyed_png(file, values, bits, key):
    """Write [H, W] grey or [H, W, 3] values with a transparent colour, at any depth."""
    planes = values[..., None] >> np.arange(bits)[::-1] & 1
    rows = b"".join(b"\0" + np.packbits(row.ravel()).tobytes() for row in planes)
    header = struct.pack(">IIBBxxx", *values.shape[1::-1], bits, 2 * (values.ndim == 3))
    chunks = [
        b"IHDR" + header,
        b"tRNS" + np.array(key, ">u2").tobytes(),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return file


@pytest.mark.parametrize(
    ("bits", "key", "channels"), [(1, 1, 1), (2, 2, 1), (4, 5, 1), (4, 15, 1), (16, 1285, 3)]
)
def test_a_transparent_colour_is_black_at_any_depth(tmp_path, bits, key, channels):
    levels = np.arange(64).reshape(8, 8) % 2**bits * (257 if bits == 16 else 1)
    file = keyed_png(tmp_path / "a.png", np.dstack([levels] * channels).squeeze(), bits, [key] * channels)
    expected = levels * (levels != key) * 255 // (2**bits - 1)
    for source in (file, Image.open(file)):
        np.testing.assert_array_equal(read_image(source).getchannel("G"), expected)


def test_pillows_flags_change_no_result_and_hold_for_the_callers_threads(own_ears, monkeypatch):
    whole, cut = own_ears / "001/1.jpg", own_ears / "001/2.jpg"
    cut.write_bytes(cut.read_bytes()[:-200])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert [entry.path for entry in earsweep.inspect(own_ears).skipped] == ["001/2.jpg"]
    with opened_image(whole), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: Image.open(cut).load()).result()
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True and Image.MAX_IMAGE_PIXELS == 100


def test_the_bit_depth_reaches_sweeps_stores_pictures_and_identities(twelve_bit, job, tmp_path):
    twelve, eight = twelve_bit
    expected = metrics(earsweep.sweep(eight, **job | {"out": tmp_path / "plain"}))
    assert "bit_depth" not in json.loads((tmp_path / "plain/run.json").read_text())["identity"]
    np.testing.assert_array_equal(metrics(earsweep.sweep(twelve, bit_depth=12, **job)), expected)
    pictures = [
        {part.partition('"')[0] for part in (run / "pictures.html").read_text().split("image/jpeg")[1:]}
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
