import numpy as np
import pytest

import earsweep
from earsweep.data.reading import read_samples
from tests.support import coordinates, load, save

pytestmark = pytest.mark.quick

POINTS = ("CornerOut", "IrisCenter", "CornerIn", "EyebrowOut", "EyebrowMid", "EyebrowIn")


def write_ubipr(folder, eye, session, shot, pose=0):
    """The iris is at x 60, y 45, and the corners are 50 pixels apart."""
    image = save(folder / f"C{eye}_S{session}_I{shot}.jpg", coordinates(121, 97), quality=100, subsampling=0)
    own = ["PoseAngle", "GazeAngle", "Pigm", "EyeClosure", "HairOcclusion", "Glass"]
    own += [f"{point}Pt{axis}" for point in POINTS for axis in "XY"] + ["EyeSizeX", "EyeSizeY"]
    names = ["CurrentDir", "FileName", "Size", "Gender", "CamDist", *("RL"[eye % 2] + name for name in own)]
    values = ["C:\\Sessão 1\\", "IMG_1.JPG", 2912, 4368, 3, "Male", 8, pose, 0, "Light", "No", "No", "No"]
    values += [40, 36, 45, 60, 54, 84, *[9] * 6, 97, 121]
    text = " " + ";".join(names) + ";\r\n" + "\r\n".join(f" {value};" for value in values)
    image.with_suffix(".txt").write_bytes(text.encode("latin-1"))


def assert_crop(file, x, y, radius, mirrored):
    crop = load(file)[:, :: -1 if mirrored else 1] / 2
    offsets = ((np.arange(112) + 0.5) / 112 - 0.5) * 7.6 * radius
    assert np.abs(crop[..., 0] - np.clip(x + offsets, 0, 120)).max() < 1.6
    assert np.abs(crop[..., 1] - np.clip(y + offsets, 0, 96)[:, None]).max() < 1.6


@pytest.mark.parametrize(("ratio", "radius"), [(None, 10), (0.3, 15)])
def test_ubipr_is_cropped_from_its_annotations_and_right_eyes_are_mirrored(tmp_path, ratio, radius):
    for eye in (1, 2, 3):
        write_ubipr(tmp_path / "data", eye, 1, 1)
    (tmp_path / "data/C3_S1_I1.txt").write_text("cut off")
    columns = read_samples(tmp_path / "data").columns
    assert [columns[name] for name in ("subject", "person", "side")] == [[*"123"], [*"112"], ["L", "R", ""]]
    result = earsweep.warp(tmp_path / "data", align="eye", eye_ratio=ratio, out=tmp_path / "out")
    assert result.skipped == [("C3_S1_I1.jpg", "`x` of the eye is missing")]
    for eye in (1, 2):
        assert_crop(result.out / f"C{eye}_S1_I1.png", 60, 45, radius, mirrored=eye == 2)


def test_a_manifest_gives_the_circle_and_senseless_ones_are_skipped(tmp_path):
    rows = ["30,5;20;8", "500;20;8", "30;20;0", "30;20;9999", "30;abc;8"]
    for number in range(len(rows)):
        save(tmp_path / f"{number}.png", coordinates(121, 97))
    lines = "".join(f"{number}.png;1;{row}\n" for number, row in enumerate(rows))
    (tmp_path / "set.csv").write_text("path;subject;x;y;radius\n" + lines)
    result = earsweep.warp(tmp_path / "set.csv", align="eye", out=tmp_path / "out")
    assert_crop(result.out / "0.png", 30.5, 20, 8, mirrored=False)
    assert [path for path, _ in result.skipped] == ["1.png", "2.png", "3.png", "4.png"]
