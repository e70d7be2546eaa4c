"""Writes that leave either the old file or the whole new one, and locks that allow one writer."""

import csv
import errno
import io
import json
import logging
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

import numpy as np
from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from earsweep.core.errors import EarsweepError, require_regular
from earsweep.core.memory import format_bytes
from earsweep.store.access import Access, copy_access
from earsweep.store.inputs import require_no_input

log = logging.getLogger(__name__)

LOCK = ".lock"
SHARD_RECORD = "_earsweep.json"  # marks a folder of Parquet shards as an output
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)  # the group is the final name
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # the last is NFS's own ENOTSUPP
_FORMULA = re.compile(r"'*[-=+@\t\r]")
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)

_vacated: dict[Path, Access | None] = {}  # the files that `vacated` has removed, by real path


def real_path(path: Path) -> Path:
    """Follow all symbolic links, even to a file that is not there yet."""
    if (real := Path(os.path.realpath(path))).is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
    return real


def _partial_path(path: Path) -> Path:
    """Name a temporary file or folder beside `path` that no other writer uses."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def is_partial(name: str) -> bool:
    """Return whether this is the name of a temporary file or folder of ours."""
    return bool(_PARTIAL.fullmatch(name))


class _ErrorRecordingFile(io.FileIO):
    """A file that remembers why a write failed, since libraries such as torch raise their own error."""

    failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")  # or NumPy and Pillow would bypass `write`

    def sync(self) -> None:
        os.fsync(super().fileno())


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Write to a temporary file beside `path`, then rename it. A failed write raises its `OSError`.

    The caller holds `claim_output` or the folder's lock, which remove a killed writer's temporary files.
    Without `durable` a power cut may corrupt the file. Use that only for files that are checked before reuse.
    A file that is replaced passes its mode and owner on, before anything is written. A link is followed.
    """
    require_no_input(path)
    if path.is_symlink():
        require_regular(path)
    path = real_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_path(path)
    old = Access.of(path) or _vacated.get(path)
    raw = _ErrorRecordingFile(
        partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)
    )
    try:
        if old:
            old.give(partial)
        try:
            with io.BufferedWriter(raw) as file:
                yield file
                if durable:
                    file.flush()
                    raw.sync()
        except Exception:
            if raw.failure is None:
                raise
        if raw.failure:
            raise raw.failure
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def write_arrays(path: Path, /, **arrays: Any) -> None:
    """Write a `.npz`. Unlike `numpy.savez`, this takes any name, even `file`."""
    with atomic_write(path) as file, ZipFile(file, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(values), allow_pickle=False)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read a whole `.npz`, which verifies its checksums. A damaged one raises many kinds of error."""
    require_regular(path)
    with path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
        return dict(saved)


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula. A plain number is none.

    Text that looks escaped already gets one more, so that removing one always gives the text back.
    """
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in chain([header], rows))
    write_text(path, text.getvalue())


def _is_unfinished_shards(path: Path) -> bool:
    require_regular(path / SHARD_RECORD)
    try:
        return json.loads((path / SHARD_RECORD).read_bytes())["complete"] is False
    except (OSError, ValueError, KeyError, TypeError):
        return False


def require_absent(path: Path, overwrite: bool, *suffixes: str) -> None:
    """Raise if an output has the wrong suffix, or would replace what it must not.

    An output is a file, a Zarr group or a folder of shards. An unfinished folder of shards counts as absent.
    """
    if suffixes and path.suffix.lower() not in suffixes:
        raise EarsweepError(f"{path}: expected a name that ends in {' or '.join(suffixes)}.")
    if path.is_dir() and not any((path / name).exists() for name in ("zarr.json", SHARD_RECORD)):
        raise EarsweepError(f"{path}: is a folder of yours. Choose another --out.")
    if (path / "layers").is_dir():
        raise EarsweepError(f"{path}: is a feature store. Choose another --out.")
    require_no_input(path)
    if path.exists() and not overwrite and not _is_unfinished_shards(path):
        raise EarsweepError(f"{path}: exists. Choose another --out, or add --overwrite.")


def _acquire(lock: BaseFileLock, out: Path, wait: bool, hint: str = "") -> BaseFileLock:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        cause = "another earsweep command is writing here"
        if not wait:
            raise EarsweepError(f"{out}: {cause}. Wait, or choose another --out.{hint}") from None
        log.info("%s: %s. Waiting for it.%s", out, cause, hint)
        lock.acquire()
    return lock


