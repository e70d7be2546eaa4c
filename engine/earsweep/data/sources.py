"""List the images of a folder, an archive or a folder of shards, on disk or behind a URL."""

import logging
from collections.abc import Callable, Sequence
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
    if listing:
        if shards:
            text = "%s: holds loose images, so its archives (%d, such as %s) are passed over."
            log.warning(text, listing.root, len(shards), "/".join(shards[0]))
        return listing, Files(locate, listing.paths, _suits_processes(folder))
    if not shards:
        remedy = USE_MANIFEST if isinstance(folder, Path) else "Check the URL."
        raise EarsweepError(f"{listing.root}: holds no images, such as .jpg or .png. {remedy}")
    located = [(parts, below("/".join(parts))) for parts in shards]
    return _member_files(folder, *list_shards(listing.root, located, limit))
