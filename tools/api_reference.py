"""A Griffe extension that shows mkdocstrings what its reading of the source would miss."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import griffe

import earsweep
from earsweep.settings import COMMANDS
from earsweep.settings.base import help_text

Line = tuple[str, object, str]  # a name, its type and its description


class ApiReference(griffe.Extension):
    """Adds a table of keywords to each command's function, and a table of fields to each result."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        pkg.docstring = None  # the page has its own introduction
        for name in earsweep.__all__:
            member, imported = pkg[name].final_target, getattr(earsweep, name)
            if name in COMMANDS:
                member.overloads = None
                member.docstring.value += table("Parameter", keywords(name))
            elif dataclasses.is_dataclass(imported) or hasattr(imported, "_fields"):
                member.docstring.value += table("Field", fields(member, imported))


def keywords(command: str) -> Iterator[Line]:
    """Yield the parameters of a command's function, with those that `**settings` stands for."""
    helps = {entry.name: help_text(entry) for entry in dataclasses.fields(COMMANDS[command])}
    for name, parameter in inspect.signature(getattr(earsweep, command)).parameters.items():
        if name in helps:
            yield name, parameter.annotation.removesuffix(" | None"), helps[name]


def fields(result: griffe.Class, imported: type) -> Iterator[Line]:
    """Yield a result's fields, each with the comment at the end of its line."""
    for name in inspect.signature(imported).parameters:
        yield name, result[name].annotation, result[name].source.partition("  # ")[2]


def table(heading: str, lines: Iterable[Line]) -> str:
    rows = "".join(f"\n| `{name}` | `{kind}` | {text} |" for name, kind, text in lines)
    return f"\n\n| {heading} | Type | |\n|---|---|---|{rows}"
