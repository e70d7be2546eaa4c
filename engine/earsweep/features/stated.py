"""What a file of weights says about how its network was built and fed."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size, as_size
from earsweep.features.unpickling import Attributes
from earsweep.features.weights import STATE_KEYS

log = logging.getLogger(__name__)

Colours = tuple[float, ...]

# Entries that hold settings. A `mean` elsewhere may be a score's, or an augmentation's.
_SETTINGS = re.compile(r"arg|conf|cfg|param|setting|^opt(ion)?s?$|meta|norm|preprocess|transform|data|input")
_MEAN = re.compile(r"(.*\.)?_?((image|img|pixel|input|data|dataset|rgb|norm|normali[sz](e|ation))_)?mean")
_SIZES = ("input_size", "img_size", "image_size")
_MAX_SIDE = 1024  # a larger `input_size` is the width of a head
_MIN_DEVIATION = 0.1  # of pixels in 0..1; one number below it is a score's


def _sections(entries: Mapping[Any, Any], depth: int = 3) -> Iterator[dict[str, Any]]:
    """Yield these entries under lower-case names, and then the settings and the state dicts inside them."""
    yield (section := {str(name).lower(): value for name, value in entries.items()})
    for name, value in section.items() if depth else ():
        inner = vars(value) if isinstance(value, Attributes) else value
        if isinstance(inner, Mapping) and (name in STATE_KEYS or _SETTINGS.search(name)):
            yield from _sections(inner, depth - 1)


def _numbers(value: Any) -> list[float]:
    """Flatten a number, a sequence, an array, a tensor or text such as `0.5,0.5`. Anything else gives []."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [number for each in value for number in _numbers(each)]
    with suppress(TypeError, ValueError):
        return [*map(float, re.findall(r"[^\s,()\[\]]+", value) if isinstance(value, str) else [value])]
    return []


def _normalisations(content: Mapping[str, Any]) -> Iterator[tuple[Colours, Colours]]:
    """Yield each mean and deviation that the file names, for pixels in 0..1. One of the two may be empty."""
    for depth, section in enumerate(_sections(content)):
        names = {re.sub("std$", "mean", name) for name in section}
        for name in filter(_MEAN.fullmatch, sorted(names)):
            mean, std = _numbers(section.get(name)), _numbers(section.get(name.removesuffix("mean") + "std"))
            is_score = not depth and name == "mean" and len(mean) < 3 and sum(std) < _MIN_DEVIATION
            if (mean or std) and {len(mean), len(std)} <= {0, 1, 3} and not is_score:
                scale = 255 if max(mean + std) > 2 else 1
                # Rounded, since a tensor holds 0.485 as 0.48500001.
                mean, std = ([float(f"{x / scale:.7g}") for x in (each * 3)[:3]] for each in (mean, std))
                yield tuple(mean), tuple(std)


def stated_normalisation(content: Mapping[str, Any], path: Path) -> tuple[Colours, Colours]:
    """Return the mean and the deviation that a file names. Each is empty if it names none."""
    found = [*_normalisations(content)]
    means, deviations = ({pair[index] for pair in found} - {()} for index in (0, 1))
    mean, std = min(means, default=()), min(deviations, default=())
    if max(len(means), len(deviations)) > 1 or not all(map(isfinite, mean + std)) or min(std, default=1) <= 0:
        raise EarsweepError(
            f"{path}: names no one usable normalisation, but the means {sorted(means)} and the deviations "
            f"{sorted(deviations)}. Give --mean and --std, or save the file with the right ones alone."
        )
    if found:
        log.info("%s: was trained with the mean %s and the deviation %s.", path, mean or "-", std or "-")
    return mean, std


def stated_size(content: Mapping[str, Any]) -> Size | None:
    """Return the input size that a file names as a side, as height and width, or with its channels."""
    for section in _sections(content):
        for name in _SIZES:
            sides = [int(side) for side in _numbers(section.get(name)) if 3 < side <= _MAX_SIDE]
            if 1 <= len(sides) <= 2:
                return as_size(sides[0], sides[-1])
    return None


def training_arguments(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the arguments that timm's train.py saves beside the weights."""
    arguments = content.get("args")
    return arguments if isinstance(arguments, dict) else getattr(arguments, "__dict__", {})
