"""`earsweep.Encoder`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, ImageSequence

import earsweep
from earsweep import EarsweepError
from tests.support import SMALL_FIT, python, save


@pytest.fixture(scope="module")
def loaded(encoder):
    return earsweep.Encoder(encoder, device="cpu")


def written(data, encoder, tmp_path, **settings):
    return np.load(
        earsweep.embed(data, encoder=encoder, out=tmp_path / "t.npz", dtype="fp32", **settings).out
    )


def test_paths_images_and_arrays_give_what_embed_writes(own_ears, tmp_path, device, tune):
    tune(PART=5)
    settings = SMALL_FIT | {"orient": "auto", "size": "48x32", "device": "cpu"}
    folder = earsweep.fit(own_ears, out=tmp_path / "e", **settings).out
    for file in sorted(own_ears.glob("*/*"))[::3]:
        ImageOps.mirror(Image.open(file)).save(file)
    expected = written(own_ears, folder, tmp_path, device=device, precision="fp32")
    encoder = earsweep.Encoder(folder, device=device)
    (folder / "weights.safetensors").unlink()  # it is loaded once
    files = [own_ears / path for path in expected["paths"]]
    for form in (str, Image.open, lambda file: np.asarray(Image.open(file))):
        found = encoder.embed(map(form, files))
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected["templates"], atol=1e-5)
        np.testing.assert_allclose(encoder.embed(form(files[7])), expected["templates"][7:8], atol=1e-4)
    assert encoder.fingerprint == expected["encoder"] and encoder.embed([]).shape == (0, encoder.values)


@pytest.mark.parametrize("tail", [(), (1,), (3,), (4,)])
def test_a_batch_array_is_its_images(loaded, tmp_path, tail):
    batch = np.random.default_rng(0).integers(256, size=(2, 30, 20, *tail), dtype=np.uint8)
    expected = loaded.embed([save(tmp_path / f"{n}.png", one.squeeze()) for n, one in enumerate(batch)])
    for images in (batch, list(batch), torch.from_numpy(batch), np.asfortranarray(batch)):
        np.testing.assert_array_equal(loaded.embed(images), expected)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_an_images_exif_orientation_is_applied_and_the_image_is_left_alone(loaded, ears, tmp_path, suffix):
    upright, exif = Image.open(ears / "001/1.jpg"), Image.Exif()
    exif[0x0112] = 6
    with Image.open(save(tmp_path / f"a.{suffix}", np.rot90(upright), exif=exif)) as turned:
        for _ in range(2):
            np.testing.assert_array_equal(loaded.embed([turned, turned]), loaded.embed([upright, upright]))


@pytest.mark.parametrize("channels", [1, 3])
def test_unused_bits_are_refused_until_their_number_is_given(encoder, ears, tmp_path, tune, channels):
    tune(PART=1)
    grey, file = np.asarray(Image.open(ears / "001/1.jpg").convert("L")), tmp_path / "a.png"
    cv2.imwrite(file, np.dstack([np.rint(grey / 255 * 4095).astype(np.uint16)] * channels))
    plain, image = earsweep.Encoder(encoder, device="cpu"), Image.open(file)
    bright = Image.fromarray(grey.astype(np.uint16) * 257)
    assert len(plain.embed([file, bright, bright])) == 3  # one may just be dark
    for given in (image, file, image):
        with pytest.raises(EarsweepError, match="--bit-depth 12"):
            plain.embed(given)
    found = earsweep.Encoder(encoder, device="cpu", bit_depth=12).embed([file, image])
    np.testing.assert_array_equal(found, plain.embed([grey, grey]))
    np.testing.assert_allclose(
        written(file, encoder, tmp_path, bit_depth=12)["templates"], found[:1], atol=1e-4
    )


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([np.zeros((9, 9), np.uint8), "gone.jpg"], r"images\[1\], gone.jpg: No such file"),
        ([__file__], "not an image"),
        (np.zeros((9, 9, 3)), r"images\[0\]: is float64 of \[9, 9, 3\]"),
        (np.zeros((2, 3, 9, 9), np.uint8), r"is uint8 of \[3, 9, 9\]"),
        (np.zeros((3, 9, 9), np.uint8), "channels first"),
        (np.zeros((0, 9), np.uint8), r"is uint8 of \[0, 9\]"),
        (Image.new("F", (9, 9)), "no fixed range"),
        (None, "NoneType"),
        (b"\xff\xd8", "bytes"),
    ],
)
def test_a_bad_image_is_named(loaded, images, cause):
    with pytest.raises(EarsweepError, match=cause):
        loaded.embed(images)


@pytest.mark.parametrize(("flag", "value"), [("align", "eye"), ("orient", "labels")])
def test_an_encoder_that_needs_more_than_pixels_is_refused(own_ears, tmp_path, flag, value):
    lines = [f"{file.relative_to(own_ears)},{file.parent.name},L,15,20,3" for file in own_ears.glob("*/*")]
    (own_ears / "m.csv").write_text("\n".join(["path,subject,side,x,y,radius", *lines]))
    folder = earsweep.fit(own_ears / "m.csv", out=tmp_path / "e", **SMALL_FIT | {flag: value}).out
    with pytest.raises(EarsweepError, match=f"--{flag} {value}, which needs more"):
        earsweep.Encoder(folder)


def test_an_iterator_may_yield_one_object_again_and_again(loaded, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(3, 30, 20), dtype=np.uint8)
    first, *others = map(Image.fromarray, frames)
    first.save(tmp_path / "burst.tif", save_all=True, append_images=others)

    def camera(buffer):
        for frame in frames:
            buffer[:] = frame
            loaded.embed(frame)  # as a filter on quality would
            yield buffer

    for images in (ImageSequence.Iterator(Image.open(tmp_path / "burst.tif")), camera(frames[0].copy())):
        np.testing.assert_array_equal(loaded.embed(images), loaded.embed(list(frames)))


def test_importing_it_loads_no_torch():
    done = python("-c", "import sys; from earsweep import Encoder; print('torch' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


def test_threads_share_an_encoder_whatever_their_modes(ears, own_ears, tmp_path, device):
    settings = SMALL_FIT | {"orient": "auto", "size": 32, "device": "cpu"}
    folder, files = earsweep.fit(own_ears, out=tmp_path / "e", **settings).out, sorted(ears.glob("*/*"))[:24]
    expected = earsweep.Encoder(folder, device="cpu").embed(files)
    with torch.inference_mode(), torch.autocast(device.type):
        encoder = earsweep.Encoder(folder, device=device, decoder="pillow")
    modes = [nullcontext, torch.inference_mode, torch.no_grad, partial(torch.autocast, device.type)]

    def serve(number):
        with modes[number % 4]():
            return encoder.embed(files[number : number + 1 + number % 3])

    with ThreadPoolExecutor(4) as pool:
        for number, found in enumerate(pool.map(serve, range(22))):
            np.testing.assert_allclose(found, expected[number : number + len(found)], atol=1e-4)
