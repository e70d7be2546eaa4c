"""Where a set's image files lie, and how their bytes are read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from earsweep.core.limits import MAX_IMAGE_BYTES, size_error
from earsweep.data.members import Member, Members, read_members
from earsweep.data.remote import RemoteFile, fetch
from earsweep.store.fingerprint import bytes_fingerprint

File = Path | Member | RemoteFile

FETCHED_AT_ONCE = 64  # files


class Content(NamedTuple):
    """A file that has been read."""

    name: str  # it ends in the file's suffix
    data: bytes
    problem: str = ""  # why it could not be read

    @property
    def digest(self) -> str:
        """The digest of the bytes, or "" if the file could not be read."""
        return "" if self.problem else bytes_fingerprint(self.data)


@dataclass(frozen=True)
class Files(Sequence[File]):
    """A set's files. Each is made on demand from a small entry, since millions would take gigabytes."""

    locate: Callable[[Any], File]  # picklable
    entries: Sequence[Any]
    suits_processes: bool = True  # whether another process can read them

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, entries=self.entries[index])
        return self.locate(self.entries[index])


def take_files(files: Sequence[File], rows: Iterable[int]) -> Sequence[File]:
    """Return the files in these rows, in a form that is quick to send to another process."""
    if isinstance(files, Files):
        entries = files.entries
        if isinstance(entries, Members):
            return replace(files, entries=entries.take(list(rows)))
        return replace(files, entries=[entries[row] for row in rows])
    return [files[row] for row in rows]


def _read_path(file: Path) -> Content:
    try:
        problem = size_error(file, MAX_IMAGE_BYTES)
        return Content(file.name, b"", problem) if problem else Content(file.name, file.read_bytes())
    except (OSError, ValueError) as error:
        return Content(file.name, b"", getattr(error, "strerror", None) or str(error))


def _read_remote(files: Sequence[RemoteFile]) -> Iterator[Content]:
    fetched = iter(fetch([(file, None) for file in files if not file.problem]))
    return (Content(file.name, b"" if file.problem else next(fetched), file.problem) for file in files)


def _holder(file: File) -> object:
    """Return the archive or the store that holds a file, or None for a file on disk."""
    return None if isinstance(file, Path) else file.archive if isinstance(file, Member) else file.store


def read_files(files: Sequence[File]) -> Iterator[Content]:
    """Read each of the files once, in order. If a file is at fault, its content says why.

    An archive or a URL that cannot be reached is an `EarsweepError`.
    """
    for holder, group in groupby(files, _holder):
        while same := list[Any](islice(group, FETCHED_AT_ONCE)):
            if holder is None:
                yield from map(_read_path, same)
            elif isinstance(same[0], Member):
                for member, read in zip(same, read_members(same), strict=True):
                    yield Content(member.name, *read)
            else:
                yield from _read_remote(same)


def read_file(file: File) -> Content:
    """Read one file, as `read_files` does."""
    [content] = read_files([file])
    return content


def file_digests(files: Sequence[File]) -> list[str]:
    return [content.digest for content in read_files(files)]
