"""Two writers, killed writers and full disks."""

import errno
import os
import resource
import signal
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.core.errors import explained_os_errors
from earsweep.core.progress import Progress
from earsweep.store.atomic import atomic_folder, atomic_write, claim_output, write_csv, write_text
from earsweep.store.run import RunFolder
from earsweep.store.templates import TemplateFile, write_templates
from tests.support import SMALL_FIT, TinyNet, python, read_csv

NOISE = np.random.default_rng(0).integers(0, 256, (400, 400), np.uint8)
KILLED = """
import os, sys
from pathlib import Path
from earsweep.store import atomic, folder
root = Path(sys.argv[1])
with (
    atomic.claim_output(root / "a.csv", False), atomic.atomic_write(root / "a.csv"),
    atomic.claim_output(root / "b.zarr", False), atomic.atomic_folder(root / "b.zarr") as group,
    folder.OutputFolder(root / "run").locked(), atomic.atomic_write(root / "run/rows/0.npz"),
):
    group.mkdir()
    os.kill(os.getpid(), 9)
"""


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.quick
def test_two_writers_share_no_temporary_file(tmp_path):
    with atomic_write(tmp_path / "out") as first:
        first.write(b"a" * 10_000)
        write_text(tmp_path / "out", "b" * 30_000)
        first.write(b"a" * 10_000)
    assert (tmp_path / "out").read_text() == "a" * 20_000 and files(tmp_path) == ["out"]


@pytest.mark.quick
def test_outputs_have_the_usual_permissions(tmp_path):
    before = os.umask(0o027)
    try:
        write_text(tmp_path / "file", "")
        with atomic_folder(tmp_path / "folder") as folder:
            folder.mkdir()
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("file", "folder")] == [0o640, 0o750]


@pytest.mark.quick
def test_the_next_writer_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    assert python("-c", KILLED, tmp_path).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob("*.partial"))) == 3
    (tmp_path / "run/.notes.partial").touch()
    live = tmp_path / "run/scores.csv"
    with claim_output(live, False), atomic_write(live), RunFolder(tmp_path / "run/inner").locked():
        with atomic_write(tmp_path / "run/inner/x"), RunFolder(tmp_path / "run").locked():
            pass
        for name in ("a.csv", "b.zarr"):
            with claim_output(tmp_path / name, False):
                pass
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert files(tmp_path / "run") == [".notes.partial", "inner/x", "scores.csv"]


@pytest.mark.quick
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_match_is_refused_while_the_first_one_works(tmp_path, overwrite):
    for name, count in (("first", 3), ("second", 5)):
        np.savez(tmp_path / name, templates=np.eye(count))
    working, refused = threading.Event(), threading.Event()

    class Held(Progress):
        def task(self, *arguments):
            working.set()
            refused.wait(60)
            return super().task(*arguments)

    def match(name, **settings):
        file = tmp_path / f"{name}.npz"
        earsweep.match(file, file, top=1, device="cpu", out=tmp_path / "m.csv", **settings)

    first = threading.Thread(target=match, args=["first"], kwargs={"progress": Held()})
    first.start()
    try:
        assert working.wait(60)
        with pytest.raises(EarsweepError, match=r"m\.csv: another earsweep command is writing"):
            match("second", overwrite=overwrite)
    finally:
        refused.set()
        first.join()
    with pytest.raises(EarsweepError, match="exists"):
        match("second")
    assert len(read_csv(tmp_path / "m.csv")) == 3 and files(tmp_path) == ["first.npz", "m.csv", "second.npz"]


def test_every_command_with_one_output_respects_its_lock(own_ears, tmp_path):
    encoder = earsweep.fit(own_ears, out=tmp_path / "encoder", **SMALL_FIT).out
    run = earsweep.sweep(own_ears, model=TinyNet(), size=24, layers="stem", out=tmp_path / "run").out
    commands = {
        "t.npz": lambda out: earsweep.embed(own_ears, encoder=encoder, out=out),
        "t.zarr": lambda out: earsweep.embed(own_ears, encoder=encoder, out=out),
        "s.csv": lambda out: earsweep.scores(run, out=out),
        "s.zarr": lambda out: earsweep.scores(run, out=out),
        "e.onnx": lambda out: earsweep.export(encoder, out=out),
        "sheet.jpg": lambda out: earsweep.inspect(own_ears, sheet=out),
    }
    for name, command in commands.items():
        with claim_output(tmp_path / name, False), pytest.raises(EarsweepError, match="another earsweep"):
            command(tmp_path / name)


