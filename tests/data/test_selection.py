import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.data.reading import read_data
from earsweep.settings.shared import DataSettings
from earsweep.store.run import RunFolder
from tests.support import ROOT, TinyNet, metrics

pytestmark = pytest.mark.quick


@pytest.fixture
def select(tmp_path):
    (tmp_path / "set.csv").write_text(
        "path,subject,side,session\na,1,L,1\nb,1,L,2\nc,1,R,1\nd,2,L,1\ne,3,L,\n"
    )
    return lambda **given: "".join(
        read_data(DataSettings.parse({"data": tmp_path / "set.csv", **given})).paths
    )


def test_filters_choose_rows(select):
    assert select(where=["side=L", "subject=1", "subject=2"]) == "abd"
    assert select(min_sessions=2) == "abc"
    assert select(one_per="subject,session") == "abde"
    assert select(one_per="subject", where="side=R") == "c"
    assert select(where=["side=left", "session=01"]) == "ad"
    with pytest.raises(EarsweepError, match="no sample has side=top"):
        select(where="side=top")
    with pytest.raises(EarsweepError, match="no column `pose`"):
        select(one_per="pose")


def test_other_counts_than_expected_draw_a_warning(select, caplog):
    select(min_sessions=2, expect={"images": 3, "subjects": 1})
    assert not caplog.text
    select(min_sessions=2, expect="subjects=3")
    assert "expected 3 subjects, but found 3 images of 1 subjects" in caplog.text
    with pytest.raises(EarsweepError, match="images=N or subjects=N"):
        select(expect="eyes=3")


def test_the_ubipr_config_takes_one_frontal_image_per_eye_session_and_distance(ears, tmp_path, caplog):
    files = iter(sorted(ears.glob("*/*")) * 10)
    shots = [(8, -30, 0), (8, 0, 30), (8, 0, 0), (8, 0, 0), (7, 0, 0)]  # distance, pose and gaze
    points = [f"{point}Pt{axis}" for point in ("CornerOut", "IrisCenter", "CornerIn") for axis in "XY"]
    (data := tmp_path / "UBIPeriocular").mkdir()
    for eye, session in [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)]:
        own = ["RL"[eye % 2] + name for name in ("PoseAngle", "GazeAngle", "Glass", *points)]
        for shot, (distance, pose, gaze) in enumerate(shots, 1):
            image = data / f"C{eye}_S{session}_I{shot}.jpg"
            image.write_bytes(next(files).read_bytes())
            values = [1, 1, 3, "Male", distance, pose, gaze, "No", 20, 10, 20, 20, 20, 30]
            lines = [";".join(["Size", "Gender", "CamDist", *own]), *map(str, values)]
            image.with_suffix(".txt").write_text("\n".join(lines))
    result = earsweep.run(
        ROOT / "configs/ubipr.yaml", data=data, model=TinyNet(), size=24, out=tmp_path / "out"
    )
    expected = [f"C{eye}_S{session}_I{shot}.jpg" for eye in (1, 2) for session in (1, 2) for shot in (3, 5)]
    assert RunFolder(result.out).trials().columns["path"].tolist() == expected
    assert (result.rows[0].genuine, result.rows[0].impostor) == (2 * 6, 2)
    assert "expected 1,718 images and 172 subjects, but found 8 images of 2 subjects" in caplog.text


def test_a_store_is_filtered_as_its_images_are(ears, job, tmp_path, caplog):
    rows = (
        f"{file},{file.parent.name},{number % 2}\n" for number, file in enumerate(sorted(ears.glob("*/*")))
    )
    (tmp_path / "set.csv").write_text("path,subject,session\n" + "".join(rows))
    filters = {"one_per": "subject,session", "expect": "images=1"}
    earsweep.extract(tmp_path / "set.csv", **job | {"out": tmp_path / "set.zarr"})
    stored = earsweep.sweep(tmp_path / "set.zarr", **filters, out=tmp_path / "stored")
    assert stored.images == 2 * len([*ears.iterdir()]) and "expected 1 images" in caplog.text
    direct = earsweep.sweep(tmp_path / "set.csv", **job, **filters)
    np.testing.assert_allclose(metrics(stored), metrics(direct), atol=1e-6)
