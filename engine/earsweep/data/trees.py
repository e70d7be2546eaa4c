"""The folders of an archive or an object store, built from its paths and walked like those on disk."""

import posixpath
from typing import Any, NamedTuple

from earsweep.data.listing import Parts

Node = dict[str, Any]  # name -> Node, Link, where the file lies, or text that says why it is not read

_DANGLING = "a link to a file that is not in its archive"
_MAX_LINKS = 40  # in one path, as on Linux


class Link(NamedTuple):
    """A symbolic link."""

    target: str


def _parts(path: str) -> list[str]:
    """Split a path. As when an archive is unpacked, it cannot lead above the root."""
    return [part for part in posixpath.normpath("/" + path).split("/") if part]


class Tree:
    """Files by path."""

    def __init__(self) -> None:
        self._root: Node = {}

    def add(self, path: str, leaf: object) -> None:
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
        self.add(path, _DANGLING if isinstance(found, dict) else found)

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
                return _DANGLING, real
            elif isinstance(found, Link):
                if (links := links + 1) > _MAX_LINKS or found.target.startswith("/"):
                    return _DANGLING, real
                steps[:0] = found.target.split("/")
            else:
                real.append(step)
                nodes.append(found)
        return nodes[-1], real

    def read_folder(self, parts: Parts, real: list[str]) -> tuple[Node, dict[str, list[str]]]:
        """Return a folder with its links resolved, and the real path of each subfolder: a `FolderReader`."""
        node, _ = self._follow(real, [])
        links = {name: self._follow(real, [name]) for name, found in node.items() if isinstance(found, Link)}
        node = node | {name: found for name, (found, _) in links.items()}
        subfolders = [name for name, found in node.items() if isinstance(found, dict)]
        return node, {name: links[name][1] if name in links else [*real, name] for name in subfolders}
