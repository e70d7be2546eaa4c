"""Keep this machine's folders out of the files that are handed on."""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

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
