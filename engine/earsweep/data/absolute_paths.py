"""A manifest's absolute paths: cut their shared folder off for a template file, and find it again."""

import posixpath
import re
from collections.abc import Collection, Sequence

from earsweep.core.paths import shared_folder

is_absolute = re.compile(r"/|[A-Za-z]:/").match


def without_root(paths: Sequence[str]) -> Sequence[str]:
    """Make absolute paths relative to the deepest folder that holds all of their own folders."""
    if not (folders := {posixpath.dirname(path) for path in filter(is_absolute, paths)}):
        return paths
    root = shared_folder(folder + "/" for folder in folders).rpartition("/")[0]
    root = posixpath.dirname(root) if root in folders else root  # the last folder may be a subject's
    return [path[len(root) :].lstrip("/") if is_absolute(path) else path for path in paths]


def with_root(paths: Sequence[str], listed: Collection[str]) -> Sequence[str]:
    """Undo `without_root`, if exactly one folder makes every path one of those `listed`."""
    if not (absent := [path for path in paths if path not in listed]):
        return paths
    roots = [each.removesuffix(absent[0]) for each in listed if each.endswith(f"/{absent[0]}")]
    roots = [root for root in filter(is_absolute, roots) if all(root + path in listed for path in absent)]
    return [path if path in listed else roots[0] + path for path in paths] if len(roots) == 1 else paths
