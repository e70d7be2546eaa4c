"""A folder of Parquet shards is a template file, and no failure loses one."""

import json
import signal
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import earsweep
from earsweep import EarsweepError
from earsweep.store import shards
from earsweep.store.atomic import SHARD_RECORD, lock_output, require_absent
from earsweep.store.shards import shard_files, shard_name, shard_record, write_shards
from earsweep.store.templates import TemplateFile, is_template_file, read_templates, write_templates
from tests.support import python

pytestmark = pytest.mark.quick

KILLED_AT_A_RENAME = """
import os, sys
from pathlib import Path
import numpy as np
from earsweep.store.shards import write_shards
from earsweep.store.templates import TemplateFile
path, rename = Path(sys.argv[1]), Path.rename
Path.rename = lambda old, new: os.kill(os.getpid(), 9) if new == path else rename(old, new)
write_shards(path, [TemplateFile(np.eye(1), ["a"], ["a"])], 1, dict)
"""


def made(count=24, seed=0, dtype="f2"):
    random = np.random.default_rng(seed)
    values = random.normal(size=(count, 16)) + 2 * random.normal(size=(count, 16))[np.arange(count) // 4]
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    scale = 100 if dtype == "i1" else 1
    paths = [f"{seed}/{row}.jpg" for row in range(count)]
    subjects = [f"s{seed}-{row // 4}" for row in range(count)]
    columns = {"quality": random.random(count, np.float32), "sides": np.array(["L"] * count)}
    about = {"scale": scale, "skipped": [["x.jpg", "is empty"]]}
    return TemplateFile((values * scale).astype(dtype), paths, subjects, "abc", about, columns=columns)


def blocks(file, rows=10):
    short = replace(file, about={"scale": file.about["scale"]})
    for start in range(0, len(file.paths), rows):
        yield short.take([*range(len(file.paths))[start : start + rows]])


def write(path, file, given=None):
    with lock_output(path):
        write_shards(path, blocks(file) if given is None else given, 10, lambda: file.about)


def interrupted(path, file, after):
    def failing():
        yield from list(blocks(file))[:after]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(path, file, failing())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "t.parquet"


def test_names_sort_as_their_numbers_do():
    names = [shard_name(number) for number in (0, 9, 99_999, 100_000, 999_999, 1_000_000)]
    assert names == sorted(names) and names[0] == "part-00000.parquet"


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1"])
def test_a_folder_reads_as_the_single_file_does(tmp_path, out, dtype):
    write(out, file := made(dtype=dtype))
    write_templates(tmp_path / "one.parquet", file)
    found, expected = read_templates(out), read_templates(tmp_path / "one.parquet")
    assert is_template_file(out) and found.templates.dtype == dtype
    np.testing.assert_equal(found.content(), expected.content())
    np.testing.assert_equal(found.content(), file.content())
    parts = [*map(read_templates, shard_files(out))]
    assert [len(part.paths) for part in parts] == [10, 10, 4]
    assert all(part.encoder == "abc" and part.is_from_embed and "skipped" not in part.about for part in parts)
    assert parquet.read_table(out)["paths"].to_pylist() == file.paths


def test_a_column_that_only_some_shards_have_is_blank_in_the_others(out):
    first, second, third = blocks(file := made())
    write(out, file, [replace(first, columns={}), second, replace(third, columns={})])
    found = read_templates(out)
    assert np.flatnonzero(np.isfinite(found.columns["quality"])).tolist() == [*range(10, 20)]
    assert found.columns["sides"].tolist() == [""] * 10 + ["L"] * 10 + [""] * 4


def test_each_shard_is_written_before_the_next_is_pulled(out):
    def watched():
        for number, block in enumerate(blocks(made())):
            yield block
            assert (out / shard_name(number)).exists() and shard_record(out)["complete"] is False

    write(out, made(), watched())
    assert shard_record(out)["complete"] is True


def test_resuming_keeps_equal_shards_and_ends_with_the_same_bytes(tmp_path, out):
    file = made()
    interrupted(out, file, 2)
    (out / shard_name(7)).write_text("stale")
    (out / f".{shard_name(2)}.0123abcd.partial").touch()
    with pytest.raises(EarsweepError, match="is unfinished"):
        read_templates(out)
    require_absent(out, overwrite=False)
    before = (out / shard_name(0)).stat().st_ino
    write(out, file)
    write(tmp_path / "fresh.parquet", file)
    assert contents(out) == contents(tmp_path / "fresh.parquet")
    assert (out / shard_name(0)).stat().st_ino == before
    require_absent(out, overwrite=True)
    with pytest.raises(EarsweepError, match="exists"):
        require_absent(out, overwrite=False)


@pytest.mark.parametrize("first", [write, write_templates])
def test_a_finished_output_stays_until_its_successor_is_complete(tmp_path, out, first):
    first(out, made())
    before = contents(tmp_path)
    interrupted(out, made(seed=1), 2)
    write(out, made(), [made().take([])])
    assert contents(tmp_path) == before
    assert python("-c", KILLED_AT_A_RENAME, out).returncode == -signal.SIGKILL and not out.exists()
    assert read_templates(out).paths == made().paths and contents(tmp_path) == before
    write(out, made(8, seed=1))
    assert read_templates(out).paths == made(8, seed=1).paths and len(contents(tmp_path)) == 2


def test_no_blocks_make_no_folder(tmp_path, out):
    write(out, made(), [])
    assert not list(tmp_path.iterdir())


def test_a_reader_starts_again_if_the_folder_is_replaced_meanwhile(out, monkeypatch):
    write(out, made())
    parse = shards.parse_parquet

    def replacing(data):
        monkeypatch.undo()
        write(out, made(seed=1))
        return parse(data)

    monkeypatch.setattr(shards, "parse_parquet", replacing)
    assert read_templates(out).paths == made(seed=1).paths


def test_a_folder_with_other_files_is_never_replaced_or_deleted(out):
    write(out, file := made())
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.raises(EarsweepError, match=r"holds `notes\.txt`"):
        write(out, file)
    with pytest.raises(EarsweepError, match=r"holds `notes\.txt`"):
        earsweep.enrol(gallery=out, remove=sorted(set(file.subjects)))
    assert contents(out) == before


def later_version(out):
    (out / SHARD_RECORD).write_text(json.dumps(shard_record(out) | {"format_version": 9}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: (out / shard_name(1)).unlink(), r"00001\.parquet: this shard is missing"),
        (lambda out: (out / shard_name(1)).write_text("x"), r"00001\.parquet: this shard is damaged"),
        (lambda out: write_templates(out / shard_name(1), made(10, 1)), "from another run"),
        (lambda out: (out / SHARD_RECORD).unlink(), r"lacks _earsweep\.json"),
        (lambda out: (out / SHARD_RECORD).write_text("[]"), r"_earsweep\.json: is damaged"),
        (later_version, "Upgrade earsweep"),
    ],
)
def test_damage_is_named(out, damage, message):
    write(out, made())
    damage(out)
    assert is_template_file(out)
    with pytest.raises(EarsweepError, match=message):
        read_templates(out)


