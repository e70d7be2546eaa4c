"""One conformance suite for every decoder."""

import struct
import sys
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from earsweep import EarsweepError
from earsweep.core import tuning
from earsweep.core.size import as_size
from earsweep.data.reading import read_samples
from earsweep.data.samples import Samples
from earsweep.data.synthetic import draw_ear
from earsweep.imaging import stream
from earsweep.imaging.decoder import PillowDecoder
from earsweep.imaging.image import read_image, upright_size
from earsweep.imaging.readers import View
from earsweep.imaging.stream import Stream
from tests.support import coordinates, oval, save

SIZE = 64
CPU = torch.device("cpu")


@pytest.fixture(params=["pillow", "dali:cpu", pytest.param("dali:cuda:0", marks=pytest.mark.gpu)])
def decoder(request, _a_gpu):
    name, _, device = request.param.partition(":")
    if name == "dali":
        pytest.importorskip("nvidia.dali")
    return Stream(choose(name, torch.device(device or "cpu")), tuning.DECODE_BATCH)


def listed(files):
    names = [str(row) for row in range(len(files))]
    return Samples(Path(), "files", {"path": names, "subject": names}, list(files))


def choose(name, device, files=()):
    return stream.choose_decoder(name, device, tuning.DECODE_BATCH, listed(files), SIZE)


def gap(decoded, row, image):
    height, width = decoded.pixels.shape[1:3]
    expected = np.asarray(image.convert("RGB").resize((width, height), Image.BILINEAR), float)
    return np.abs(decoded.pixels[row].cpu().numpy() - expected).mean()


def decode(decoder, *files, size=SIZE, box=None):
    view, crops = View(size, box is not None), box and (lambda row: lambda corners: box)
    (batch,) = decoder(listed(files), range(len(files)), [view], crops)
    return SimpleNamespace(pixels=batch.pixels.get(view), unusable=batch.unusable)


def test_rows_follow_files_in_batches_of_any_size_and_in_several_views(decoder, ears):
    files, views = sorted(ears.glob("*/*")) * 5, [View(SIZE), View((24, 40))]
    for count, size in ((300, tuning.DECODE_BATCH), (1, 7), (30, 7)):
        rows = range(300 - count, 300)
        batches = list(replace(decoder, batch=size)(listed(files), rows, views))
        assert [row for batch in batches for row in batch.rows] == list(rows)
        for view in views:
            decoded = SimpleNamespace(pixels=torch.cat([batch.pixels[view] for batch in batches]))
            assert len(decoded.pixels) == count and decoded.pixels.dtype == torch.uint8
            assert all(gap(decoded, index, Image.open(files[row])) < 0.6 for index, row in enumerate(rows))


def test_a_stream_that_is_left_unfinished_spoils_no_later_one(decoder, ears):
    files = sorted(ears.glob("*/*"))
    next(replace(decoder, batch=4)(listed(files), range(60), [View(SIZE)]))
    assert gap(decode(decoder, files[50]), 0, Image.open(files[50])) < 0.6


def test_dali_itself_decodes_plain_files_and_first_sees_a_full_batch(ears, monkeypatch):
    pytest.importorskip("nvidia.dali")
    from earsweep.imaging.dali import DaliPipeline

    sizes, real = [], DaliPipeline.result
    monkeypatch.setattr(
        DaliPipeline, "result", lambda *given: sizes.append(len(given[1].files)) or real(*given)
    )
    decoder = Stream(stream.dali_decoder(CPU, 100), 100)
    assert not decode(decoder, *ears.glob("*/*")).unusable and sizes == [100, 60]
    assert decoder.decoder.pillow_fallbacks == decoder.converted == 0


@pytest.mark.parametrize("size", [(13, 17), (64, 64), (436, 581), (300, 20), (1, 1)])
@pytest.mark.parametrize("shape", [(64, 64), (64, 40), (24, 80)])
def test_resizing_is_antialiased_bilinear(decoder, tmp_path, size, shape):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    image.save(tmp_path / "noise.png")
    decoded = decode(decoder, tmp_path / "noise.png", size=as_size(*shape))
    assert decoded.pixels.shape == (1, *shape, 3) and gap(decoded, 0, image) < 0.6


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("grey.jpg", "L", {}),
        ("cmyk.jpg", "CMYK", {}),
        ("progressive.jpg", "RGB", {"progressive": True}),
        ("palette.png", "P", {}),
        ("bits.png", "1", {}),
        ("lies.jpg", "RGB", {"format": "PNG"}),
        ("Tai phải [1].BMP", "RGB", {}),
        ("grey.bmp", "L", {}),
        ("a.tiff", "RGB", {}),
        ("a.webp", "RGB", {}),
        ("a.pgm", "L", {}),
        ("a.gif", "P", {}),
        *((f"a.{suffix}", "RGB", {}) for suffix in ("jfif", "jp2", "tga", "pcx", "sgi", "dib")),
    ],
)
def test_every_form_gives_its_rgb_pixels(decoder, tmp_path, name, mode, options):
    image = draw_ear(1, 1).convert(mode)
    image.save(tmp_path / name, **options)
    assert gap(decode(decoder, tmp_path / name), 0, Image.open(tmp_path / name)) < 0.6


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(decoder, tmp_path, suffix):
    grey = draw_ear(1, 1).convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / f"deep.{suffix}")
    assert gap(decode(decoder, tmp_path / f"deep.{suffix}"), 0, grey) < 0.6


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_exif_orientation_is_applied(decoder, tmp_path, suffix, orientation, stored):
    upright, exif, file = draw_ear(2, 1), Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {}
    upright.transpose(Image.Transpose[stored]).save(file, exif=exif, **options)
    assert gap(decode(decoder, file), 0, upright) < 0.8