@contextmanager
def write_lock(lock_file: Path, out: Path, wait: bool = False) -> Iterator[None]:
    """Lock an output. If it is locked, raise or `wait`. The system releases a dead process's lock.

    On a file system without `flock`, the lock is a second file that names its holder's host and process.
    """
    real_path(lock_file.parent).mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire(FileLock(lock_file, fallback_to_soft=False), out, wait)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        holder = f"{lock_file}.holder"
        hint = f" If it was killed on another machine, delete {holder}."
        lock = _acquire(SoftFileLock(holder), out, wait, hint)
    try:
        yield
    finally:
        with suppress(OSError):  # Zarr warns about a stray file in a group
            lock_file.unlink()
        lock.release()


def _remove(path: Path) -> None:
    with suppress(OSError):  # it may be another user's
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _discard(partial: Path, path: Path) -> None:
    """Remove a temporary file or folder. If it holds the only copy of `path`, put that back first."""
    if (partial / "old").exists() and (partial / "new").is_dir() and not path.exists():
        (partial / "old").rename(path)
    _remove(partial)


def remove_partial_files(folder: Path) -> None:
    """Remove the temporary files below a locked folder, except those of outputs with their own lock."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not os.access(Path(parent, name, LOCK), os.F_OK)]
        for found in filter(None, map(_PARTIAL.fullmatch, names)):
            if not Path(parent, f".{found[1]}{LOCK}").exists():
                _remove(Path(parent, found[0]))


def _partials(real: Path) -> list[Path]:
    """List the temporary files and folders of an output."""
    names = map(_PARTIAL.fullmatch, (left.name for left in real.parent.glob(".*.partial")))
    return [real.with_name(found[0]) for found in names if found and found[1] == real.name]


@contextmanager
def lock_output(path: Path, wait: bool = False) -> Iterator[None]:
    """Lock a file, a Zarr group or a folder of shards, and clean up after a writer that was killed."""
    real = real_path(path)
    with write_lock(real.with_name(f".{real.name}{LOCK}"), path, wait):
        for left in _partials(real):
            _discard(left, real)
        yield


def recover(path: Path) -> None:
    """Clean up after a killed writer of a file that is about to be read, unless another writer is at work."""
    with suppress(EarsweepError, OSError):  # a reader may have no right to write there
        if partials := _partials(real_path(path)):
            is_moved_aside = not path.exists() and any((left / "old").exists() for left in partials)
            with lock_output(path, wait=is_moved_aside):
                pass


@contextmanager
def claim_output(path: Path, overwrite: bool, *suffixes: str) -> Iterator[None]:
    """Lock an output file or Zarr group while it is computed and written. Raise as `require_absent` does."""
    require_absent(path, overwrite, *suffixes)
    with lock_output(path):
        require_absent(path, overwrite)  # another command may have finished just before the lock was taken
        yield


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path` to build a folder at, then rename it to `path`.

    A folder or file that is replaced passes its mode and owner on, and its mode also guards the work. A link
    is followed.
    """
    require_no_input(path)
    path = real_path(path)
    scratch = _partial_path(path)
    old = Access.of(path)
    scratch.mkdir(stat.S_IMODE(old.for_folder().mode) | stat.S_IRWXU if old else 0o777, parents=True)
    try:
        yield scratch / "new"
        copy_access(path, scratch / "new")
        if path.exists():
            path.rename(scratch / "old")
        (scratch / "new").rename(path)
    finally:
        _discard(scratch, path)


def atomic_remove(path: Path) -> None:
    """Remove a file or a folder atomically. The caller holds `lock_output`."""
    path = real_path(path)
    _remove(path.rename(_partial_path(path)))


@contextmanager
def vacated(files: Iterable[Path]) -> Iterator[None]:
    """Remove files, but no link to them. One that is written again in this block keeps its mode and owner."""
    removed = {real: Access.of(real) for real in map(real_path, files) if real.is_file()}
    _vacated.update(removed)
    try:
        for real in removed:
            real.unlink()
        yield
    finally:
        for real in removed:
            _vacated.pop(real, None)


def require_space(folder: Path, needed: int, hint: str = "") -> None:
    """Raise if the folder's disk has fewer than `needed` bytes free."""
    if needed > (free := shutil.disk_usage(folder).free):
        sizes = f"{format_bytes(needed)} more is needed, and {format_bytes(free)} is free"
        raise EarsweepError(f"{folder}: the disk would be full: {sizes}. Free some space. {hint}".strip())
