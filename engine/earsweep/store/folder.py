"""An output folder: one writer at a time, a format version, and the settings that made it."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any, ClassVar

from earsweep.core.errors import EarsweepError, require_regular
from earsweep.store.atomic import LOCK, remove_partial_files, vacated, write_csv, write_json, write_lock
from earsweep.store.identity import OPTIONAL_KEYS
from earsweep.store.inputs import require_no_input
from earsweep.store.rows import Group

Record = dict[str, Any]

REPORT = ("report.html", "pictures.html", "figures", "tables")
_RESUMED = re.compile(r"[0-9a-f]{5,}\.(npz|unfinished)|zarr\.json")  # rows, parts and Zarr groups


def require_readable(path: Path, version: int, newest: int) -> None:
    """Raise if a stored format version is newer than this release can read."""
    if version > newest:
        cause = f"written in format version {version}, and this release reads up to {newest}"
        raise EarsweepError(f"{path}: {cause}. Upgrade earsweep.")


class OutputFolder:
    """Base of every folder that a command writes.

    The marker file holds a record. Its `identity` is everything that the results depend on: a command
    with the same identity resumes, and any other is refused. It is `None` while the folder is cleared.
    """

    format: ClassVar[str]
    version: ClassVar[int] = 1  # a subclass overrides it when its own format changes
    marker: ClassVar[str] = "run.json"
    contents: ClassVar[tuple[str, ...]]  # everything that `--overwrite` may remove, besides the marker

    def __init__(self, path: Path) -> None:
        self.path = path

    def _wrap(self, record: Record) -> Record:
        """Return the marker file's JSON for a record."""
        return record

    def _unwrap(self, stored: Record) -> Record:
        return stored

    def migrated(self, record: Record) -> Record:
        """Return a stored record in the current layout. It is the only place that knows of older ones.

        It gets every record that is read: current ones, unfinished ones, and those whose `identity` is None.
        """
        return record

    def _read_marker(self) -> Record | None:
        """Return the marker file's record, of whatever format, or None if it is not valid."""
        require_regular(self.path / self.marker)
        try:
            record = self._unwrap(json.loads((self.path / self.marker).read_bytes()))
            return record | {"format": str(record["format"]), "format_version": int(record["format_version"])}
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None

    def find_record(self) -> Record | None:
        """Return the record, or None if there is no valid marker of this format."""
        if (stored := self._read_marker()) is None or stored["format"] != self.format:
            return None
        require_readable(self.path, stored["format_version"], self.version)
        return self.migrated(stored)

    def record(self) -> Record:
        """Return the record. Raise if it is missing or damaged."""
        record = self.find_record()
        if record is None or record.get("identity") is None:
            cause = f"not an {self.format}, or its {self.marker} is damaged"
            raise EarsweepError(f"{self.path}: {cause}. Check the path, or make it again with --overwrite.")
        return record

    def update(self, **entries: Any) -> None:
        """Add or replace entries of the record."""
        self._write(self.record() | entries)

    def _write(self, entries: Record) -> None:
        record = {"format": self.format, "format_version": self.version} | entries
        write_json(self.path / self.marker, self._wrap(record))

    def resumes(self, identity: Record, overwrite: bool) -> bool:
        """Return whether the folder has work to resume. Raise if it has other work. Nothing is written.

        Only the keys given are compared, so a job can ask before it knows the whole identity.
        """
        if self.path.exists() and not self.path.is_dir():
            raise EarsweepError(f"{self.path}: is a file, and --out must be a folder. Choose another --out.")
        folders = [name for name in self.contents if (self.path / name).is_dir()]
        if folders and not (self.path / self.marker).exists():  # not even --overwrite may remove those
            raise EarsweepError(f"{self.path}: holds a folder `{folders[0]}` of yours. Choose another --out.")
        stored = self._read_marker()
        if stored and stored["format"] != self.format:  # it may be this command's own input
            cause = f"holds an {stored['format']}, not an {self.format}"
            raise EarsweepError(f"{self.path}: {cause}. Choose another --out.")
        if overwrite:
            self._require_no_inputs()
            return False
        remedy = "Choose another --out, or add --overwrite to start afresh."
        record = self.find_record()
        found = [name for name in (self.marker, *self.contents) if (self.path / name).exists()]
        if record is None and found:
            raise EarsweepError(f"{self.path}: holds {found[0]} but is not a valid {self.format}. {remedy}")
        if record is None or record.get("identity") is None:
            return False
        if changes := "; ".join(self.changes(identity)):
            raise EarsweepError(f"{self.path}: made with other settings or inputs ({changes}). {remedy}")
        return True

    def changes(self, identity: Record) -> list[str]:
        """Describe each key of `identity` that differs from the stored identity."""
        before = self.record()["identity"]
        now = dict.fromkeys(OPTIONAL_KEYS) | json.loads(json.dumps(identity))
        return [_change(key, before.get(key), now[key]) for key in now if before.get(key) != now[key]]

    def relative(self, path: Path) -> str:
        """Return `path` relative to this folder, so that the two can be moved together."""
        return os.path.relpath(path.resolve(), self.path.resolve())

    def resumed_record(self, identity: Record, overwrite: bool) -> Record:
        """Return the record of the work that this command resumes, or {} if it starts from scratch."""
        return self.record() if self.resumes(identity, overwrite) else {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder, and remove the temporary files of a writer that was killed."""
        was_killed = (self.path / LOCK).exists()  # any other writer removes its lock file
        with write_lock(self.path / LOCK, self.path):
            if was_killed:
                remove_partial_files(self.path)
            yield

    @contextmanager
    def claim(self, identity: Record, overwrite: bool) -> Iterator[None]:
        """Lock the folder for writing, and clear it unless its work can be resumed."""
        with self.locked(), ExitStack() as stack:
            if not self.resumes(identity, overwrite):
                self._require_no_inputs()
                self._write((self.find_record() or {}) | {"identity": None, "complete": False})
                self._clear(stack)
                self._write({"identity": identity, "complete": False})
            yield

    def has_own_groups(self) -> bool:
        """Return whether `groups.csv` is one of `--by`. A user's labels may well have that name."""
        if not (file := self.path / "groups.csv").is_file():
            return False
        with file.open("rb") as stream:
            return stream.read(100).startswith(b"column,group,genuine,")

    def own_paths(self) -> list[Path]:
        """List the files and folders that `--overwrite` removes, besides the marker."""
        return [self.path / name for name in (*self.contents, *["groups.csv"] * self.has_own_groups())]

    def _require_no_inputs(self) -> None:
        for path in self.own_paths():
            require_no_input(path)
            for file in _own_files(path) if path.is_dir() else ():
                require_no_input(file)

    def _clear(self, stack: ExitStack) -> None:
        """Remove the earlier work. Links stay, and until `stack` closes so do the files' modes and owners."""
        paths = self.own_paths()
        folders = [path for path in paths if path.is_dir()]
        for folder in folders:
            is_group = (folder / "zarr.json").exists()
            for member in folder.iterdir() if is_group or not folder.is_symlink() else ():
                if member.is_dir() and not member.is_symlink():
                    shutil.rmtree(member)
                elif is_group and member.is_symlink():
                    member.unlink()
        stack.enter_context(vacated([*paths, *(file for folder in folders for file in _own_files(folder))]))

    def save_lines(self, name: str, kind: type[Any], lines: Iterable[Any]) -> None:
        """Write instances of the dataclass `kind` to `name.csv`."""
        write_csv(self.path / f"{name}.csv", [entry.name for entry in fields(kind)], map(astuple, lines))

    def save_groups(self, groups: Sequence[Group]) -> None:
        """Write `groups.csv`. Raise if the folder has another file of that name, such as a user's labels."""
        if (file := self.path / "groups.csv").exists() and not self.has_own_groups():
            raise EarsweepError(f"{file}: is a file of yours, and --by writes one of that name. Move it.")
        self.save_lines("groups", Group, groups)

    def save_list(self, name: str, entries: Sequence[tuple[str, str]]) -> None:
        """Write `skipped.csv` or `fallbacks.csv`."""
        write_csv(self.path / f"{name}.csv", ("path", "reason"), entries)


def _own_files(folder: Path) -> list[Path]:
    """List what to remove of an output's subfolder. Behind a link may lie the user's own files."""
    return [
        file
        for file in folder.iterdir()
        if _RESUMED.fullmatch(file.name) or not (folder.is_symlink() or file.is_symlink())
    ]


def _change(key: str, before: object, now: object) -> str:
    if key.endswith("_fingerprint"):
        return f"the {key.removesuffix('_fingerprint').replace('_', ' ')} changed"
    if isinstance(before, list) and isinstance(now, list) and len(before) + len(now) > 10:
        differing = [name for name in (*now, *before) if (name in now) != (name in before)]
        shown = ", ".join(map(str, differing[:3])) or "order"
        return f"{key} differ in {shown}{', ...' if len(differing) > 3 else ''}"
    return f"{key} was {before}, now {now}"
