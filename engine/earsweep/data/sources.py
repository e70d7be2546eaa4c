"""List the images of a folder, an archive or a folder of shards, on disk or behind a URL."""

import logging
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from earsweep.core import limits
from earsweep.core.errors import EarsweepError
from earsweep.data.archives import Location, list_archive, list_shards
from earsweep.data.files import File, Files
from earsweep.data.folders import list_folder
from earsweep.data.layouts import USE_MANIFEST
from earsweep.data.listing import Listing, Parts
from earsweep.data.members import Member, Members
from earsweep.data.remote import RemoteFile, files_below
from earsweep.data.trees import Tree

log = logging.getLogger(__name__)

# Archives beside loose images may hold this many others, or this share, as clutter.
_FEW_IMAGES, _SMALL_SHARE = 5, 0.05


def _remote_file(folder: RemoteFile, problems: dict[str, str], path: str) -> RemoteFile:
    return folder.below(path)._replace(problem=problems.get(path, ""))


def _suits_processes(location: Location) -> bool:
    return isinstance(location, Path) or location.store.suits_processes


def _member_files(location: Location, listing: Listing, members: Members) -> tuple[Listing, Files]:
    return listing, Files(Member._make, members, _suits_processes(location))


def _list_remote(folder: RemoteFile, limit: int) -> tuple[Listing, Sequence[Parts], Callable[[str], File]]:
    tree = Tree("")  # a leaf says why the file is not read
    for path, size in files_below(folder):
        tree.add(path, limits.excess(size, limits.MAX_IMAGE_BYTES) or "")
    listing, leaves, shards = tree.walk(folder.store.url.rstrip("/"), limit)
    problems = {path: problem for path, problem in zip(listing.paths, leaves, strict=True) if problem}
    return listing, shards, partial(_remote_file, folder, problems)


def archive_images(archive: Location, limit: int) -> tuple[Listing, Files]:
    """Return the images of one archive, and their files."""
    return _member_files(archive, *list_archive(archive, limit))


def _stems(images: Listing) -> list[tuple[str, str]]:
    """Return each image's folder name and stem, which unpacking keeps."""
    return [("".join(folder.parts[-1:]), posixpath.splitext(name)[0]) for folder, name in images]


def _require_unpacked(loose: Listing, archives: Sequence[tuple[Parts, Location]], limit: int) -> None:
    """Raise if the archives beside loose images hold a part of the set, which would be left out."""
    stems = set(_stems(loose))
    stems |= {("", stem) for _, stem in stems}
    others = 0
    for parts, archive in archives:
        with suppress(EarsweepError):  # it holds no images, or cannot be read in place
            others += sum(stem not in stems for stem in _stems(list_archive(archive, limit)[0]))
        if others > max(_FEW_IMAGES, _SMALL_SHARE * len(loose)) or others > len(loose):
            found = f"{len(loose):,} loose image(s), such as {loose.paths[0]}"
            cause = f"holds {found}, and other images in archives, such as {'/'.join(parts)}"
            remedy = "Unpack the archives, or move either them or the loose images out of the folder."
            raise EarsweepError(f"{loose.root}: {cause}. {remedy}")


def folder_images(folder: Location, limit: int) -> tuple[Listing, Files]:
    """Return the images below a folder and their files. If it has none, they are those of its archives."""
    shards: Sequence[Parts]
    locate: Callable[[str], File]
    below: Callable[[str], Location]
    if isinstance(folder, Path):
        listing, shards = list_folder(folder, limit)
        locate = below = folder.joinpath
    else:
        listing, shards, locate = _list_remote(folder, limit)
        below = folder.below
    located = [(parts, below("/".join(parts))) for parts in shards]
    if listing:
        if shards:
            _require_unpacked(listing, located, limit)
            text = "%s: holds loose images, so its archives (%d, such as %s) are passed over."
            log.warning(text, listing.root, len(shards), "/".join(shards[0]))
        return listing, Files(locate, listing.paths, _suits_processes(folder))
    if not shards:
        remedy = USE_MANIFEST if isinstance(folder, Path) else "Check the URL."
        raise EarsweepError(f"{listing.root}: holds no images, such as .jpg or .png. {remedy}")
    return _member_files(folder, *list_shards(listing.root, located, limit))
