"""List the images in a tar or a zip. A damaged archive is an error, never a shorter list."""

import stat
import struct
import tarfile
import zipfile
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from earsweep.core import limits
from earsweep.core.errors import EarsweepError, first_line
from earsweep.core.parallel import available_cores, map_ahead
from earsweep.data.listing import Listing, Parts, list_images
from earsweep.data.members import EXTENT, LOCAL_HEADER, Archive, Extent, Members, unpack
from earsweep.data.remote import RemoteFile
from earsweep.data.suffixes import COMPRESSED_TARS
from earsweep.data.trees import Link, Tree

Location = Path | RemoteFile

MIN_SHARDS_FOR_PROCESSES = 8
REMOTE_LISTERS = 8  # threads, which mostly wait

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and zstd
_ENCRYPTED, _UTF8 = 0x1, 0x800  # bits of a zip member's flags
_LONGEST_HEADER = LOCAL_HEADER.size + 2 * 0xFFFF
_LONGEST_LINK = 4096  # bytes


def _damaged(location: Location, cause: str) -> EarsweepError:
    return EarsweepError(f"{location}: is damaged or incomplete ({cause}). Copy it or pack it again.")


def _compressed(location: Location) -> EarsweepError:
    remedy = "Decompress it to a plain .tar, as gunzip does, or unpack it."
    return EarsweepError(f"{location}: is a compressed tar, which cannot be read in place. {remedy}")


def _within_limit(extent: Extent) -> Extent | str:
    """Return the extent, or why its member is not read."""
    return limits.excess(max(extent.size, extent.packed), limits.MAX_IMAGE_BYTES) or extent


def _add_tar(tree: Tree, file: BinaryIO, location: Location) -> None:
    end = 0
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                if member.size < 0 or tar.offset <= end:
                    raise tarfile.ReadError("a size is negative")
                end = tar.offset
                if member.issym():
                    tree.add(member.name, Link(member.linkname))
                elif member.islnk():
                    tree.add_hard_link(member.name, member.linkname)
                elif member.issparse():
                    tree.add(member.name, "stored as a sparse file; pack it without --sparse")
                elif member.isreg():
                    tree.add(member.name, _within_limit(Extent(member.offset_data, member.size, member.size)))
                elif not member.isdir():
                    tree.add(member.name, "not a regular file")
    except (tarfile.TarError, ValueError, OverflowError) as error:
        file.seek(0)
        if not end and file.read(8).startswith(_COMPRESSED):
            raise _compressed(location) from error
        raise _damaged(location, first_line(error)) from error
    # tarfile takes a missing or a damaged header for the end. The true end is zeros, and nothing else.
    file.seek(end)
    zeros = 0
    while block := file.read(2**20):
        if block.count(0) < len(block):
            raise _damaged(location, f"what follows byte {end:,} is neither a member nor the end marker")
        zeros += len(block)
    if zeros < tarfile.BLOCKSIZE:
        raise _damaged(location, "it has no end marker")


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Return a member's path. Many packers write UTF-8 without saying so, and some write backslashes."""
    name = info.filename.replace("\\", "/")
    if not info.flag_bits & _UTF8:
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


def _add_zip(tree: Tree, file: BinaryIO, location: Location) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            infos, index_start = archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error) as error:
        raise _damaged(location, first_line(error)) from error
    # A wrong length in the index makes one entry swallow the next ones.
    if any(
        not 0 <= info.header_offset < index_start
        or "PK\1\2" in info.orig_filename
        or b"PK\1\2" in info.comment + info.extra
        for info in infos
    ):
        raise _damaged(location, "its index is wrong")
    # Only a local header tells its own length, so a member is read up to the next one.
    ends = dict(pairwise([*sorted({info.header_offset for info in infos}), index_start]))
    for info in infos:
        if (name := _zip_name(info)).endswith("/"):
            continue
        offset, packed = info.header_offset, info.compress_size
        length = min(ends[offset] - offset, _LONGEST_HEADER + packed)
        extent = Extent(offset, length, info.file_size, packed, info.CRC, info.compress_type)
        if info.flag_bits & _ENCRYPTED:
            tree.add(name, "encrypted; pack it without a password")
        elif stat.S_ISLNK(info.external_attr >> 16) and max(extent.size, packed) <= _LONGEST_LINK:
            file.seek(offset)
            target, problem = unpack(extent, file.read(length))
            tree.add(name, problem or Link(target.decode(errors="surrogateescape")))
        else:
            tree.add(name, _within_limit(extent))


def list_archive(location: Location, limit: int) -> tuple[Listing, Members]:
    """Return an archive's images in a folder's order, and where each lies."""
    name = location.name.lower()
    if name.endswith(COMPRESSED_TARS):
        raise _compressed(location)
    archive = Archive.at(location)
    tree = Tree()
    with archive.opened() as file:
        (_add_zip if name.endswith(".zip") else _add_tar)(tree, file, location)
    root = location if isinstance(location, Path) else str(location)
    try:
        listing, entries, _ = list_images(root, [], tree.read_folder, limit)
    except RecursionError as error:
        raise _damaged(location, "its folders nest too deeply") from error
    if not listing:
        remedy = "Give an archive of images, or take this one out of its folder."
        raise EarsweepError(f"{location}: holds no images, such as .jpg or .png. {remedy}")
    extents = np.array([Extent() if isinstance(entry, str) else entry for entry in entries], EXTENT)
    problems = [entry if isinstance(entry, str) else "" for entry in entries]
    return listing, Members([archive] * len(listing), listing.paths, extents, problems)


def list_shards(
    root: Path | str, shards: Sequence[tuple[Parts, Location]], limit: int
) -> tuple[Listing, Members]:
    """List archives in parallel, as one set. Each is given with its path below `root`."""
    locations = [location for _, location in shards]
    is_local = isinstance(root, Path)
    workers = available_cores() if is_local else REMOTE_LISTERS
    in_processes = is_local and len(shards) >= MIN_SHARDS_FOR_PROCESSES
    listing = Listing(root)
    archives, extents, problems = [], [], []
    with closing(map_ahead(partial(list_archive, limit=limit), locations, workers, in_processes)) as found:
        for (parts, _), (inner, members) in zip(shards, found, strict=True):
            for folder in inner.folders:
                listing.add((*parts, *folder.parts), inner.names(folder))
            listing.require_within(limit)
            archives += members.archives
            extents.append(members.extents.copy())  # the original holds a process's whole result in memory
            problems += members.problems
    return listing, Members(archives, listing.paths, np.concatenate(extents), problems)