def test_enrol_keeps_a_gallery_as_shards(tmp_path, out):
    write(out, made())
    write_templates(tmp_path / "new.npz", made(12, seed=1))
    assert earsweep.enrol(tmp_path / "new.npz", gallery=out, remove=["s0-0"]).entries == 32
    assert [shard["rows"] for shard in shard_record(out)["shards"]] == [10, 10, 10, 2]
    assert not any(b"s0-0" in data or b"x.jpg" in data for data in contents(out).values())
    earsweep.enrol(gallery=out, pool=True)
    assert len(read_templates(out).about["pooled"]) == 8


def test_every_command_that_reads_templates_reads_a_folder(tmp_path, out):
    write(out, made(200))
    write_templates(one := tmp_path / "one.parquet", made(200))
    assert earsweep.evaluate(out).eer == earsweep.evaluate(one).eer
    for name, path in (("shards", out), ("one", one)):
        earsweep.match(path, path, device="cpu", out=tmp_path / f"{name}.csv")
    assert (tmp_path / "shards.csv").read_text() == (tmp_path / "one.csv").read_text()
    earsweep.sweep(out, device="cpu", out=tmp_path / "run")
    earsweep.compare([out, one], device="cpu", out=tmp_path / "comparison")
    earsweep.calibrate(out, device="cpu", out=tmp_path / "site.json")
    assert earsweep.enrol(out, gallery=tmp_path / "gallery.npz").added == 200


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
def test_other_systems_lists_are_read_unless_they_are_ragged(out, kind):
    def store(rows):
        parquet.write_table(pa.table({"templates": pa.array(rows, kind(pa.float32()))}), out, 2)

    store(rows := [[1, 2], [3, 4], [5, 6]])
    assert read_templates(out).templates.tolist() == rows
    for bad, message in (([[1], [2, 3, 4]], "from 1 to 3 values"), ([[1], None], "no template")):
        store(bad)
        with pytest.raises(EarsweepError, match=message):
            read_templates(out)
