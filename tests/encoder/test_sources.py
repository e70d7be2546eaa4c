"""`embed` gives the same templates wherever the images are kept."""

import shutil

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.core import limits
from earsweep.store.templates import read_templates
from tests.data.s3 import s3  # noqa: F401
from tests.support import TinyNet


@pytest.mark.parametrize("in_processes", [False, True])
def test_archives_and_s3_give_a_folders_templates(own_ears, tmp_path, s3, monkeypatch, in_processes):  # noqa: F811
    if in_processes:
        monkeypatch.setattr(limits, "MIN_IMAGES_FOR_PROCESSES", 1)
    (own_ears / "002/0.jpg").write_text("?")
    tar, packed = (shutil.make_archive(tmp_path / "set", kind, own_ears) for kind in ("tar", "zip"))
    s3.put_file(tar, "ears/shards/0.tar")
    s3.put(str(own_ears), "ears/loose", recursive=True)
    job = {"model": TinyNet(), "size": 24, "out": tmp_path / "t.npz", "overwrite": True}
    expected = read_templates(earsweep.embed(own_ears, **job).out)
    for data in (tar, packed, "s3://ears/loose", "s3://ears/shards"):
        found = read_templates(earsweep.embed(data, **job).out)
        assert [path.removeprefix("0.tar/") for path in found.paths] == expected.paths
        assert found.subjects == expected.subjects and len(found.about["skipped"]) == 1
        np.testing.assert_array_equal(found.templates, expected.templates)

    job |= {"overwrite": False, "update": True}
    s3.put_file(tar, "ears/shards/1.tar")
    assert earsweep.embed("s3://ears/shards", **job).images_reused == 12
    s3.rm("ears/shards", recursive=True)
    with pytest.raises(EarsweepError, match="s3://ears/shards"):
        earsweep.embed("s3://ears/shards", **job)
    assert len(read_templates(job["out"]).paths) == 24
