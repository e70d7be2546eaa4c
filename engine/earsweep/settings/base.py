"""A setting is one dataclass field, with its parser and its help."""

from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from earsweep.core.errors import EarsweepError, first_line, suggest
from earsweep.settings.parse import (
    Parser,
)


def setting(parse: Parser, metavar: str, text: str, default: Any = MISSING, positional: bool = False) -> Any:
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": text, "positional": positional}
    )


def option(name: str) -> str:
    """A field that is named after a Python keyword ends in an underscore, and its flag does not."""
    return "--" + name.rstrip("_").replace("_", "-")


def flag(entry: Field[Any]) -> str:
    return entry.metadata["metavar"] if entry.metadata["positional"] else option(entry.name)


@dataclass(frozen=True, kw_only=True)
class Settings:
    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Values are text, as flags and YAML give them, or Python objects. None means not given."""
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
        """For one command that runs another: the settings that both have."""
        shared = {entry.name for entry in fields(cls)} & vars(other).keys()
        return cls(**{name: getattr(other, name) for name in shared} | changes)

    def plain(self) -> dict[str, Any]:
        """As JSON can hold them."""

        def simple(value: object) -> object:
            if isinstance(value, tuple | list):
                return [simple(item) for item in value]
            if isinstance(value, Path):
                return str(value)
            return value if value is None or isinstance(value, str | int | float) else type(value).__name__

        return {name.rstrip("_"): simple(value) for name, value in vars(self).items()}