@contextmanager
def small_disk():
    """The system refuses to let any file grow past 20 KB."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def swallow(file):
    with suppress(OSError):
        file.write(NOISE.tobytes())


@pytest.mark.quick
@pytest.mark.parametrize(
    "write",
    [
        lambda file: torch.save(torch.from_numpy(NOISE), file),
        lambda file: np.save(file, NOISE),
        lambda file: np.savez(file, NOISE),
        lambda file: Image.fromarray(NOISE).save(file, "JPEG"),
        swallow,
    ],
)
def test_a_full_disk_is_named_whatever_the_library_raises_and_the_old_file_stays(tmp_path, write):
    out = tmp_path / "out"
    out.write_text("old")
    refused = pytest.raises(EarsweepError, match="the disk is full")
    with refused, explained_os_errors(out), small_disk(), atomic_write(out) as file:
        write(file)
    assert out.read_text() == "old" and files(tmp_path) == ["out"]


@pytest.mark.quick
@pytest.mark.parametrize("suffix", ["parquet", "mat", "zarr"])
def test_a_full_disk_keeps_the_old_templates(tmp_path, suffix):
    out = tmp_path / f"t.{suffix}"
    write_templates(out, TemplateFile(np.eye(1), ["a"], ["a"]))
    before = {name: (tmp_path / name).read_bytes() for name in files(tmp_path)}
    with pytest.raises(OSError) as caught, small_disk():
        write_templates(out, TemplateFile(NOISE.view(np.int8), ["a"] * 400, ["a"] * 400))
    assert caught.value.errno == errno.EFBIG
    assert {name: (tmp_path / name).read_bytes() for name in files(tmp_path)} == before


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.quick
@pytest.mark.parametrize("kept", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_while_it_is_written(tmp_path, kept):
    write_text(out := tmp_path / "out", "old")
    out.chmod(kept)
    with atomic_write(out):
        assert [*map(mode, tmp_path.iterdir())] == [kept, kept]
    assert mode(out) == kept


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "before", "after"), [("mkdir", 0o700, 0o700), ("mkdir", 0o775, 0o775), ("touch", 0o640, 0o750)]
)
def test_a_replaced_folder_keeps_its_mode_while_it_is_written(tmp_path, make, before, after):
    getattr(out := tmp_path / "out", make)()
    out.chmod(before)
    with atomic_folder(out) as folder:
        folder.mkdir()
        assert not mode(folder.parent) & ~after
    assert mode(out) == after


@pytest.mark.quick
@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
@pytest.mark.parametrize("name", ["t.npz", "t.zarr"])
def test_every_part_of_a_replaced_output_keeps_its_owner_and_mode(tmp_path, name):
    write_templates(out := tmp_path / name, file := TemplateFile(np.eye(2), [*"ab"], [*"ab"]))
    for path in (out, *out.rglob("*")):
        os.chown(path, 1234, 4321)
        path.chmod(0o770 if path.is_dir() else 0o660)
    write_templates(out, replace(file, columns={"quality": np.float32([1, 2])}))
    for path in (out, *out.rglob("*")):
        assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321)
        assert mode(path) == (0o770 if path.is_dir() else 0o660)


@pytest.mark.quick
def test_a_link_shares_the_lock_of_its_file_and_a_loop_is_an_error(tmp_path):
    (tmp_path / "link").symlink_to("real")
    refused = pytest.raises(EarsweepError, match="another earsweep")
    with claim_output(tmp_path / "real", False), refused, claim_output(tmp_path / "link", False):
        pass
    (tmp_path / "real").symlink_to("link")
    with pytest.raises(OSError, match="symbolic links"):
        write_text(tmp_path / "link", "")


@pytest.mark.quick
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_flock_there_is_still_one_writer_at_a_time(tmp_path, number):
    with mock.patch("fcntl.flock", side_effect=OSError(number, os.strerror(number))):
        for _ in range(2):
            refused = pytest.raises(EarsweepError, match="another earsweep")
            with claim_output(tmp_path / "a", False), refused, claim_output(tmp_path / "a", False):
                pass
    assert not files(tmp_path)


@pytest.mark.quick
def test_formulas_are_escaped_reversibly_and_numbers_are_not(tmp_path):
    plain, escaped = ["-30", "+1.5e-3", "-.5", "'a", "a=b"], ["=1", "-1+1", "-3\n", "@a", "-", "'=1", "''-30"]
    write_csv(tmp_path / "t.csv", ["cell"], ([cell] for cell in plain + escaped))
    assert [line["cell"] for line in read_csv(tmp_path / "t.csv")] == plain + [f"'{c}" for c in escaped]
