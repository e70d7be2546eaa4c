"""Read the score files of other systems."""

import logging
import re
from dataclasses import dataclass
from functools import cache
from math import isfinite
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.table import HEADER_WITHIN, clean_label, has_columns, read_table, read_text

log = logging.getLogger(__name__)

_GENUINE = ("1", "+1", "1.0", "1,0", "true", "yes", "genuine", "mated", "target")
_IMPOSTOR = ("0", "-1", "0.0", "0,0", "-1.0", "false", "no", "impostor", "imposter", "nontarget")
_LABELS = dict.fromkeys(_GENUINE, True) | dict.fromkeys(_IMPOSTOR, False)
# The columns that tell a pair's class: a label, or two subjects as bob.bio.base names them, now and formerly.
_CLASS_COLUMNS = (
    ("genuine",),
    ("probe_subject_id", "bio_ref_subject_id"),
    ("probe_reference_id", "bio_ref_reference_id"),
)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.I | re.ASCII)


@dataclass(frozen=True)
class Scores:
    values: np.ndarray  # [T] float64
    genuine: np.ndarray  # [T] bool
    people: np.ndarray | None = None  # [T, 2] numbers, where the file names the subjects


def _score(cell: str, path: Path, line: int) -> float:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(cell) or not isfinite(value := float(cell.replace(",", "."))):
        raise EarsweepError(f"{path}, line {line}: the score `{cell}` is no finite number. Fix or remove it.")
    return value


def _lines(path: Path) -> list[tuple[int, list[str]]]:
    """Return each score line's number and fields, skipping comments and any title or header."""
    texts = read_text(path).replace(";", " ").replace('"', " ").split("\n")
    split = (text.strip().strip(",").split() for text in texts)
    lines = [(number, fields) for number, fields in enumerate(split, 1) if fields and fields[0][0] != "#"]
    width = len(lines[-1][1]) if lines else 0
    for start, (_, fields) in enumerate(lines[:HEADER_WITHIN]):
        if _NUMBER.fullmatch(fields[0]) or (len(fields) == width and _NUMBER.fullmatch(fields[-1])):
            break
        if len(fields) == width > 1 and len(lines) == start + 1:
            break
    else:
        raise EarsweepError(f"{path}: holds no scores. Write one number per line.")
    first_number, first_fields = lines[start]
    if start:
        log.info("%s: reading from line %d; the lines above are taken as a title.", path, first_number)
    for number, fields in lines[start:]:
        if len(fields) != len(first_fields):
            cause = f"has {len(fields)} fields, and line {first_number} has {len(first_fields)}"
            raise EarsweepError(f"{path}, line {number}: {cause}. Write one score per line, at its end.")
    return lines[start:]


def read_score_list(path: Path) -> np.ndarray:
    """Read one score per line from the last column, as pyeer does."""
    lines = _lines(path)
    if len(lines[0][1]) > 1:
        if len(lines) == 1:
            raise EarsweepError(f"{path}: has one line of several fields. Write one score per line.")
        log.warning("%s: has %d columns, and the last is taken for the score.", path, len(lines[0][1]))
    return np.array([_score(fields[-1], path, number) for number, fields in lines])


def _label(cell: str, path: Path, line: int) -> bool:
    if (label := _LABELS.get(cell.lower())) is None:
        remedy = "Write 1 for genuine and 0 for impostor."
        raise EarsweepError(f"{path}, line {line}: `{cell}` is no class. {remedy}")
    return label


def read_score_table(path: Path) -> Scores:
    """Read labelled scores: a CSV with a header, or bob.measure's two columns of class and score."""
    columns = next((names for names in _CLASS_COLUMNS if has_columns(path, ("score", *names))), None)
    if columns is None:
        try:
            lines = _lines(path)
        except EarsweepError:
            lines = []
        if not lines or len(lines[0][1]) != 2 or lines[0][1][0] not in ("1", "+1", "-1"):
            raise EarsweepError(
                f"{path}: has no header with the columns score and genuine, nor those of bob.bio.base. "
                "Add the header, or give two lists as --genuine and --impostor."
            )
        rows = [(number, {"genuine": label, "score": score}) for number, (label, score) in lines]
    subject = cache(clean_label)
    numbers: dict[str, int] = {}
    values, labels, people = [], [], []
    for line, row in rows if columns is None else read_table(path, ("score", *columns)):
        values.append(_score(row["score"], path, line))
        if columns and len(columns) == 2:
            people.append([numbers.setdefault(subject(row[name]), len(numbers)) for name in columns])
            labels.append(people[-1][0] == people[-1][1])
        else:
            labels.append(_label(row["genuine"], path, line))
    if len(set(labels)) < 2:
        missing = "impostor" if any(labels) else "genuine"
        raise EarsweepError(f"{path}: has no {missing} score. An EER needs both.")
    return Scores(np.array(values), np.array(labels), np.array(people) if people else None)
