"""Keep this machine's folders out of the files that are handed on."""

import re
from typing import Any

_LOCAL = re.compile(r"(hf:)?(?:/|~|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\)")  # from a root, a home or a parent


def without_folders(value: Any) -> Any:
    """Cut each local path in a JSON value down to its last part. Names and hub ids stay as they are."""
    if isinstance(value, dict):
        return {key: without_folders(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(without_folders, value)]
    if isinstance(value, str) and (found := _LOCAL.match(value)):
        return (found[1] or "") + re.split(r"[/\\]", value.rstrip("/\\"))[-1]
    return value
