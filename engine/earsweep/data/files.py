"""Where a set's image files lie, and how their bytes are read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from earsweep.core.limits import MAX_IMAGE_BYTES, size_error
from earsweep.store.fingerprint import bytes_fingerprint

File = Path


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
        return replace(files, entries=[entries[row] for row in rows])
    return [files[row] for row in rows]


def read_file(file: File) -> Content:
    """Read one file. If that fails, the content says why."""
    try:
        problem = size_error(file, MAX_IMAGE_BYTES)
        return Content(file.name, b"", problem) if problem else Content(file.name, file.read_bytes())
    except (OSError, ValueError) as error:
        return Content(file.name, b"", getattr(error, "strerror", None) or str(error))


def read_files(files: Sequence[File]) -> Iterator[Content]:
    """Read each of the files once, in order."""
    return map(read_file, files)


def file_digests(files: Sequence[File]) -> list[str]:
    return [content.digest for content in read_files(files)]
