"""Turn a flag's text, or a Python value, into a setting. A bad value raises `ValueError`."""

import re
from collections.abc import Callable, Iterable, Mapping
from math import isfinite
from os import PathLike
from pathlib import Path
from typing import Any

from earsweep.core.errors import require_regular
from earsweep.core.memory import parse_bytes
from earsweep.core.norms import NORMS
from earsweep.core.size import Size, as_size

Parser = Callable[[Any], Any]

_TIMES = re.compile("[x\N{MULTIPLICATION SIGN}]")

byte_count = parse_bytes


def switch(value: Any) -> bool:
    return choice("true", "false", "yes", "no", "on", "off")(value) in ("true", "yes", "on")


def is_url(value: Any) -> bool:
    """Recognise text such as `s3://bucket`, or fsspec's chain `simplecache::s3://bucket`."""
    return isinstance(value, str) and bool(re.match(r"(\w+::)*[a-zA-Z][\w+.-]+://", value))


def path(value: Any) -> Path:
    if value == "":
        raise ValueError("expected a path")
    if is_url(value):
        raise ValueError("expected a path on disk; only the DATA of `embed` may be a URL")
    require_regular(parsed := Path(value).expanduser())
    return parsed


def path_or_url(value: Any) -> Path | str:
    return value if is_url(value) else path(value)


def whole(value: Any, least: int = 0) -> int:
    if not str(value).strip().isdecimal() or int(value) < least:
        raise ValueError(f"expected a whole number from {least} up")
    return int(value)


def count(value: Any) -> int:
    return whole(value, least=1)


def counts(value: Any) -> tuple[int, ...]:
    return tuple(dict.fromkeys(map(count, names(value if isinstance(value, Iterable) else [value]))))


def size(value: Any) -> int:
    if (side := count(value)) > 4096:
        raise ValueError("expected 4096 pixels at most")
    return side


def image_size(value: Any) -> Size:
    """Read 112, "128x96" or (128, 96), which are height and width."""
    sides = value if isinstance(value, list | tuple) else _TIMES.split(str(value).lower())
    if len(sides) not in (1, 2):
        raise ValueError("expected one side, or height x width as in 128x96")
    return as_size(size(sides[0]), size(sides[-1]))


def array(value: Any) -> Any:
    """Take a file's path, or from Python an array, a tensor or a list, which is left as it is."""
    return path(value) if isinstance(value, str | PathLike) else value


def names(value: Any) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    if not (found := tuple(dict.fromkeys(name for part in parts if (name := str(part).strip())))):
        raise ValueError("expected at least one name")
    return found


def texts(value: Any) -> tuple[str, ...]:
    """Take one text or several. Unlike in `names`, a comma is part of the text."""
    return tuple(map(str, value if isinstance(value, list | tuple) else [value]))


def choice(*options: str) -> Parser:
    def parse(value: Any) -> str:
        if (text := str(value).strip().lower()) not in options:
            raise ValueError(f"expected one of {', '.join(options)}")
        return text

    return parse


def choices(*options: str) -> Parser:
    return lambda value: tuple(dict.fromkeys(map(choice(*options), names(value))))


def pattern(value: Any) -> str:
    try:
        return re.compile(value).pattern
    except re.error as error:
        raise ValueError(f"is no regular expression ({error})") from error


def norms(value: Any) -> tuple[str, ...]:
    asked = {choice(*NORMS, "all")(name) for name in names(value)}
    return tuple(norm for norm in NORMS if norm in asked or "all" in asked)


def device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text := str(value).strip().lower()):
        raise ValueError("expected auto, cpu, cuda or cuda:N")
    return text


def conditions(value: Any) -> tuple[tuple[str, str], ...]:
    if isinstance(value, Mapping):
        value = [f"{column}={wanted}" for column, wanted in value.items()]
    given = [value] if isinstance(value, str) else value
    pairs = [(text if isinstance(text, str) else "=".join(text)).partition("=") for text in given]
    if not all(column.strip() and equals for column, equals, _ in pairs):
        raise ValueError("expected COLUMN=VALUE")
    return tuple(sorted((column_name(c), v.strip()) for c, _, v in pairs))


def colour(value: Any) -> tuple[float, ...]:
    numbers = tuple(map(float, value.split(",") if isinstance(value, str) else value))
    if len(numbers) != 3 or not all(map(isfinite, numbers)):
        raise ValueError("expected three numbers, for red, green and blue")
    return numbers


def levels(value: Any) -> tuple[float, ...]:
    numbers = tuple(map(float, value.split(",") if isinstance(value, str) else value))
    if len(numbers) != 2 or not all(map(isfinite, numbers)) or numbers[0] >= numbers[1]:
        raise ValueError("expected the values of black and of white, as in -1,1 or 0,255")
    return numbers


def deviation(value: Any) -> tuple[float, ...]:
    if min(numbers := colour(value)) <= 0:
        raise ValueError("expected numbers above zero")
    return numbers


def model(value: Any) -> Any:
    if isinstance(value, str | Path):
        require_regular(name := str(value).strip())
        return name
    if not hasattr(value, "named_modules"):
        raise ValueError("expected a model's name or an nn.Module")
    return value


def paths(value: Any) -> tuple[Path, ...]:
    return tuple(map(path, [value] if isinstance(value, str | Path) else value))


def number_range(value: Any) -> str:
    if not (found := re.fullmatch(r"(\d+) *- *(\d+)", str(value).strip())) or int(found[1]) > int(found[2]):
        raise ValueError("expected the first and the last number, as in 1-100")
    return f"{int(found[1])}-{int(found[2])}"


def learnables(value: Any) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*(?:e\d)?)\s*([km]?)", str(value).strip().lower())):
        raise ValueError("expected a count such as 2000000 or 1.5M")
    return round(float(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]])


def column_name(name: str) -> str:
    """`Path A` and `path-a` both name the column `path_a`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def columns(value: Any) -> tuple[str, ...]:
    return tuple(map(column_name, names(value)))


def many_columns(value: Any) -> tuple[str, ...]:
    """Like `columns`, for a flag that may be repeated."""
    return columns(",".join(texts(value))) if value not in ([], ()) else ()


def models(value: Any) -> tuple[Any, ...]:
    return tuple(map(model, value if isinstance(value, list | tuple) else [value]))


def number(value: Any) -> float:
    if not isfinite(parsed := float(str(value).replace(",", "."))):
        raise ValueError("expected a number")
    return parsed


def _number_if(is_allowed: Callable[[float], bool], expected: str) -> Parser:
    def parse(value: Any) -> float:
        if not is_allowed(parsed := number(value)):
            raise ValueError(f"expected {expected}")
        return parsed

    return parse


positive = _number_if(lambda x: x > 0, "a number above 0")
fraction = _number_if(lambda x: 0 <= x <= 1, "a number from 0 to 1, such as 0.1 for 10%")
share = _number_if(lambda x: 0 <= x < 1, "a number from 0, below 1")
ratio = _number_if(lambda x: 0 < x <= 1, "a number above 0, up to 1")
rate = _number_if(lambda x: 0 < x < 1, "a number between 0 and 1, such as 1e-3")
padding = _number_if(lambda x: 1 <= x <= 4, "a factor from 1 to 4, such as 1.3")
degrees = _number_if(lambda x: 0 <= x <= 45, "degrees from 0 to 45")

# The parsers of flags that may be given more than once.
REPEATABLE = {conditions, paths, models, texts, many_columns}