def test_bad_files_are_named_and_spoil_no_other(decoder, ears, tmp_path):
    good = ears / "001" / "1.jpg"
    for suffix in ("png", "bmp"):
        Image.open(good).save(tmp_path / f"whole.{suffix}")
    jpeg, png, bmp = (file.read_bytes() for file in (good, tmp_path / "whole.png", tmp_path / "whole.bmp"))
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + png[24:29]
    bad = {
        "empty.jpg": (b"", "empty file"),
        "text.jpg": (b"<html>404</html>", "not an image"),
        "cut.jpg": (jpeg[: len(jpeg) * 2 // 3], "damaged"),
        "cut.png": (png[: len(png) // 2], "damaged"),
        "cut.bmp": (bmp[: len(bmp) // 2], "damaged"),
        "holed.png": (png[:200] + bytes(2000) + png[2200:], "damaged"),
        "huge.png": (png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:], "limit"),
        "gone.jpg": (None, "No such file"),
    }
    for name, (content, _) in bad.items():
        if content is not None:
            (tmp_path / name).write_bytes(content)
    decoded = decode(decoder, good, *(tmp_path / name for name in bad), good)
    assert sorted(decoded.unusable) == list(range(1, len(bad) + 1))
    for row, (_, reason) in enumerate(bad.values(), 1):
        assert reason in decoded.unusable[row]
    assert gap(decoded, 0, Image.open(good)) < 0.6 and gap(decoded, -1, Image.open(good)) < 0.6
    # One at a time, so that a failure meets batches that are already under way.
    files = [file for name in bad for file in (tmp_path / name, ears / "002" / "1.jpg")]
    batches = list(replace(decoder, batch=1)(listed(files), range(len(files)), [View(SIZE)]))
    assert [bool(batch.unusable) for batch in batches] == [True, False] * len(bad)
    for batch in batches[1::2]:
        assert gap(SimpleNamespace(pixels=batch.pixels[View(SIZE)]), 0, Image.open(files[1])) < 0.6


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_graph_ends_on_the_device_that_it_was_made_for(on_gpu):
    dali = pytest.importorskip("nvidia.dali")
    from earsweep.imaging.dali import graph

    with dali.Pipeline(batch_size=1, num_threads=1, device_id=None):
        assert graph(lambda: [], on_gpu).device == ("gpu" if on_gpu else "cpu")


def test_a_dali_that_decodes_nothing_is_refused(monkeypatch):
    dali = pytest.importorskip("nvidia.dali")

    def fail(pipeline, stream):
        raise RuntimeError("no codec")

    monkeypatch.setattr(dali.Pipeline, "run", fail)
    with pytest.raises(EarsweepError, match=r"DALI does not start \(no codec\)"):
        choose("dali", CPU)


@pytest.mark.parametrize(("shift", "chosen"), [(0, "stand-in"), (1, "pillow")])
def test_auto_takes_dali_only_if_it_agrees_with_pillow(monkeypatch, ears, caplog, shift, chosen):
    class StandIn(PillowDecoder):
        name = "stand-in"

        def decode(self, batches):
            for batch in super().decode(batches):
                batch.pixels[View(SIZE)][:, ::6] += shift  # a sixth of a grey level on average
                yield batch

    monkeypatch.setattr(stream, "dali_decoder", lambda device, batch: StandIn(CPU))
    assert choose("auto", torch.device("cuda:0"), [*ears.glob("*/*")]).name == chosen
    assert ("Decoding with Pillow" in caplog.text) == (chosen == "pillow")


@pytest.mark.parametrize(("cuda", "extra"), [("13.0", "dali"), ("12.8", "gpu-cu12")])
def test_without_dali_auto_falls_back_and_an_explicit_choice_fails(monkeypatch, caplog, cuda, extra):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr("earsweep.core.driver.find_driver", lambda: None)
    monkeypatch.setitem(sys.modules, "earsweep.imaging.dali", None)
    assert choose("auto", torch.device("cuda:0")).name == "pillow"
    assert "DALI is not installed" in caplog.text
    with pytest.raises(EarsweepError, match=rf"pip install '\.\[{extra}\]'"):
        choose("dali", CPU)


@pytest.mark.parametrize("box", [(0.2, 0.1, 0.7, 0.95), (-0.2, 0.3, 0.6, 1.25)])
@pytest.mark.parametrize("shape", [(64, 64), (48, 64)])
def test_a_crop_takes_its_box_and_repeats_the_border_beyond_it(decoder, tmp_path, box, shape):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = save(tmp_path / "turned.png", np.rot90(coordinates(120, 90)), exif=exif)
    assert upright_size(file) == (120, 90)
    crop = decode(decoder, file, size=as_size(*shape), box=box).pixels[0].cpu().numpy() / 2
    x, y = (
        np.clip(
            (box[axis] + (np.arange(shape[1 - axis]) + 0.5) / shape[1 - axis] * (box[axis + 2] - box[axis]))
            * side
            - 0.5,
            0,
            side - 1,
        )
        for axis, side in enumerate((120, 90))
    )
    assert np.abs(crop[..., 0] - x).max() < 0.6 and np.abs(crop[..., 1] - y[:, None]).max() < 0.6


@pytest.mark.parametrize("suffix", ["jpg", "tiff", "webp"])
def test_the_upright_size_is_known_from_the_header(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 8
    file = save(tmp_path / f"turned.{suffix}", coordinates(30, 20), exif=exif)
    assert upright_size(file) == read_image(file).size == (20, 30)


@pytest.mark.parametrize("size", [160, (160, 96), (48, 160)])
def test_dali_rounds_between_its_passes_as_pillow_does(ears, size):
    pytest.importorskip("nvidia.dali")
    assert stream.disagreement(Stream(stream.dali_decoder(CPU, 32), 32), read_samples(ears), size) < 0.02


@pytest.mark.parametrize("hidden", [0, 255])
@pytest.mark.parametrize(
    "form", ["RGBA.png", "RGBA.tiff", "LA.png", "P.png", "P.gif", "RGB.png", "L.png", "I.png"]
)
def test_transparent_pixels_are_black_whatever_they_hide(decoder, tmp_path, form, hidden):
    mode = form.partition(".")[0]
    grey = np.asarray(draw_ear(1, 1).convert("L")).clip(1, 254)
    outside = ~oval(*grey.shape[::-1])
    values = np.where(outside, np.uint8(hidden), grey)
    if mode == "I":
        image, key = Image.fromarray(values.astype(np.uint16) * 257), hidden * 257
    else:
        image, key = Image.fromarray(values).convert(mode), (hidden,) * 3 if mode == "RGB" else hidden
    if mode.endswith("A"):
        image.putalpha(Image.fromarray(~outside))
    image.save(tmp_path / form, **{} if mode.endswith("A") else {"transparency": key})
    assert gap(decode(decoder, tmp_path / form), 0, Image.fromarray(grey * ~outside)) < 0.6


@pytest.mark.parametrize(("alpha", "expected"), [(0, 200), (51, 40), (255, 200)])
def test_alpha_blends_with_black_unless_it_is_zero_everywhere(decoder, tmp_path, alpha, expected):
    Image.new("RGBA", (9, 9), (200, 200, 200, alpha)).save(tmp_path / "a.png")
    assert decode(decoder, tmp_path / "a.png").pixels.cpu().unique().tolist() == [expected]


@pytest.mark.parametrize("name", ["L.png", "L.tiff", "L.pgm", "RGB.png", "RGB.tiff", "RGB.ppm"])
def test_a_bit_depth_scales_sixteen_bit_images_only(decoder, tmp_path, name):
    image = draw_ear(1, 1).convert(name.partition(".")[0])
    twelve = np.rint(np.atleast_3d(image) / 255 * 4095).astype(np.uint16)[..., ::-1]
    files = [tmp_path / name, tmp_path / "eight.png", tmp_path / f"sixteen {name}"]
    for file, values in zip(files, (twelve, np.atleast_3d(image)[..., ::-1], twelve * 16), strict=True):
        cv2.imwrite(file, values)
    decoded = decode(replace(decoder, bit_depth=12), *files)
    assert gap(decoded, 0, image) < 0.6 and gap(decoded, 1, image) < 0.6
    assert decoded.unusable == {2: f"holds values up to {twelve.max() * 16}, and --bit-depth 12 ends at 4095"}


@pytest.mark.parametrize("suffix", ["nef", "DNG", "cr2", "tif"])
def test_a_raw_file_is_not_read_as_its_thumbnail(decoder, tmp_path, suffix):
    tags = {0xC612: b"\x01\x04\x00\x00"} if suffix == "tif" else {}  # DNGVersion
    draw_ear(1, 1).save(tmp_path / f"a.{suffix}", "TIFF", tiffinfo=tags)
    assert "raw file" in decode(decoder, tmp_path / f"a.{suffix}").unusable[0]
