"""Take local paths, hosts and samples' names out of a report, which is made to be handed on."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any

from earsweep.core.paths import last_part, shared_folder

_WEIGHTS = r"\.(?:pt|pth|bin|safetensors|onnx)\b"
# A URL, a drive, a home, a parent, a network share or the root
_ROOT = r"\w+://+|(?:[A-Za-z]:|~[\w.-]*|\.\.?)[/\\]+|\\\\|/+"
# A folder's name may hold blanks, so it ends where a sentence, a list of models or another path goes on.
_FOLDER = rf"(?:(?![:;] | \+ |[a-z]{{4}}\. |{_WEIGHTS}[\s:,.]| \w+:)[^/\\\n])+(?<! )[/\\]+"
# The folders of a path that has a root, or of a relative one that leads to weights
_FOLDERS = re.compile(
    rf"(?<![^\s=:+,(\['\"`])(?:(?:{_ROOT})(?=[^\s/\\])(?:{_FOLDER})*|(?:[\w.-]+/)+(?=[\w.-]+{_WEIGHTS}))"
)
_HOME = re.compile(r"(?:(?:.*[/\\])?(?:home|Users)[/\\][^/\\]+|~[^/\\]*)[/\\]*", re.IGNORECASE)
_HUB_ID = re.compile(rf"(?!.*{_WEIGHTS})(?:hf:|hf-hub:)?\w[\w.-]*/[\w.@-]+")
_SYSTEM = re.compile(r"(?:[^=/\\]*=)?(.*[/\\][^/\\:]*|[^:]*)(?::.*)?", re.DOTALL)  # [NAME=]PATH[:ROW]
_EXAMPLE = re.compile(r", such as (?![-`])(?:.*?\.[A-Za-z]{3,4}(?:#\w+)?|.*?)(?=[.,](?:\s|$))")
_MODELS = ("model", "arch", "archs", "cnns", "vits", "segmenter")
_NO_PATHS = ("subject_pattern", "where", "layers", "by", "same", "different", "one_per")


def shared_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out where a job ran, and the names by which `--where` chose people or images."""
    shared = {name: value for name, value in settings.items() if name not in ("out", "scheduler")}
    if where := shared.get("where"):
        shown = (f"{key}={'...' if key in ('subject', 'person', 'path') else value}" for key, value in where)
        shared["where"] = list(dict.fromkeys(shown))
    return shared


def without_example(notice: str) -> str:
    """Drop the sample that a notice names. The same notice in the log keeps it."""
    return _EXAMPLE.sub("", notice)


def _spellings(path: str) -> list[str]:
    """List how a page may spell a path: as given, normalised, or without its first folders."""
    parts = PurePath(path).parts
    return [path, PurePath(path).as_posix(), *("/".join(parts[start:]) for start in range(1, len(parts) - 1))]


def _last_names(setting: str, value: Any) -> dict[str, str]:
    """Map each path in a setting to its last part, with a number where two would read alike."""
    texts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
    if setting == "systems":
        texts = [_SYSTEM.sub(r"\1", text, count=1) for text in texts]
    elif setting in _MODELS:
        texts = [text for text in texts if not _HUB_ID.fullmatch(text)]
    last = {text: "~" if _HOME.fullmatch(text) else last_part(text) for text in texts}
    names = list(last.values())
    return {
        spelling: name if names.count(name) == 1 else f"{name} ({number})"
        for number, (path, name) in enumerate(last.items(), 1)
        for spelling in _spellings(path)
        if re.search(r"[/\\~]", spelling)  # a bare name is no path, and may be a word of the page
    }


def path_hider(settings: Iterable[tuple[str, Any]]) -> Callable[[str], str]:
    """Return a function that cuts each path in a text down to its last part.

    A path among the settings is known to the letter, even if it is relative. Any other is known by its start.
    """
    names = {
        path: name
        for setting, value in settings
        if setting not in _NO_PATHS
        for path, name in _last_names(setting, value).items()
    }
    paths = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    known = re.compile(rf"(?<![\w./\\-])(?:{paths})(?![\w/\\-])")
    return lambda text: _FOLDERS.sub("", known.sub(lambda found: names[found[0]], text))


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Apply `change` to every text in a page's parts, and in the arguments of its plots."""
    inner = partial(map_texts, change)
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {inner(key): inner(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(inner, value))
    if isinstance(value, partial):
        return partial(value.func, *inner(value.args), **inner(value.keywords))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: inner(getattr(value, each.name)) for each in fields(value)})
    return value


def without_shared_folder(captions: Sequence[str]) -> list[str]:
    """Cut off the folders that all absolute paths share. What is left still tells the images apart."""
    shared = len(shared_folder(folders for text in captions for folders in _FOLDERS.findall(text)))
    return [_FOLDERS.sub(lambda found: found[0][shared:], text) for text in captions]
