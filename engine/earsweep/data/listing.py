"""The paths of a set's images, grouped by folder, and the rules for which are listed and in what order."""

import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from earsweep.core.errors import EarsweepError
from earsweep.data.suffixes import image_suffixes, is_archive
from earsweep.store.pictures import MARKER, SHEET

Parts = tuple[str, ...]  # a path below the root
# Takes a folder's path, and its real path, which has no links. Returns its names, and each subfolder's real
# path. The names may be the keys of a dictionary, whose values say more about each file.
FolderReader = Callable[[Parts, Any], tuple[Collection[str], Mapping[str, Any]]]

_CLUTTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", SHEET})
_DIGITS = re.compile(r"(\d+)")


class Folder(NamedTuple):
    """Consecutive images of one folder. A subfolder that sorts between its images splits it in two."""

    prefix: str  # of their paths: "", or text that ends in a slash
    parts: Parts  # the folders that may tell their subject
    rows: range


@dataclass
class Listing:
    """Images in their order. The rules that name subjects work on its folders, which are far fewer."""

    root: Path | str
    paths: list[str] = field(default_factory=list)
    folders: list[Folder] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.paths)

    def add(self, parts: Parts, names: Sequence[str]) -> None:
        """Append images of one folder."""
        if names:
            prefix = "/".join((*parts, ""))
            self.folders.append(Folder(prefix, parts, range(len(self), len(self) + len(names))))
            self.paths += [prefix + name for name in names]

    def names(self, folder: Folder) -> list[str]:
        start = len(folder.prefix)
        return [path[start:] for path in self.paths[folder.rows.start : folder.rows.stop]]

    def __iter__(self) -> Iterator[tuple[Folder, str]]:
        """Yield each image's folder and name."""
        for folder in self.folders:
            for row in folder.rows:
                yield folder, self.paths[row][len(folder.prefix) :]

    def place(self, *parts: str) -> str:
        """Name a file or a folder below the root in a message."""
        return (
            "/".join((self.root, *parts)) if isinstance(self.root, str) else str(self.root.joinpath(*parts))
        )

    def require_within(self, limit: int) -> None:
        if len(self) > limit:
            raise EarsweepError(f"{self.root}: holds more than the limit of {limit:,} images. Split it.")

    def without_shards(self) -> "Listing":
        """If every image lies in a shard, as in `a.tar/ann/1.jpg`, take subjects from the path inside it.

        This goes by name, so it also holds for the paths in a template file and for what `warp` writes.
        """
        folders = []
        for folder in self.folders:
            depths = [depth for depth, part in enumerate(folder.parts, 1) if is_archive(part)]
            if not depths:
                return self
            folders.append(folder._replace(parts=folder.parts[depths[-1] :]))
        return Listing(self.root, self.paths, folders)


@lru_cache(2**14)
def _sortable(digits: str) -> str:
    """Spell a number so that it sorts before any text, and before any longer number."""
    plain = "".join(str(int(digit)) for digit in digits) if not digits.isascii() else digits
    plain = plain.lstrip("0")
    return f"\0{chr(ord('0') + len(plain))}{plain}"


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort one folder's names without regard to case, and with 2 before 10."""
    names = sorted(names)
    pieces = _DIGITS.split("/".join(names).casefold())  # one search of all the names is quickest
    pieces[1::2] = map(_sortable, pieces[1::2])
    keys = "".join(pieces).split("/")
    return [names[index] for index in sorted(range(len(names)), key=keys.__getitem__)]


def _is_output(names: Container[str]) -> bool:
    """Tell by its contents whether a folder holds masks, canvases or plots that were written into the set."""
    return MARKER in names or ("run.json" in names and "figures" in names)


def _split_folder(
    names: Iterable[str], subfolders: Container[str]
) -> Iterator[tuple[list[str], list[str], str]]:
    """Go through a folder in natural order, without clutter.

    Yield the images and the archives that come before each subfolder, and its name, which is "" at the end.
    """
    suffixes = image_suffixes()
    images: list[str] = []
    archives: list[str] = []
    for name in natural_order(name for name in names if name[0] != "." and name not in _CLUTTER):
        if name in subfolders:
            yield images, archives, name
            images, archives = [], []
        elif name[name.rfind(".") :].lower() in suffixes:
            images.append(name)
        elif is_archive(name):
            archives.append(name)
    yield images, archives, ""


def _walk(
    read_folder: FolderReader, parts: Parts, above: list[Any]
) -> Iterator[tuple[Parts, Collection[str], list[str], list[str]]]:
    """Yield folders with their names, images and archives. `above` has the real paths down to this one's."""
    names, subfolders = read_folder(parts, above[-1])
    if parts and _is_output(names):
        return
    for images, archives, name in _split_folder(names, subfolders):
        yield parts, names, images, archives
        if name and subfolders[name] not in above:
            yield from _walk(read_folder, (*parts, name), [*above, subfolders[name]])


def list_images(
    root: Path | str, real_root: Any, read_folder: FolderReader, limit: int
) -> tuple[Listing, list[Any], list[Parts]]:
    """Return the images below `root`, any values that `read_folder` has for them, and the archives.

    Symbolic links are followed, except into a loop.
    """
    listing = Listing(root)
    values: list[Any] = []
    shards: list[Parts] = []
    for parts, names, images, archives in _walk(read_folder, (), [real_root]):
        listing.add(parts, images)
        listing.require_within(limit)
        if isinstance(names, dict):
            values += map(names.get, images)
        shards += [(*parts, archive) for archive in archives]
    return listing, values, shards
