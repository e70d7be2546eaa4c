"""Writes that leave either the old file or the whole new one, and locks that allow one writer."""

import csv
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

import numpy as np
from filelock import FileLock, Timeout

from earsweep.core.errors import EarsweepError, require_regular
from earsweep.core.memory import format_bytes

log = logging.getLogger(__name__)

LOCK = ".lock"
SHARD_RECORD = "_earsweep.json"  # marks a folder of Parquet shards as an output
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)  # the group is the final name


def _partial_path(path: Path) -> Path:
    """Name a temporary file or folder beside `path` that no other writer uses."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def is_partial(name: str) -> bool:
    """Return whether this is the name of a temporary file or folder of ours."""
    return bool(_PARTIAL.fullmatch(name))


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def _folder_mode(old: os.stat_result) -> int:
    """Give the mode of a folder that replaces `old`. Whoever could read a file may enter its successor."""
    mode = stat.S_IMODE(old.st_mode)
    return mode if stat.S_ISDIR(old.st_mode) else mode | (mode & 0o444) >> 2 | stat.S_IRWXU


def _set_access(path: Path, mode: int, group: int) -> None:
    with suppress(OSError, AttributeError):  # the user may not be in that group, and Windows has none
        os.chown(path, -1, group)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


class _WatchedFile(io.FileIO):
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
    A file that is replaced passes its mode and group on, before anything is written.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_path(path)
    old = _status(path)
    raw = _WatchedFile(
        partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)
    )
    try:
        if old:
            _set_access(partial, stat.S_IMODE(old.st_mode), old.st_gid)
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
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read a whole `.npz`, which verifies its checksums. A damaged one raises many kinds of error."""
    require_regular(path)
    with path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
        return dict(saved)


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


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
    if path.exists() and not overwrite and not _is_unfinished_shards(path):
        raise EarsweepError(f"{path}: exists. Choose another --out, or add --overwrite.")


@contextmanager
def write_lock(lock_file: Path, out: Path, wait: bool = False) -> Iterator[None]:
    """Lock an output. If it is locked, raise or `wait`. The system releases a dead process's lock."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        cause = "another earsweep command is writing here"
        if not wait:
            raise EarsweepError(f"{out}: {cause}. Wait, or choose another --out.") from None
        log.info("%s: %s. Waiting for it.", out, cause)
        lock.acquire()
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


@contextmanager
def lock_output(path: Path, wait: bool = False) -> Iterator[None]:
    """Lock a file, a Zarr group or a folder of shards, and clean up after a writer that was killed."""
    with write_lock(path.with_name(f".{path.name}{LOCK}"), path, wait):
        for left in path.parent.glob(".*.partial"):
            if (found := _PARTIAL.fullmatch(left.name)) and found[1] == path.name:
                _discard(left, path)
        yield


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

    A folder or file that is replaced passes its mode and group on, and its mode also guards the work.
    """
    scratch = _partial_path(path)
    old = _status(path)
    scratch.mkdir(_folder_mode(old) | stat.S_IRWXU if old else 0o777, parents=True)
    try:
        yield scratch / "new"
        if old:
            _set_access(scratch / "new", _folder_mode(old), old.st_gid)
        if path.exists():
            path.rename(scratch / "old")
        (scratch / "new").rename(path)
    finally:
        _discard(scratch, path)


def atomic_remove(path: Path) -> None:
    """Remove a file or a folder at one stroke. The caller holds `lock_output`."""
    _remove(path.rename(_partial_path(path)))


def require_space(folder: Path, needed: int, hint: str = "") -> None:
    """Raise if the folder's disk has fewer than `needed` bytes free."""
    if needed > (free := shutil.disk_usage(folder).free):
        sizes = f"{format_bytes(needed)} more is needed, and {format_bytes(free)} is free"
        raise EarsweepError(f"{folder}: the disk would be full: {sizes}. Free some space. {hint}".strip())
