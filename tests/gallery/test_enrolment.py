import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.store.atomic import lock_output
from earsweep.store.templates import read_templates
from tests.gallery.sites import people, save, unit
from tests.support import call, environment, python

quick = pytest.mark.quick
formats = pytest.mark.parametrize("name", ["g.npz", "g.zarr", "g.parquet", "g.mat"])


def counts(result):
    return result.added, result.removed, result.entries, result.subjects, len(result.skipped)


def everything_in(folder):
    """The bytes of every file, with the zeros of wide text taken out."""
    return b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()).replace(
        b"\0", b""
    )


@quick
@formats
@pytest.mark.parametrize("pool", [False, True])
def test_nothing_is_added_twice_and_a_removed_subject_leaves_no_trace(name, pool):
    gallery = Path("home", name)
    first = save("a.npz", people(0, 3, 2), "zelda", skipped=[["zelda1/bad.jpg", "damaged"]])
    second = save("b.npz", people(1, 2, 2), "bob", columns={"quality": np.float32([1, 2, 3, 4])})
    each = 1 if pool else 2
    assert counts(earsweep.enrol(first, gallery=gallery, pool=pool)) == (6, 0, 3 * each, 3, 0)
    assert counts(earsweep.enrol(second, gallery=gallery)) == (4, 0, 5 * each, 5, 0)
    assert counts(earsweep.enrol(first, gallery=gallery)) == (0, 0, 5 * each, 5, 6)
    decisions = [found.decision for found in earsweep.match(gallery, second, threshold=0.8)]
    assert decisions == ["bob0", "bob0", "bob1", "bob1"]
    if not pool:
        np.testing.assert_array_equal(read_templates(gallery).columns["quality"][5:], [np.nan, 1, 2, 3, 4])

    assert counts(earsweep.enrol(gallery=gallery, remove="zelda1")) == (0, each, 4 * each, 4, 0)
    file = read_templates(gallery)
    assert "zelda1" not in repr(file) and b"zelda1" not in everything_in("home")
    assert (file.floats() @ people(0, 3, 2)[1].T).max() < 0.8 and [*Path("home").iterdir()] == [gallery]
    assert earsweep.enrol(first, gallery=gallery).added == 2
    assert earsweep.enrol(gallery=gallery, remove=[*file.subjects, "zelda1"]).entries == 0
    assert not [*Path("home").iterdir()]


@quick
def test_pooling_in_steps_gives_the_mean_of_each_side():
    images = people(0, 2, 6)
    for step, part in enumerate((images[:, :1], images[:, 1:5], images[:, 5:])):
        sides = np.array([*"LRLRLR"[[0, 1, 5][step] :][: part.shape[1]]] * 2)
        earsweep.enrol(save("t.npz", part, columns={"sides": sides}), gallery="g.npz", pool=step == 1)
    file = read_templates(Path("g.npz"))
    assert [*zip(file.subjects, file.columns["sides"], strict=True)] == [
        (subject, side) for side in "LR" for subject in ("s0", "s1")
    ]
    expected = np.concatenate([unit(images[:, start::2].sum(1)) for start in (0, 1)])
    np.testing.assert_allclose(file.floats(), expected, atol=1e-6)
    with pytest.raises(EarsweepError, match="is pooled"):
        earsweep.enrol("g.npz", gallery=save("plain.npz", people(1, 1, 1)))


@quick
def test_an_image_is_known_by_its_digest_and_not_by_its_path(caplog):
    images, digests = people(0, 1, 2), {"digests": np.array(["aa", "bb"])}
    earsweep.enrol(save("a.npz", images, columns=digests, dtype=np.int8), gallery="g.npz")
    again = save("b.npz", images, columns=digests, dtype=np.float16)
    assert earsweep.enrol(again, gallery="g.npz", subject="Lee, Ann").added == 0
    assert "as another subject, `s0`" in caplog.text
    other = people(1, 1, 2)
    earsweep.enrol(save("c.npz", other), gallery="g.npz", subject="Lee, Ann")
    file = read_templates(Path("g.npz"))
    assert file.paths == ["s0/0.jpg", "s0/1.jpg", "s0/0.jpg (2)", "s0/1.jpg (2)"]
    np.testing.assert_allclose(file.floats()[2:], other[0], atol=0.005)
    assert "removed 2" in call("enrol", "--remove", "Lee, Ann", "--gallery", "g.npz").stdout


