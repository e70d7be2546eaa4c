import pytest

from earsweep.alignment.landmarks import landmarks_fingerprint, read_landmarks
from earsweep.store.fingerprint import file_fingerprint, fingerprint

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("name", "first", "resumes"), [("a.txt", 1, True), ("a.pts", 0, False)])
def test_pts_files_count_from_one_and_runs_that_counted_from_zero_do_not_resume(
    tmp_path, name, first, resumes
):
    (file := tmp_path / name).write_text("version: 1\nn_points: 2\n{\n1 1\n31 5\n}\n")
    assert read_landmarks(file).tolist() == [[first, first], [first + 30, first + 4]]
    released = fingerprint([file_fingerprint(file), None])
    assert (landmarks_fingerprint([file, None]) == released) == resumes
