"""The folders of an archive or an object store, built from its paths and walked like those on disk."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from earsweep.data.listing import Listing, Parts, is_output, split_folder

Leaf = TypeVar("Leaf")
Node = dict[str, Any]  # name -> Node, Link or Leaf

_MAX_LINKS = 40  # in one path, as on Linux


class Link(NamedTuple):
    """A symbolic link."""

    target: str


def _parts(path: str) -> list[str]:
    """Split a path. As when an archive is unpacked, it cannot lead above the root."""
    return [part for part in posixpath.normpath("/" + path).split("/") if part]


class Tree(Generic[Leaf]):
    """Files by path. `dangling` stands for a link that leads to no file in the tree."""

    def __init__(self, dangling: Leaf) -> None:
        self._root: Node = {}
        self._dangling = dangling

    def add(self, path: str, leaf: Leaf | Link) -> None:
        """Add a file. It replaces an earlier file of that path, but never a folder."""
        *folders, name = _parts(path) or [""]
        node = self._root
        for folder in folders:
            if not isinstance(node.get(folder), dict):
                node[folder] = {}
            node = node[folder]
        if name and not isinstance(node.get(name), dict):
            node[name] = leaf

    def add_hard_link(self, path: str, target: str) -> None:
        """Add another name for the file that is at `target` now."""
        found, _ = self._follow([], _parts(target))
        self.add(path, self._dangling if isinstance(found, dict) else found)

    def _follow(self, start: list[str], steps: list[str]) -> tuple[Any, list[str]]:
        """Return what the steps lead to from the folder `start`, and its path without links."""
        real: list[str] = []
        nodes: list[Any] = [self._root]
        steps, links = [*start, *steps], 0
        while steps:
            step = steps.pop(0)
            if step in ("", "."):
                continue
            if step == ".." and real:
                del real[-1], nodes[-1]
            elif not isinstance(nodes[-1], dict) or (found := nodes[-1].get(step)) is None:
                return self._dangling, real
            elif isinstance(found, Link):
                if (links := links + 1) > _MAX_LINKS or found.target.startswith("/"):
                    return self._dangling, real
                steps[:0] = found.target.split("/")
            else:
                real.append(step)
                nodes.append(found)
        return nodes[-1], real

    def _walk(
        self, parts: Parts, node: Node, above: list[list[str]]
    ) -> Iterator[tuple[Parts, dict[str, Leaf], list[str]]]:
        """Yield folders with their images and archives. `above` has the real paths down to this folder's."""
        links = {n: self._follow(above[-1], [n]) for n, found in node.items() if isinstance(found, Link)}
        node = node | {name: found for name, (found, _) in links.items()}
        subfolders = {name for name, found in node.items() if isinstance(found, dict)}
        for images, archives, name in split_folder(node, subfolders):
            yield parts, {image: node[image] for image in images}, archives
            real = links[name][1] if name in links else [*above[-1], name]
            if name and real not in above and not is_output(node[name]):
                yield from self._walk((*parts, name), node[name], [*above, real])

    def walk(self, root: Path | str, limit: int) -> tuple[Listing, list[Leaf], list[Parts]]:
        """Return the images, the leaf of each, and the archives."""
        listing = Listing(root)
        leaves: list[Leaf] = []
        shards: list[Parts] = []
        for parts, images, archives in self._walk((), self._root, [[]]):
            listing.add(parts, list(images))
            listing.require_within(limit)
            leaves += images.values()
            shards += [(*parts, archive) for archive in archives]
        return listing, leaves, shards
