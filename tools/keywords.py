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

HEADER = '''"""The keywords of each command, for editors and type checkers. Do not edit: run `make keywords`.

None means that a keyword is not given.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Required, TypedDict, Union

from earsweep.core.progress import Progress

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import nn

Location = str | PathLike[str]
Model = Union[Location, "nn.Module"]
Names = str | Sequence[str]  # a sequence, or one text with commas


class Keywords(TypedDict, total=False):
    progress: Progress | None
    """Follows the work, to draw a bar."""
'''

# What a parser accepts from Python. For any other parser, that is the field's own type.
ACCEPTED = {
    parse.path: "Location",
    parse.paths: "Location | Sequence[Location]",
    parse.texts: "str | Sequence[str]",
    parse.array: "Location | ArrayLike",
    parse.image_size: "int | str | tuple[int, int]",
    parse.model: "Model",
    parse.models: "Model | Sequence[Model]",
    parse.conditions: "Names | Mapping[str, object] | Sequence[tuple[str, str]]",
    parse.colour: "str | Sequence[float]",
    parse.deviation: "str | Sequence[float]",
    parse.counts: "int | str | Sequence[int]",
    parse.byte_count: "int | str",
    parse.learnables: "int | str",
    str: "Location",
}
# The functions declare these themselves, since the result's type depends on them.
OWN_PARAMETERS = {
    "DryRunSettings": "dry_run",
    "EmbedSettings": "dry_run",
    "EvaluateSettings": "gallery",
    "TrainSettings": "task",
}


def annotation(entry: Field[Any]) -> str:
    """The type of a field's keyword, as source code."""
    own = getattr(entry.type, "__name__", None) or str(entry.type).removesuffix(" | None")
    kind = ACCEPTED.get(entry.metadata["parse"], "Names" if own.startswith("tuple") else own)
    return f"Required[{kind}]" if entry.default is MISSING else f"{kind} | None"


def keywords(settings: type[Settings]) -> dict[str, str]:
    """The types of a class's keywords, inherited ones included."""
    entries = (entry for entry in fields(settings) if not entry.metadata["positional"])
    declared = {OWN_PARAMETERS.get(base.__name__) for base in settings.__mro__}
    return {entry.name: annotation(entry) for entry in entries if entry.name not in declared}


def shared_bases(settings: type[Settings]) -> list[type[Settings]]:
    """The bases that get a `TypedDict` of their own. One with a single subclass is merged into that."""
    found = []
    for base in settings.__bases__:
        if base is not Settings and issubclass(base, Settings):
            found += [base] if len(base.__subclasses__()) > 1 else shared_bases(base)
    return [base for base in dict.fromkeys(found) if not any(base in other.__mro__[1:] for other in found)]


def classes(settings: type[Settings], done: set[type]) -> Iterator[str]:
    """The source of a class's `TypedDict`, after that of its bases."""
    bases = shared_bases(settings)
    for base in bases:
        if base not in done:
            yield from classes(base, done)
    done.add(settings)
    inherited = {name for base in bases for name in keywords(base)}
    own = {name: kind for name, kind in keywords(settings).items() if name not in inherited}
    helps = {entry.name: help_text(entry) for entry in fields(settings)}
    names = [each.__name__.replace("Settings", "Keywords") for each in (settings, *bases)]
    header = f"class {names[0]}({', '.join(names[1:]) or 'Keywords'}, total=False):\n"
    body = ""
    for name, kind in own.items():
        text = "\n    ".join(textwrap.wrap(helps[name], 100, break_on_hyphens=False))
        body += f'    {name}: {kind}\n    """{text}"""\n'
    yield header + (body or '    """No keywords beyond those of its bases."""\n')


if __name__ == "__main__":
    seen: set[type] = set()
    print(HEADER, *(text for command in COMMANDS.values() for text in classes(command, seen)), sep="\n\n")