@quick
def test_a_file_is_not_added_twice_in_the_gallerys_other_dtype():
    earsweep.enrol(save("a.npz", people(0, 1, 2), dtype=np.float16), gallery="g.npz")
    wider = save("b.npz", people(1, 1, 2), "t")
    assert [earsweep.enrol(wider, gallery="g.npz").added for _ in range(2)] == [2, 0]


@quick
def test_another_systems_templates_keep_their_cosines():
    np.savez("g.npz", templates=[[3, 4]], subjects=["ann "])
    np.savez("t.npz", templates=[[0, 20], [0, 0]], subjects=["bob", "eve"])
    assert counts(earsweep.enrol("t.npz", gallery="g.npz")) == (1, 0, 2, 2, 1)
    found = earsweep.match("g.npz", "t.npz")[0].candidates
    assert [(each.subject, round(each.score, 6)) for each in found] == [("bob", 1), ("ann", 0.8)]


@quick
def test_what_is_refused_changes_nothing():
    gallery = save("g.npz", people(0, 2, 1))
    np.savez("theirs.npz", templates=np.eye(24), subjects=np.arange(24), encoder="e", ages=np.arange(24))
    other = save("x.npz", people(1, 1, 1), encoder="x")
    before = everything_in(".")
    for settings, cause in (
        ({"templates": other}, "one encoder"),
        ({"remove": ["s0", "s11"]}, "has no subject `s11`"),
        ({"templates": gallery, "gallery": "theirs.npz"}, "holds `ages`"),
        ({"remove": "s0", "gallery": "absent.npz"}, "absent.npz"),
        ({"templates": gallery, "subject": "S01"}, "`s1` and `S01`"),
        ({}, "TEMPLATES is missing"),
    ):
        with pytest.raises(EarsweepError, match=cause):
            earsweep.enrol(**{"gallery": gallery} | settings)
    assert everything_in(".") == before


@quick
def test_a_subject_stays_if_none_of_its_new_templates_can_be_added():
    own, fresh = people(0, 3, 1)[:, 0], people(1, 1, 1)[0, 0]
    np.savez("g.npz", templates=own, subjects=[*"abc"])
    before = Path("g.npz").read_bytes()
    for templates, subjects in (([own[1]], "a"), ([own[1], fresh], "ad"), ([0 * fresh, fresh], "ad")):
        np.savez("new.npz", templates=templates, subjects=[*subjects])
        with pytest.raises(EarsweepError, match="no template that can replace `a`"):
            earsweep.enrol("new.npz", gallery="g.npz", remove="a")
    assert Path("g.npz").read_bytes() == before
    np.savez("new.npz", templates=own[:1], subjects=["renamed"])
    assert counts(earsweep.enrol("new.npz", gallery="g.npz", remove="a")) == (1, 1, 3, 3, 0)


def test_writers_wait_their_turn_and_lose_nothing():
    command = [sys.executable, "-m", "earsweep", "enrol", "--gallery", "g.npz"]
    with lock_output(Path("g.npz")):
        files = [save(f"{name}.npz", people(seed, 2, 1), name) for seed, name in enumerate("abc")]
        writers = [subprocess.Popen([*command, f], env=environment(), stderr=subprocess.PIPE) for f in files]
        assert all(b"Waiting" in writer.stderr.readline() for writer in writers)
    assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0, 0, 0]
    assert sorted(read_templates(Path("g.npz")).subjects) == ["a0", "a1", "b0", "b1", "c0", "c1"]


KILLED = """
import os, pathlib, sys, earsweep

def rename(source, target, real=os.rename):
    if pathlib.Path(target).name == sys.argv[1]:
        os._exit(9)
    real(source, target)

pathlib.Path.rename = pathlib.Path.replace = rename
earsweep.enrol("b.npz", gallery=sys.argv[1])
"""


@pytest.mark.parametrize("name", ["g.npz", "g.zarr"])
def test_a_killed_writer_loses_nothing(name):
    earsweep.enrol(save("a.npz", people(0, 2, 1), "a"), gallery=name)
    save("b.npz", people(1, 2, 1), "b")
    assert python("-c", KILLED, name).returncode == 9
    Path(f"link-{name}").symlink_to(name)
    assert earsweep.match(f"link-{name}", "a.npz", threshold=0.99)[0].decision == "a0"
    assert not [*Path().glob(".*")]
    assert counts(earsweep.enrol("b.npz", gallery=name)) == (2, 0, 4, 4, 0) and not [*Path().glob(".*")]
