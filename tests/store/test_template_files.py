import numpy as np
import pytest

from earsweep import EarsweepError
from earsweep.store.template_formats import require_fits
from earsweep.store.templates import TemplateFile, read_templates, write_templates

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("dtype", "most"), [("fp32", 2**21 - 1), ("fp16", 2**21 - 1), ("int8", 2**23 - 2)])
def test_a_mat_file_past_4_gib_is_refused_from_its_shape(tmp_path, dtype, most):
    require_fits(tmp_path / "t.mat", most, 512, dtype)
    require_fits(tmp_path / "t.npz", 2 * most, 512, dtype)
    with pytest.raises(EarsweepError, match=r"below 4 GiB.*\.parquet"):
        require_fits(tmp_path / "t.mat", most + 1, 512, dtype)


def test_a_mat_file_past_4_gib_is_not_begun(tmp_path):
    huge = np.broadcast_to(np.float16(1), (2, 2**29))  # it takes no memory
    with pytest.raises(EarsweepError, match="below 4 GiB"):
        write_templates(tmp_path / "t.mat", TemplateFile(huge, ["a", "b"], ["a", "b"]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["f2", ">f2", "f4", "f8", "i1"])
def test_peaks_are_the_largest_magnitudes(dtype):
    values = np.array([[0, -0.0], [-128, 3], [5, -2], [-1, -7], [2, 9]]).astype(dtype)
    assert TemplateFile(values, [], []).peaks.tolist() == [0, 128, 5, 7, 9]


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_template_that_is_not_finite_is_named(tmp_path, value, dtype):
    np.save(tmp_path / "t.npy", np.array([[1, 2, 3], [-1, value, 1]], dtype))
    with pytest.raises(EarsweepError, match=r"row 1 \(from 0\) holds NaN or infinite"):
        read_templates(tmp_path / "t.npy")


def test_ordinary_templates_keep_their_exact_values():
    """A stored run's identity holds a digest of them."""
    values = np.random.default_rng(0).normal(0, 40, (9, 33))
    single = values.astype(np.float32)
    expected = single / np.linalg.norm(single, axis=1, keepdims=True)
    np.testing.assert_array_equal(TemplateFile(values, [], []).floats(), expected)
