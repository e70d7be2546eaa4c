"""Find the images and the archives in a folder on disk."""

import os
from pathlib import Path

from earsweep.data.listing import Listing, Parts, is_output, split_folder


def list_folder(root: Path, limit: int) -> tuple[Listing, list[Parts]]:
    """Return the images and the archives below `root`. Symbolic links are followed, except into a loop."""
    listing = Listing(root)
    shards: list[Parts] = []

    def visit(parts: Parts, path: str, above: tuple[str, ...]) -> None:
        names, is_link = [], {}
        with os.scandir(path) as entries:
            for entry in entries:
                names.append(entry.name)
                if entry.is_dir():
                    is_link[entry.name] = entry.is_symlink()
        if parts and is_output(names):
            return
        for images, archives, name in split_folder(names, is_link):
            listing.add(parts, images)
            listing.require_within(limit)
            shards.extend((*parts, archive) for archive in archives)
            if name:
                below = f"{path}/{name}"
                real = os.path.realpath(below) if is_link[name] else f"{above[-1].rstrip('/')}/{name}"
                if real not in above:
                    visit((*parts, name), below, (*above, real))

    visit((), str(root), (os.path.realpath(root),))
    del visit  # it refers to itself, which would keep the listing in memory
    return listing, shards
