"""A gallery keeps what another tool has put into it, or is not changed."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import zarr
from pyarrow import parquet
from scipy.io import loadmat, savemat

import earsweep
from earsweep import EarsweepError
from earsweep.store.templates import read_templates
from tests.gallery.sites import people, save, unit

pytestmark = pytest.mark.quick
formats = pytest.mark.parametrize("name", ["g.npz", "g.zarr", "g.parquet", "g.mat"])

VALUES = 30 * np.random.default_rng(0).normal(size=(6, 24))
ROWS = {"templates": VALUES, "subjects": np.int32([7, 7, 8, 8, 9, 9]), "quality": np.arange(6) / 7}
ABOUT = '{"consent": "form 7", "scale": "mm", "pooled": true}'


def write(name, columns, **texts):
    """Store columns and single texts as another tool would."""
    if name.endswith(".npz"):
        np.savez(name, **columns, **texts)
    elif name.endswith(".mat"):
        savemat(name, columns | texts)
    elif name.endswith(".parquet"):
        lists = {key: [*cells] if cells.ndim > 1 else cells for key, cells in columns.items()}
        parquet.write_table(pa.table(lists, metadata=texts), name)
    else:
        group = zarr.create_group(name, attributes=texts)
        for key, cells in columns.items():
            group.create_array(key, data=cells)


def read(name):
    if name.endswith(".npz"):
        return dict(np.load(name))
    if name.endswith(".mat"):
        return {key: np.squeeze(value) for key, value in loadmat(name).items()}
    if name.endswith(".parquet"):
        table = parquet.read_table(name)
        texts = {key.decode(): text.decode() for key, text in table.schema.metadata.items()}
        return texts | {key: np.stack(table[key].to_numpy()) for key in table.column_names}
    group = zarr.open_group(name)
    return dict(group.attrs) | {key: array[...] for key, array in group.arrays()}


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@formats
@pytest.mark.parametrize("dtype", ["f8", "f4", "i1"])
def test_the_rows_that_stay_keep_their_values_types_and_other_columns(name, dtype):
    columns = ROWS | {"templates": VALUES.astype(dtype), "age": np.arange(6.0)}
    write(name, columns, about=ABOUT, site="north")
    earsweep.enrol(gallery=name, remove="8")
    np.savez("new.npz", templates=(new := people(0, 1, 1)[0]), subjects=["12"])
    earsweep.enrol("new.npz", gallery=name)
    stored = read(name)
    for key, cells in columns.items():
        assert_same(stored[key][:4], cells[[0, 1, 4, 5]])
    assert (stored["about"], stored["site"], stored["subjects"][4]) == (ABOUT, "north", 12)
    assert np.isnan(stored["age"][4])
    np.testing.assert_allclose(read_templates(Path(name)).floats()[4], new[0], atol=0.005)
    assert earsweep.enrol("new.npz", gallery=name).added == 0
    assert earsweep.match(name, "new.npz", threshold=0.99)[0].decision == "12"


@formats
def test_numbered_subjects_become_text_for_a_name_that_is_no_such_number(name):
    write(name, ROWS)
    np.savez("new.npz", templates=people(0, 1, 1)[0], subjects=["012"])
    earsweep.enrol("new.npz", gallery=name)
    assert read_templates(Path(name)).subjects == [*"778899", "012"]


@formats
def test_pooling_keeps_another_tools_notes(name):
    write(name, ROWS, about='{"consent": 7}', site="north")
    earsweep.enrol(gallery=name, pool=True)
    file = read_templates(Path(name))
    np.testing.assert_allclose(file.floats(), unit(unit(VALUES).reshape(3, 2, -1).sum(1)), atol=1e-6)
    assert (file.about["consent"], read(name)["site"], file.templates.dtype) == (7, "north", float)


@formats
def test_keys_that_were_added_to_our_own_gallery_stay(name):
    save(name, people(0, 3, 2), consent=["form 7"], skipped=[["s1/bad.jpg", "damaged"]])
    earsweep.enrol(save("new.npz", people(1, 1, 1), "t", consent="other"), gallery=name, remove="s1")
    about = read_templates(Path(name)).about
    assert about["consent"] == ["form 7"] and "s1" not in json.dumps(about)


def test_a_zarr_gallery_keeps_its_subgroups_attributes_and_files():
    write("g.zarr", ROWS)
    group = zarr.open_group("g.zarr")
    group["templates"].attrs["unit"] = "none"
    group.create_group("more", attributes={"by": "them"}).create_array("age", data=np.arange(6))
    group.create_array("mean", data=VALUES.mean(0))
    Path("g.zarr/more/notes.txt").write_text("kept")
    earsweep.enrol(gallery="g.zarr", remove="7")
    group = zarr.open_group("g.zarr")
    assert (group["templates"].attrs["unit"], group["more"].attrs["by"]) == ("none", "them")
    assert group["more/age"][:].tolist() == [2, 3, 4, 5] and Path("g.zarr/more/notes.txt").exists()
    assert_same(group["mean"][:], VALUES.mean(0))


@pytest.mark.parametrize(
    ("name", "more", "settings", "cause"),
    [
        ("g.npz", {"notes": np.array({}, object)}, {}, "`notes`, of Python objects"),
        ("g.npz", {"scores": np.eye(6)}, {}, "`scores`, which may or may not"),
        ("g.npz", {"centres": VALUES[:3]}, {}, "`centres`, which may have a value for each subject"),
        ("g.mat", {"info": {"age": np.arange(6)}}, {}, "`info`, a MATLAB struct"),
        ("g.parquet", {"age": np.arange(6)}, {"pool": True}, "`age`, whose rows cannot be pooled"),
        ("g.npz", {"about": ABOUT}, {"pool": True}, "would replace `scale`"),
        ("g.npz", {"about": ABOUT}, {"remove": [*"789"]}, "holds `consent` too"),
    ],
)
def test_what_cannot_be_kept_is_named_and_nothing_changes(name, more, settings, cause):
    write(name, ROWS | more)
    before = Path(name).read_bytes()
    with pytest.raises(EarsweepError, match=cause):
        earsweep.enrol(gallery=name, **settings or {"remove": "8"})
    assert Path(name).read_bytes() == before


@formats
def test_every_change_reaches_the_file_behind_a_chain_of_links(name):
    real = Path("home", name)
    Path(f"near-{name}").symlink_to(real)
    Path(name).symlink_to(f"near-{name}")
    earsweep.enrol(save("a.npz", people(0, 2, 1)), gallery=name)
    earsweep.enrol(gallery=name, remove="s0")
    assert read_templates(real).subjects == ["s1"]
    earsweep.enrol(gallery=name, remove="s1")
    assert not [*Path("home").iterdir()] and Path(name).is_symlink() and Path(f"near-{name}").is_symlink()


def test_a_gallery_with_a_second_name_is_not_split_in_two():
    os.link(save("g.npz", people(0, 2, 1)), "door.npz")
    with pytest.raises(EarsweepError, match="2 hard links"):
        earsweep.enrol(gallery="g.npz", remove="s0")
    assert Path("g.npz").samefile("door.npz")
