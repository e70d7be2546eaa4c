from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import zarr
from pyarrow import parquet
from scipy.io import savemat

import earsweep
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


VALUES = np.random.default_rng(0).normal(size=(12, 64))
LABELS = np.arange(12) // 3


def save_zarr(path, arrays):
    group = zarr.create_group(path)
    for name, array in arrays.items():
        group.create_array(name, data=array)


SAVERS = {
    "npz": lambda path, arrays: np.savez(path, **arrays),
    "mat": savemat,
    "zarr": save_zarr,
    "parquet": lambda path, arrays: parquet.write_table(pa.table({k: [*v] for k, v in arrays.items()}), path),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_files_one_matrix_is_read_under_any_name_and_two_are_refused(tmp_path, suffix):
    expected = earsweep.evaluate(VALUES, subjects=LABELS).auc
    for number, arrays in enumerate([{"X": VALUES}, {"boxes": VALUES[:, :4], "embeddings": VALUES}]):
        SAVERS[suffix](file := tmp_path / f"{number}.{suffix}", arrays | {"labels": LABELS})
        assert earsweep.evaluate(file).auc == expected
    SAVERS[suffix](file := tmp_path / f"two.{suffix}", {"train": VALUES, "test": VALUES})
    with pytest.raises(EarsweepError, match=r"matrices t.*, t.*`templates`"):
        read_templates(file)


@pytest.mark.parametrize("shape", [(12, 1, 64), (12, 64, 1, 1), (1, 12, 64)])
def test_axes_of_length_one_are_dropped(tmp_path, shape):
    np.save(tmp_path / "t.npy", VALUES.reshape(shape))
    np.testing.assert_array_equal(read_templates(tmp_path / "t.npy").templates, VALUES)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u4", "i8"])
def test_packed_bits_are_refused_and_the_remedy_works(dtype):
    bits = np.random.default_rng(0).random((12, 2048)) > 0.5
    x = np.packbits(bits, axis=1).view(dtype)
    with pytest.raises(EarsweepError, match="packed bits") as refusal:
        earsweep.evaluate(x, subjects=LABELS)
    remedy = str(refusal.value).partition("Give bits as ")[2].partition(", whose")[0]
    np.testing.assert_array_equal(eval(remedy, {"numpy": np, "x": x}), np.where(bits, 1, -1))


@pytest.mark.parametrize(
    "values",
    [VALUES > 0, (VALUES > 0).astype("u1"), (30 * VALUES).astype("i1"), (99 * abs(VALUES)).astype("u2")],
)
def test_plain_bits_and_quantised_features_are_read_as_they_are(tmp_path, values):
    np.save(tmp_path / "t.npy", values)
    np.testing.assert_array_equal(read_templates(tmp_path / "t.npy").templates, values)


def test_a_matrix_of_scores_is_not_taken_for_templates():
    with pytest.raises(EarsweepError, match="symmetric"):
        earsweep.evaluate(VALUES @ VALUES.T, subjects=LABELS)


def test_formats_that_are_not_read_are_told_what_to_save(tmp_path):
    (file := tmp_path / "t.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    for work in (
        earsweep.evaluate,
        partial(earsweep.sweep, out=tmp_path / "run"),
        partial(earsweep.match, file),
    ):
        with pytest.raises(EarsweepError, match=r"\.npy, \.npz"):
            work(file)
    (file := tmp_path / "t.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(512))
    with pytest.raises(EarsweepError, match="-v7"):
        read_templates(file)


def test_ordinary_templates_keep_their_exact_values():
    """A stored run's identity holds a digest of them."""
    values = np.random.default_rng(0).normal(0, 40, (9, 33))
    single = values.astype(np.float32)
    expected = single / np.linalg.norm(single, axis=1, keepdims=True)
    np.testing.assert_array_equal(TemplateFile(values, [], []).floats(), expected)
