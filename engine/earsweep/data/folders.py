"""Find the images and the archives in a folder on disk."""

import os
from collections.abc import Iterator
from pathlib import Path

from earsweep.data.listing import Listing, Parts, is_output, split_folder


def _walk(parts: Parts, path: str, above: tuple[str, ...]) -> Iterator[tuple[Parts, list[str], list[str]]]:
    """Yield folders with their images and archives. `above` has the real paths down to this folder's."""
    names, is_link = [], {}
    with os.scandir(path) as entries:
        for entry in entries:
            names.append(entry.name)
            if entry.is_dir():
                is_link[entry.name] = entry.is_symlink()
    if parts and is_output(names):
        return
    for images, archives, name in split_folder(names, is_link):
        yield parts, images, archives
        if name:
            below = f"{path}/{name}"
            real = os.path.realpath(below) if is_link[name] else f"{above[-1].rstrip('/')}/{name}"
            if real not in above:
                yield from _walk((*parts, name), below, (*above, real))


def list_folder(root: Path, limit: int) -> tuple[Listing, list[Parts]]:
    """Return the images and the archives below `root`. Symbolic links are followed, except into a loop."""
    listing = Listing(root)
    shards: list[Parts] = []
    for parts, images, archives in _walk((), str(root), (os.path.realpath(root),)):
        listing.add(parts, images)
        listing.require_within(limit)
        shards += [(*parts, archive) for archive in archives]
    return listing, shards
