import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.alignment.landmarks import landmarks_fingerprint, read_landmarks
from earsweep.alignment.maps import Maps
from earsweep.store.fingerprint import file_fingerprint, fingerprint
from tests.support import coordinates, save

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("name", "first", "resumes"), [("a.txt", 1, True), ("a.pts", 0, False)])
def test_pts_files_count_from_one_and_runs_that_counted_from_zero_do_not_resume(
    tmp_path, name, first, resumes
):
    (file := tmp_path / name).write_text("version: 1\nn_points: 2\n{\n1 1\n31 5\n}\n")
    assert read_landmarks(file).tolist() == [[first, first], [first + 30, first + 4]]
    released = fingerprint([file_fingerprint(file), None])
    assert (landmarks_fingerprint([file, None]) == released) == resumes


@pytest.mark.parametrize(
    "text",
    [
        "# y x\n2 1.5\n4 30\n",
        "# the x and y of each point\n1.5 2\n30 4\n",
        "Left ear,\n1.5,2\n# x y\n30,4\n",
        "0,1\n1.5,2\n30,4\n",
        ",x,y\n0,1.5,2\n1,30,4\n",
        "row|col\n2|1.5\n4|30\n",
        'Ear 7\nname;Y (px);X (px);score\n"helix; top";2;1,5;0,9\n\nlobe;4;30;1\n',
        "id pos_x pos_y\n1 1.5 2\n2 30 4\n",
    ],
)
def test_a_header_says_which_columns_are_x_and_y(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert read_landmarks(tmp_path / "a.csv").tolist() == [[1.5, 2], [30, 4]]


RIM = [47, 58] + [25, 40] * np.c_[np.cos(np.arange(16) * np.pi / 8), np.sin(np.arange(16) * np.pi / 8)]
SIZE = (92, 112)


def region(file, points):
    np.savetxt(file, points)
    return Maps("landmark", {}, {"a": file}).make("a", SIZE, 112)


@pytest.mark.parametrize("marker", [0, -1, -999, np.nan])
@pytest.mark.parametrize(
    ("name", "points"),
    [("a.txt", RIM), ("a.pts", RIM + 1), ("a.txt", (RIM + 0.5) / SIZE), ("a.pts", (RIM + 0.5) / SIZE)],
)
def test_pixels_and_fractions_give_one_map_without_their_missing_points(tmp_path, name, points, marker):
    found, notes = region(tmp_path / name, np.insert(points, 5, marker, 0))
    np.testing.assert_array_equal(found, region(tmp_path / "clean.txt", RIM)[0])
    assert notes == ["1 of 17 landmarks are missing: used the others"]


def test_a_box_keeps_its_corner_and_a_few_points_may_lie_outside(tmp_path):
    assert region(tmp_path / "a.txt", [(0, 0), (92, 0), (92, 112), (0, 112)])[0].all()
    assert not region(tmp_path / "a.txt", RIM - (26, 0))[1]


@pytest.mark.parametrize("points", [RIM * 2, RIM * 1.4, RIM / SIZE * 2 - 1, RIM * 0.4])
def test_landmarks_for_another_image_size_are_refused(tmp_path, points):
    for name in "ab":
        save(tmp_path / f"data/{name}.png", coordinates(*SIZE))
        np.savetxt(tmp_path / f"{name}.CSV", points, delimiter=",")
    with pytest.raises(EarsweepError, match="as fractions of its size"):
        earsweep.warp(tmp_path / "data", landmarks=tmp_path, orient="none", out=tmp_path / "out")
