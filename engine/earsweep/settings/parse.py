"""Turn a flag's text, or a Python value, into a setting. A bad value raises `ValueError`."""

import re
from collections.abc import Callable, Mapping
from math import isfinite
from pathlib import Path
from typing import Any

from earsweep.scoring.norms import NORMS

Parser = Callable[[Any], Any]


def switch(value: Any) -> bool:
    return choice("true", "false", "yes", "no", "on", "off")(value) in ("true", "yes", "on")


def as_path(value: Any) -> Path:
    if value == "":
        raise ValueError("expected a path")
    return Path(value).expanduser()


def as_count(value: Any) -> int:
    if not str(value).strip().isdecimal() or int(value) < 1:
        raise ValueError("expected a whole number from 1 up")
    return int(value)


def as_size(value: Any) -> int:
    if (size := as_count(value)) > 4096:
        raise ValueError("expected 4096 pixels at most")
    return size


def as_names(value: Any) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    if not (names := tuple(dict.fromkeys(name for part in parts if (name := str(part).strip())))):
        raise ValueError("expected at least one name")
    return names


def choice(*options: str) -> Parser:
    def parse(value: Any) -> str:
        if (text := str(value).strip().lower()) not in options:
            raise ValueError(f"expected one of {', '.join(options)}")
        return text

    return parse


def choices(*options: str) -> Parser:
    return lambda value: tuple(map(choice(*options), as_names(value)))


def as_pattern(value: Any) -> str:
    try:
        return re.compile(value).pattern
    except re.error as error:
        raise ValueError(f"is no regular expression ({error})") from error


def as_share(value: Any) -> float:
    if not 0 <= (share := as_number(value)) < 1:
        raise ValueError("expected a number from 0, below 1")
    return share


def as_norms(value: Any) -> tuple[str, ...]:
    names = {choice(*NORMS, "all")(name) for name in as_names(value)}
    return tuple(norm for norm in NORMS if norm in names or "all" in names)


def as_device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text := str(value).strip().lower()):
        raise ValueError("expected auto, cpu, cuda or cuda:N")
    return text


def conditions(value: Any) -> tuple[tuple[str, str], ...]:
    if isinstance(value, Mapping):
        value = [f"{column}={wanted}" for column, wanted in value.items()]
    texts = [value] if isinstance(value, str) else value
    pairs = [(text if isinstance(text, str) else "=".join(text)).partition("=") for text in texts]
    if not all(column.strip() and equals for column, equals, _ in pairs):
        raise ValueError("expected COLUMN=VALUE")
    return tuple(sorted((_column(c), v.strip()) for c, _, v in pairs))


def as_colour(value: Any) -> tuple[float, ...]:
    numbers = tuple(map(float, value.split(",") if isinstance(value, str) else value))
    if len(numbers) != 3 or not all(map(isfinite, numbers)):
        raise ValueError("expected three numbers, for red, green and blue")
    return numbers


def as_deviation(value: Any) -> tuple[float, ...]:
    if min(numbers := as_colour(value)) <= 0:
        raise ValueError("expected numbers above zero")
    return numbers


def as_ratio(value: Any) -> float:
    if not 0 < (ratio := as_number(value)) <= 1:
        raise ValueError("expected a number above 0, up to 1")
    return ratio


def as_model(value: Any) -> Any:
    if not isinstance(value, str | Path) and not hasattr(value, "named_modules"):
        raise ValueError("expected a model's name or an nn.Module")
    return str(value).strip() if isinstance(value, str | Path) else value


def as_paths(value: Any) -> tuple[Path, ...]:
    return tuple(map(as_path, [value] if isinstance(value, str | Path) else value))


def as_whole(value: Any) -> int:
    if not str(value).strip().isdecimal():
        raise ValueError("expected a whole number from 0 up")
    return int(value)


def as_positive(value: Any) -> float:
    if (number := as_number(value)) <= 0:
        raise ValueError("expected a number above 0")
    return number


def as_learnables(value: Any) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*(?:e\d)?)\s*([km]?)", str(value).strip().lower())):
        raise ValueError("expected a count such as 2000000 or 1.5M")
    return round(float(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]])


def _column(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def as_columns(value: Any) -> tuple[str, ...]:
    return tuple(map(_column, as_names(value)))


def as_models(value: Any) -> tuple[Any, ...]:
    return tuple(map(as_model, value if isinstance(value, list | tuple) else [value]))


def as_number(value: Any) -> float:
    if not isfinite(number := float(str(value).replace(",", "."))):
        raise ValueError("expected a number")
    return number


REPEATABLE = {conditions, as_paths, as_models}  # parsers of flags that may be given more than once
