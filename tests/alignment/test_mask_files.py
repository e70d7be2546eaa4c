"""Masks as segmentation and painting tools save them."""

import cv2
import numpy as np
import pytest
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.alignment.mask_files import read_mask
from earsweep.imaging.image import UnusableImage
from tests.support import coordinates, oval, save

pytestmark = pytest.mark.quick

EAR = oval()
UPPER = np.arange(112)[:, None] < 50
SOFT = cv2.GaussianBlur(EAR.astype(np.float32), (0, 0), 3)


def painted(ear, background, opacity=EAR):
    mixed = opacity[..., None] * np.subtract(ear, background) + background
    return np.rint(mixed).astype(np.uint8).squeeze()


def indexed(palette, **info):
    image = Image.fromarray(EAR.astype(np.uint8)).convert("P")
    image.putpalette(palette)
    image.info |= info
    return image


FORMS = {
    "coloured.png": painted((40, 200, 250), (120, 70, 30)),
    "coloured.jpg": painted((253, 231, 36), (68, 1, 84)),
    "on white.png": painted(0, 255),
    "red on white.jpg": painted((255, 0, 0), (255, 255, 255)),
    "from one.png": painted(2, 1),
    "labels.png": painted(1, 0) + painted(17, 0, EAR & UPPER),
    "soft.png": painted(255, 0, SOFT),
    "soft and dim.png": painted(100, 10, SOFT),
    "soft on white.png": painted(0, 255, SOFT),
    "soft alpha.png": painted((9, 9, 9, 255), (9, 9, 9, 0), SOFT),
    "soft 16.png": (SOFT * 65535).astype(np.uint16),
    "probabilities.tif": SOFT,
    "ripples.jpg": painted(255, 0),
    "ripples.webp": painted(255, 0),
    "once a jpeg.png": cv2.imdecode(cv2.imencode(".jpg", painted(255, 0))[1], 0),
    "noise.png": painted(250, 0) + np.random.default_rng(0).integers(4, size=EAR.shape, dtype=np.uint8),
    "cut out.png": np.random.default_rng(0).integers(40, 200, EAR.shape, np.uint8) * EAR,
    "palette on white.gif": indexed([255, 255, 255, 200, 0, 0]),
    "palette unpainted.png": indexed([0] * 6),
    "palette transparent.png": indexed([0] * 6, transparency=0),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_ear(tmp_path, name):
    form = FORMS[name]
    (form if isinstance(form, Image.Image) else Image.fromarray(form)).save(tmp_path / name)
    mask, note = read_mask(tmp_path / name)
    assert (mask != EAR).sum() < 0.02 * EAR.sum() and not note


@pytest.mark.parametrize("corners", [1, 2, 3])
def test_an_ear_that_covers_corners_is_not_taken_for_the_background(tmp_path, corners):
    ear = np.ones((40, 30), bool)
    for rows, columns in [(slice(9), slice(9)), (slice(9), slice(-9, None)), (slice(-9, None), slice(9))][
        corners - 1 :
    ]:
        ear[rows, columns] = False
    np.testing.assert_array_equal(read_mask(save(tmp_path / "a.png", ear))[0], ear)


def test_a_photograph_is_no_mask(tmp_path):
    save(tmp_path / "a.jpg", coordinates())
    with pytest.raises(UnusableImage, match="no plain background"):
        read_mask(tmp_path / "a.jpg")


def warp(folder, masks, **settings):
    for number in range(len(masks)):
        save(folder / f"data/{number}.bmp", coordinates(80, 112))
    for name, mask in masks.items():
        save(folder / "masks" / name, mask.astype(np.uint8) * 255)
    return earsweep.warp(
        folder / "data", masks=folder / "masks", orient="none", out=folder / "out", **settings
    )


def test_a_mask_is_found_by_its_stem(tmp_path):
    result = warp(tmp_path, dict.fromkeys(["0.png", "1.JPG", "2.bmp.png", "3.tif"], oval(80, 112)))
    fans = np.load(result.out / "fans.npz")["fan"]
    assert len(fans) == 4 and not result.fallbacks and np.ptp(fans, axis=0).max() < 1


def test_a_mask_on_its_side_is_not_stretched(tmp_path):
    (skipped,) = warp(tmp_path, {"0.png": oval(80, 112), "1.png": oval(80, 112).T}).skipped
    assert "lies on its side" in skipped.reason


def test_a_set_of_empty_masks_is_refused(tmp_path):
    with pytest.raises(EarsweepError, match=r"0\.png: is empty, as are all"):
        warp(tmp_path, dict.fromkeys(["0.png", "1.png"], np.zeros((112, 80))))
