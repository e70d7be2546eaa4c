"""A file inside a tar or a zip: where its bytes lie, and how they are read without the archive's index."""

import io
import os
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from earsweep.core.errors import EarsweepError, first_line, require_regular
from earsweep.data.remote import RemoteFile, fetch, open_remote

NOT_ZIPPED = -1  # the `method` of a tar's member
MERGED_GAP = 2**16  # bytes between two members that cost less than a request of their own
MERGED_BYTES = 2**23  # of one request, so that several run at once

LOCAL_HEADER = struct.Struct("<4s22xHH")  # a zip's: the signature, and the lengths of the name and the extra


class Archive(NamedTuple):
    """An archive as it was when it was listed."""

    location: Path | RemoteFile
    version: tuple[Any, ...]  # it starts with the size

    @classmethod
    def at(cls, location: Path | RemoteFile) -> "Archive":
        if isinstance(location, RemoteFile):
            return cls(location, location.version())
        require_regular(location)
        with _explained(location):
            return cls(location.absolute(), _version(location.stat()))

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        if isinstance(self.location, RemoteFile):
            yield open_remote(self.location, self.version[0])
            return
        with _explained(self.location), self.location.open("rb") as file:
            self.require_version(_version(os.fstat(file.fileno())))
            yield file

    def require_version(self, version: tuple[Any, ...]) -> None:
        """Raise if the archive has been replaced, since its members would now lie elsewhere."""
        if version != self.version:
            raise EarsweepError(f"{self.location}: changed while it was read. Run the same command again.")


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@contextmanager
def _explained(location: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot be read ({error.strerror or first_line(error)})"
        remedy = "Check the path and its permissions. Finished work is kept: run the same command again."
        raise EarsweepError(f"{location}: {cause}. {remedy}") from error


class Extent(NamedTuple):
    """Where a member lies in its archive."""

    offset: int = 0  # of the data in a tar, and of the local header in a zip
    length: int = 0  # bytes to read from there
    size: int = 0  # bytes when it is unpacked
    packed: int = 0  # bytes of compressed data
    crc: int = 0
    method: int = NOT_ZIPPED


EXTENT = np.dtype(list(zip(Extent._fields, ("i8", "i8", "i8", "i8", "u4", "i4"), strict=True)))


class Member(NamedTuple):
    """A file in an archive."""

    archive: Archive
    name: str  # it ends in the file's suffix
    extent: Extent
    problem: str = ""  # why it must not be read


@dataclass(frozen=True, eq=False)
class Members(Sequence[Member]):
    """Members in columns, which take 64 bytes for each beside its name."""

    archives: list[Archive]
    names: list[str]
    extents: np.ndarray  # [N] EXTENT
    problems: list[str]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return self.take(range(len(self))[row])
        return Member(
            self.archives[row], self.names[row], Extent(*self.extents[row].item()), self.problems[row]
        )

    def take(self, rows: Sequence[int]) -> "Members":
        archives, names, problems = self.archives, self.names, self.problems
        return Members(
            [archives[row] for row in rows],
            [names[row] for row in rows],
            self.extents[np.asarray(rows, np.int64)],
            [problems[row] for row in rows],
        )


def unpack(extent: Extent, stored: bytes) -> tuple[bytes, str]:
    """Turn the bytes of an extent into the member's. Return them, and why that failed or ""."""
    if extent.method == NOT_ZIPPED:
        return stored, ""
    info = zipfile.ZipInfo("it")
    info.compress_type, info.CRC = extent.method, extent.crc
    info.compress_size, info.file_size = extent.packed, extent.size
    try:
        signature, *lengths = LOCAL_HEADER.unpack_from(stored)
        if signature != b"PK\3\4":
            return b"", "damaged in its archive: it has no header"
        stream = io.BytesIO(stored)
        stream.seek(LOCAL_HEADER.size + sum(lengths))
        return zipfile.ZipExtFile(stream, "r", info).read(extent.size + 1), ""
    except NotImplementedError:
        return b"", f"compressed by zip's method {extent.method}, which is not read; pack it with deflate"
    except MemoryError:
        raise
    except Exception as error:  # each method's library has its own
        cause = "its checksum is wrong" if isinstance(error, zipfile.BadZipFile) else first_line(error)
        return b"", f"damaged in its archive: {cause}"


def _fetched(file: RemoteFile, extents: Sequence[Extent]) -> Iterator[bytes]:
    """Fetch extents concurrently, and those that lie close together in one request."""
    spans: list[range] = []
    numbers = {}
    for extent in sorted({extent for extent in extents if extent.length}):
        start, stop = extent.offset, extent.offset + extent.length
        if spans and start - spans[-1].stop <= MERGED_GAP and stop - spans[-1].start <= MERGED_BYTES:
            spans[-1] = range(spans[-1].start, max(stop, spans[-1].stop))
        else:
            spans.append(range(start, stop))
        numbers[extent] = len(spans) - 1
    blocks = fetch([(file, span) for span in spans])
    for extent in extents:
        start = extent.offset - spans[numbers[extent]].start if extent.length else 0
        yield blocks[numbers[extent]][start : start + extent.length] if extent.length else b""


def read_members(members: Sequence[Member]) -> Iterator[tuple[bytes, str]]:
    """Read members of one archive. Yield the bytes of each, and why it is unusable or ""."""
    archive = members[0].archive
    if isinstance(archive.location, RemoteFile):
        blocks = list(_fetched(archive.location, [member.extent for member in members]))
        archive.require_version(archive.location.version())
        for member, stored in zip(members, blocks, strict=True):
            yield (b"", member.problem) if member.problem else unpack(member.extent, stored)
        return
    with archive.opened() as file:
        for member in members:
            file.seek(member.extent.offset)
            if len(stored := file.read(member.extent.length)) < member.extent.length:
                archive.require_version(())
            yield (b"", member.problem) if member.problem else unpack(member.extent, stored)
