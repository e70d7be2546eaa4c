"""The base of all settings classes. One field is a flag, a YAML key and a Python keyword."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self, dataclass_transform

from earsweep.core.errors import EarsweepError, first_line, suggest
from earsweep.settings import parse
from earsweep.settings.parse import Parser

IN_MEMORY = "array in memory"  # stands for an array in messages and in stored settings


def _field(parser: Parser, metavar: str, text: str, default: Any, positional: bool) -> Any:
    metadata = {"parse": parser, "metavar": metavar, "help": text, "positional": positional}
    return field(default=default, metadata=metadata)


def setting(parser: Parser, metavar: str, text: str, default: Any = None, required: bool = False) -> Any:
    """Declare a flag that takes a value, with its parser, its placeholder in `--help` and its help text."""
    return _field(parser, metavar, text, MISSING if required else default, positional=False)


def argument(parser: Parser, metavar: str, text: str, default: Any = MISSING) -> Any:
    """Declare a positional argument, which is required unless it has a default."""
    return _field(parser, metavar, text, default, positional=True)


def switch(text: str) -> Any:
    """Declare a flag that takes no value, and is off unless it is given."""
    return setting(parse.switch, "", text, False)


def option(name: str) -> str:
    """The flag of a field. A field named after a Python keyword ends in an underscore; its flag does not."""
    return "--" + name.rstrip("_").replace("_", "-")


def flag(entry: Field[Any]) -> str:
    """How a message names a setting: by its flag, or by its placeholder if it is positional."""
    return entry.metadata["metavar"] if entry.metadata["positional"] else option(entry.name)


def help_text(entry: Field[Any]) -> str:
    """A setting's help, with its default."""
    if entry.default is False or entry.default in (MISSING, None, (), ""):
        return entry.metadata["help"]
    shown = ",".join(map(str, entry.default)) if isinstance(entry.default, tuple) else entry.default
    return f"{entry.metadata['help']} Default: {shown}."


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Every subclass is a frozen dataclass. Its `topic` is the heading of its flags in `--help`."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    topics: ClassVar[dict[str, str]] = {"out": "Output", "overwrite": "Output", "memory": "Hardware"}
    outputs: ClassVar[tuple[str, ...]] = ("out", "sheet")  # the settings that name what is written

    def __init_subclass__(cls, topic: str = "Options") -> None:
        inherited = {
            name: text for base in cls.__mro__ for name, text in vars(base).get("topics", {}).items()
        }
        cls.topics = dict.fromkeys(vars(cls).get("__annotations__", ()), topic) | inherited
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check and convert values, which are text from flags or YAML, or Python objects. None is skipped."""
        known = {entry.name: entry for entry in fields(cls)}
        values = {}
        for name, value in given.items():
            name = f"{name}_" if f"{name}_" in known else name
            if name not in known:
                names = [option(name)[2:] for name in known]
                raise EarsweepError(f"Unknown setting `{name}`.{suggest(name, names)}")
            try:
                if value is not None:
                    values[name] = known[name].metadata["parse"](value)
            except (ValueError, TypeError, AttributeError) as error:
                raise EarsweepError(f"{flag(known[name])} {value}: {first_line(error)}.") from error
        for entry in known.values():
            if entry.default is MISSING and entry.name not in values:
                raise EarsweepError(f"{flag(entry)} is missing. {entry.metadata['help']}")
        return cls(**values)

    @classmethod
    def taken_from(cls, other: "Settings", **changes: Any) -> Self:
        """Copy the settings that both classes have, for a command that runs another."""
        shared = {entry.name for entry in fields(cls)} & vars(other).keys()
        return cls(**{name: getattr(other, name) for name in shared} | changes)

    def paths(self) -> Iterator[tuple[str, Path]]:
        """Yield each path that a setting may name, with the setting's name.

        Text with a suffix counts, also after `NAME=`, since a model, a protocol or a system may be a file.
        """
        for name, given in vars(self).items():
            for value in given if isinstance(given, tuple) else [given]:
                if isinstance(value, Path):
                    yield name, value
                elif isinstance(value, str):
                    texts = map(os.path.expanduser, (value, value.partition("=")[2]))
                    yield from ((name, path) for path in map(Path, texts) if path.suffix)

    def plain(self) -> dict[str, Any]:
        """The settings as JSON values. A module is given by its class name, and an array is left out."""

        def simple(value: object) -> object:
            if isinstance(value, tuple | list):
                return [simple(item) for item in value]
            if isinstance(value, Path):
                return str(value)
            return value if value is None or isinstance(value, str | int | float) else type(value).__name__

        given = dict(vars(self))
        for entry in fields(self):
            if entry.metadata["parse"] is parse.array and not isinstance(given[entry.name], Path | None):
                given[entry.name] = IN_MEMORY
        return {name.rstrip("_"): simple(value) for name, value in given.items()}
