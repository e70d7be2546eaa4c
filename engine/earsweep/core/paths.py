"""Keep this machine's folders out of the files that are handed on."""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

is_absolute = re.compile(r"/|[A-Za-z]:/").match
_LOCAL = re.compile(r"(hf:)?(?:/|~|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\)")  # from a root, a home or a parent


def last_part(path: str) -> str:
    """Return the name at the end of a path, whether it has slashes or backslashes."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def shared_folder(paths: Iterable[str]) -> str:
    """Return the start that all paths share, up to and with its last slash or backslash."""
    start = posixpath.commonprefix([*paths])
    return start[: max(start.rfind("/"), start.rfind("\\")) + 1]


def without_folders(value: Any) -> Any:
    """Cut each local path in a JSON value down to its last part. Names and hub ids stay as they are."""
    if isinstance(value, dict):
        return {key: without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(without_folders, value)]
    if isinstance(value, str) and (found := _LOCAL.match(value)):
        return (found[1] or "") + last_part(value)
    return value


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
