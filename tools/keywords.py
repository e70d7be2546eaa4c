"""Print `engine/earsweep/settings/keywords.py` from the settings classes. `make keywords` writes it."""

import sys
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import ModuleType
from typing import Any

# `earsweep/__init__.py` imports the file that is made here, so it is bypassed.
sys.modules["earsweep"] = package = ModuleType("earsweep")
package.__path__ = [str(Path(__file__).parent.parent / "engine" / "earsweep")]

from earsweep.settings import COMMANDS, parse  # noqa: E402
from earsweep.settings.base import Settings, help_text  # noqa: E402

HEADER = '''"""The keywords of each command, for editors and type checkers.

`make keywords` writes this file from the settings classes: do not edit it. None means that a keyword is not given.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Required, TypedDict, Union

if TYPE_CHECKING:
    from torch import nn

Location = str | PathLike[str]
Model = Union[Location, "nn.Module"]
Names = str | Sequence[str]  # a sequence, or one text with commas
'''

# What a parser accepts from Python. For any other parser, that is the field's own type.
ACCEPTED = {
    parse.path: "Location",
    parse.paths: "Location | Sequence[Location]",
    parse.model: "Model",
    parse.models: "Model | Sequence[Model]",
    parse.conditions: "Names | Mapping[str, object] | Sequence[tuple[str, str]]",
    parse.colour: "str | Sequence[float]",
    parse.deviation: "str | Sequence[float]",
    parse.byte_count: "int | str",
    parse.learnables: "int | str",
    str: "Location",
}
OWN_PARAMETERS = {
    "dry_run"
}  # the functions declare these themselves, since the result's type depends on them


def annotation(entry: Field[Any]) -> str:
    """The type of a field's keyword, as source code."""
    own = getattr(entry.type, "__name__", None) or str(entry.type).removesuffix(" | None")
    kind = ACCEPTED.get(entry.metadata["parse"], "Names" if own.startswith("tuple") else own)
    return f"Required[{kind}]" if entry.default is MISSING else f"{kind} | None"


def keywords(settings: type[Settings]) -> dict[str, str]:
    """The types of a class's keywords, inherited ones included."""
    entries = (entry for entry in fields(settings) if not entry.metadata["positional"])
    return {entry.name: annotation(entry) for entry in entries if entry.name not in OWN_PARAMETERS}


def classes(settings: type[Settings], done: set[type]) -> Iterator[str]:
    """One `TypedDict` for each settings class, after those of its bases."""
    bases = [base for base in settings.__bases__ if base is not Settings and issubclass(base, Settings)]
    for base in bases:
        if base not in done:
            yield from classes(base, done)
    done.add(settings)
    own = {
        name: kind for name, kind in keywords(settings).items() if not any(name in keywords(b) for b in bases)
    }
    helps = {entry.name: help_text(entry) for entry in fields(settings)}
    names = [each.__name__.replace("Settings", "Keywords") for each in (settings, *bases)]
    header = f"class {names[0]}({', '.join(names[1:]) or 'TypedDict'}, total=False):\n"
    body = ""
    for name, kind in own.items():
        text = "\n    ".join(textwrap.wrap(helps[name], 98))
        body += f'    {name}: {kind}\n    """{text}"""\n'
    yield header + (body or '    """No keywords beyond those of its bases."""\n')


if __name__ == "__main__":
    seen: set[type] = set()
    print(HEADER, *(text for command in COMMANDS.values() for text in classes(command, seen)), sep="\n\n")
