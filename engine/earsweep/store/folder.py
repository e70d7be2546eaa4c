"""An output folder: one writer at a time, a format version, and the settings that made it."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock, Timeout

from earsweep.core.errors import EarsweepError
from earsweep.store.atomic import write_csv, write_json

Record = dict[str, Any]

REPORT = ("report.html", "figures", "tables")


def require_readable(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise EarsweepError(
            f"{path}: written in format version {version}, and this release reads up to {newest}. "
            f"Upgrade earsweep."
        )


class OutputFolder:
    """Base of every folder that a command writes.

    The marker file holds a record. Its `identity` is everything that the results depend on: a command
    with the same identity resumes, and any other is refused. It is `None` while the folder is cleared.
    """

    format: ClassVar[str]
    version: ClassVar[int]
    marker: ClassVar[str]
    contents: ClassVar[tuple[str, ...]]  # all that `--overwrite` may remove, beside the marker

    def __init__(self, path: Path) -> None:
        self.path = path

    def _wrap(self, record: Record) -> Record:
        """The marker file's JSON for a record."""
        return record

    def _unwrap(self, stored: Record) -> Record:
        return stored

    def _marked(self) -> tuple[str, int, Record] | None:
        """The format, the version and the record in the marker file, if it is sound."""
        try:
            record = self._unwrap(json.loads((self.path / self.marker).read_bytes()))
            return str(record["format"]), int(record["format_version"]), record
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None

    def find_record(self) -> Record | None:
        """The record, or None if there is no sound marker of this format."""
        if (marked := self._marked()) is None or marked[0] != self.format:
            return None
        require_readable(self.path, marked[1], self.version)
        return marked[2]

    def record(self) -> Record:
        record = self.find_record()
        if record is None or record.get("identity") is None:
            raise EarsweepError(
                f"{self.path}: not an {self.format}, or its {self.marker} is damaged. "
                "Check the path, or make it again with --overwrite."
            )
        return record

    def update(self, **entries: Any) -> None:
        self._write(self.record() | entries)

    def _write(self, entries: Record) -> None:
        record = {"format": self.format, "format_version": self.version} | entries
        write_json(self.path / self.marker, self._wrap(record))

    def resumes(self, identity: Record, overwrite: bool) -> bool:
        """Whether the folder holds work to continue. Raises if it holds other work. Writes nothing.

        Only the keys given are compared, so a job can ask before it knows the whole identity.
        """
        if self.path.exists() and not self.path.is_dir():
            raise EarsweepError(f"{self.path}: is a file, and --out must be a folder. Choose another --out.")
        folders = [name for name in self.contents if (self.path / name).is_dir()]
        if folders and not (self.path / self.marker).exists():  # not even --overwrite may take those
            raise EarsweepError(f"{self.path}: holds a folder `{folders[0]}` of yours. Choose another --out.")
        if (marked := self._marked()) and marked[0] != self.format:  # it may be this command's own input
            raise EarsweepError(
                f"{self.path}: holds an {marked[0]}, not an {self.format}. Choose another --out."
            )
        if overwrite:
            return False
        remedy = "Choose another --out, or add --overwrite to start afresh."
        record = self.find_record()
        if record is None:
            if taken := [name for name in (self.marker, *self.contents) if (self.path / name).exists()]:
                raise EarsweepError(f"{self.path}: holds {taken[0]} but is no sound {self.format}. {remedy}")
            return False
        if record.get("identity") is None:
            return False
        if changes := self.changes(identity):
            raise EarsweepError(
                f"{self.path}: made with other settings or inputs ({'; '.join(changes)}). {remedy}"
            )
        return True

    def changes(self, identity: Record) -> list[str]:
        """How the keys given differ from those that made the folder, in words."""
        before, now = self.record()["identity"], json.loads(json.dumps(identity))
        return [_change(key, before.get(key), now[key]) for key in now if before.get(key) != now[key]]

    def relative(self, path: Path) -> str:
        """`path` as seen from this folder, so that the two can move together."""
        return os.path.relpath(path.resolve(), self.path.resolve())

    def earlier(self, identity: Record, overwrite: bool) -> Record:
        """The record of the work that this command continues; empty if it starts afresh."""
        return self.record() if self.resumes(identity, overwrite) else {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so a killed run leaves none."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise EarsweepError(
                f"{self.path}: another earsweep command is writing here. Wait, or choose another --out."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # Zarr warns about a stray file in a group
                Path(lock.lock_file).unlink()
            lock.release()

    @contextmanager
    def claim(self, identity: Record, overwrite: bool) -> Iterator[None]:
        """Hold the folder for writing, cleared unless it resumes."""
        with self.locked():
            if not self.resumes(identity, overwrite):
                self._write((self.find_record() or {}) | {"identity": None, "complete": False})
                self._clear()
                self._write({"identity": identity, "complete": False})
            yield

    def _clear(self) -> None:
        for path in (self.path / name for name in self.contents):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def save_list(self, name: str, entries: Sequence[tuple[str, str]]) -> None:
        """Write `skipped.csv` or `fallbacks.csv`."""
        write_csv(self.path / f"{name}.csv", ("path", "reason"), entries)


def _change(key: str, before: object, now: object) -> str:
    if key.endswith("_fingerprint"):
        return f"the {key.removesuffix('_fingerprint').replace('_', ' ')} changed"
    if isinstance(before, list) and isinstance(now, list) and len(before) + len(now) > 10:
        odd = [name for name in (*now, *before) if (name in now) != (name in before)]
        return f"{key} differ in {', '.join(map(str, odd[:3])) or 'order'}{', ...' * (len(odd) > 3)}"
    return f"{key} was {before}, now {now}"
