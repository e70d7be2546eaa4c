"""List the images of a folder, an archive or a folder of shards, on disk or behind a URL."""

import logging
import os
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from earsweep.core import limits
from earsweep.core.errors import EarsweepError
from earsweep.data.archives import Location, list_archive, list_shards
from earsweep.data.files import Files
from earsweep.data.layouts import USE_MANIFEST
from earsweep.data.listing import Listing, Parts, list_images
from earsweep.data.members import Member
from earsweep.data.remote import RemoteFile, files_below
from earsweep.data.trees import Tree

log = logging.getLogger(__name__)

# Archives beside loose images may hold this many others, or this share, as clutter.
_FEW_IMAGES, _SMALL_SHARE = 5, 0.05


def _remote_file(folder: RemoteFile, problems: dict[str, str], path: str) -> RemoteFile:
    return folder.below(path)._replace(problem=problems.get(path, ""))


def _suits_processes(location: Location) -> bool:
    return isinstance(location, Path) or location.store.suits_processes


def _read_folder(root: Path, parts: Parts, real: str) -> tuple[list[str], dict[str, str]]:
    """Return the names in a folder on disk, and the real path of each subfolder: a `FolderReader`."""
    names, subfolders = [], {}
    with os.scandir("/".join((str(root), *parts))) as entries:
        for entry in entries:
            names.append(entry.name)
            if entry.is_dir():
                below = f"{real.rstrip('/')}/{entry.name}"
                subfolders[entry.name] = os.path.realpath(entry) if entry.is_symlink() else below
    return names, subfolders


def _list_folder(folder: Location, limit: int) -> tuple[Listing, list[Parts], Callable[[str], Location]]:
    """Return the images and the archives below a folder, and a function that finds the file of a path."""
    if isinstance(folder, Path):
        real = os.path.realpath(folder)
        listing, _, shards = list_images(folder, real, partial(_read_folder, folder), limit)
        return listing, shards, folder.joinpath
    tree = Tree()
    for path, size in files_below(folder):
        tree.add(path, limits.excess(size, limits.MAX_IMAGE_BYTES) or "")
    listing, leaves, shards = list_images(folder.store.url.rstrip("/"), [], tree.read_folder, limit)
    problems = {path: problem for path, problem in zip(listing.paths, leaves, strict=True) if problem}
    return listing, shards, partial(_remote_file, folder, problems)


def archive_images(archive: Location, limit: int) -> tuple[Listing, Files]:
    """Return the images of one archive, and their files."""
    listing, members = list_archive(archive, limit)
    return listing, Files(Member._make, members, _suits_processes(archive))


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
    listing, shards, locate = _list_folder(folder, limit)
    located = [(parts, locate("/".join(parts))) for parts in shards]
    if listing:
        if shards:
            _require_unpacked(listing, located, limit)
            text = "%s: holds loose images, so its archives (%d, such as %s) are passed over."
            log.warning(text, listing.root, len(shards), "/".join(shards[0]))
        return listing, Files(locate, listing.paths, _suits_processes(folder))
    if not shards:
        remedy = USE_MANIFEST if isinstance(folder, Path) else "Check the URL."
        raise EarsweepError(f"{listing.root}: holds no images, such as .jpg or .png. {remedy}")
    listing, members = list_shards(listing.root, located, limit)
    return listing, Files(Member._make, members, _suits_processes(folder))
