"""The forms of score files, told from their first lines. What is ambiguous there is an error."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data.table import HEADER_WITHIN, SEPARATORS, split_line
from earsweep.settings.parse import column_name

log = logging.getLogger(__name__)

NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity)", re.I | re.ASCII)
# How programs write a missing value, and spreadsheets an error in any language: #N/A, #NV, #DIV/0!, #NAME?.
NO_SCORE = re.compile(r"(?i:[-+]?nan|n/?a|<na>|none|null)|#N/?[A-Z]|#[^\sa-z#]{3,}[!?]|Err:\d+")
# The columns that tell a pair's class: a label, or two subjects as bob.bio.base names them, now and formerly.
_CLASS_COLUMNS = (
    ("genuine",),
    ("probe_subject_id", "bio_ref_subject_id"),
    ("probe_reference_id", "bio_ref_reference_id"),
)
# The same for bob's files without a header, by their width. Four columns are the claimed subject, the real
# subject, the probe and the score; five have the model after the claimed subject.
_BOB_COLUMNS = {2: (0,), 4: (1, 0), 5: (2, 0)}


@dataclass(frozen=True)
class Form:
    """Where a file's scores are. With a `header` it is a CSV; without, blanks separate its fields."""

    start: int  # the number of lines above the first score
    separator: str
    width: int
    score: int  # the column
    classes: tuple[int, ...] = ()  # the column of a label, or those of two subjects
    header: tuple[str, ...] = ()


def split_fields(line: str) -> list[str]:
    """Split a line without a header at blanks and semicolons. A comment has no fields."""
    if line.strip() == '""':  # pandas writes a missing value in a single column so
        return ["nan"]
    fields = (
        line.replace("\N{MINUS SIGN}", "-").replace(";", " ").replace('"', " ").strip().strip(",").split()
    )
    return [] if fields and is_comment(fields[0]) else fields


def is_comment(field: str) -> bool:
    return field.startswith("#") and not NO_SCORE.fullmatch(field)


def _is_score(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or NO_SCORE.fullmatch(cell))


def _headers(lines: list[str]) -> Iterator[tuple[int, str, tuple[str, ...]]]:
    """Yield every way to read one of the first lines as a header: its number, separator and names."""
    for number, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator in SEPARATORS:
            yield number, separator, tuple(map(column_name, split_line(line, separator)))


def _labelled_csv(path: Path, lines: list[str]) -> Form | None:
    for columns in _CLASS_COLUMNS:
        for number, separator, names in _headers(lines):
            if {"score", *columns} <= set(names):
                return _csv(path, number, separator, names, columns)
    return None


def _csv(
    path: Path, line: int, separator: str, names: tuple[str, ...], classes: tuple[str, ...] = ()
) -> Form:
    if twice := [name for name in ("score", *classes) if names.count(name) > 1]:
        raise EarsweepError(f"{path}: has two columns named `{twice[0]}`. Rename one.")
    score = names.index("score") if "score" in names else len(names) - 1
    return Form(line, separator, len(names), score, tuple(map(names.index, classes)), names)


def _list_csv(path: Path, lines: list[str]) -> Form | None:
    """Find a header of several columns above a list. It settles that `1,90` is two cells, and not 1.90."""
    for number, separator, names in _headers(lines):
        line = lines[number - 1].strip()
        is_pandas = number == 1 and line == ",0"
        if not is_pandas and any(map(_is_score, names)):
            return None
        below = next((split_line(text, separator) for text in lines[number:] if text.strip()), [])
        if len(names) < 2 or len(below) < 2 or line.startswith("#"):
            continue
        if separator == "," and ", " in line and names[-1] != "score":  # a title in words
            continue
        if "score" in names and (names[-1] or len(names) == len(below)):
            return _csv(path, number, separator, names)
        if separator == "," and names[-1] and len(names) == len(below) and _is_score(below[-1].strip()):
            return _csv(path, number, separator, names)
    return None


def _plain(lines: list[str]) -> tuple[Form, list[str]] | None:
    """Find the first score of a file whose fields are separated by blanks, and the fields above that line."""
    rows = [(number, fields) for number, line in enumerate(lines) if (fields := split_fields(line))]
    for index, (start, fields) in enumerate(rows[:HEADER_WITHIN]):
        width = len(fields)
        if _is_score(fields[0]) or (width == len(rows[-1][1]) and _is_score(fields[-1])):
            above = [*map(column_name, rows[index - 1][1])] if index else []
            named = len(above) == width and "score" in above
            separator = next((mark for mark in "\t; " if mark in lines[start].strip()), ";")
            return Form(start, separator, width, above.index("score") if named else width - 1), above
    return None


def _require_unambiguous(path: Path, cells: list[str], first_line: bool) -> None:
    """Raise if a list with no header starts with what may be pandas' header, or counts its lines."""
    if first_line and cells[0] == "0" and cells[1:] and "0" not in cells[1:]:
        doubt = f"{path}, line 1: `0` may be a score, or the header that pandas writes."
        remedy = "Remove the line if it is a header, or write it as 0.0."
        if not any(re.fullmatch(r"[-+]?\d+", cell) for cell in cells[1:]):
            raise EarsweepError(f"{doubt} {remedy}")
        log.warning("%s It counts as a score, since others are whole numbers too. %s", doubt, remedy)
    pairs = [re.fullmatch(r"(\d{1,9}),\d+", cell) for cell in cells if not NO_SCORE.fullmatch(cell)]
    counted = [int(pair[1]) for pair in pairs if pair]
    if len(counted) == len(pairs) > 2 and counted == [*range(counted[0], counted[0] + len(counted))]:
        raise EarsweepError(
            f"{path}: `{cells[0]}` may have a decimal comma, or be a line's number and its score. "
            "Start the file with a header: `score` for one column, or `id,score` for two."
        )


def list_form(path: Path, lines: list[str]) -> Form:
    """Tell the form of a list of one class's scores from its first lines."""
    if _labelled_csv(path, lines):
        remedy = "Give it as SCORES, without --genuine and --impostor."
        raise EarsweepError(f"{path}: has a column that tells genuine from impostor. {remedy}")
    if form := _list_csv(path, lines):
        above = list(form.header)
    elif found := _plain(lines):
        form, above = found
        rows = [fields for line in lines[form.start :] if (fields := split_fields(line))]
        if form.width > 1 and len(rows) == 1:
            raise EarsweepError(f"{path}: has one line of several fields. Write one score per line.")
        if form.width == 1 and above != ["score"]:
            _require_unambiguous(path, [fields[0] for fields in rows], first_line=not form.start)
        if above:
            log.info("%s: reading from line %d; the lines above are taken as a title.", path, form.start + 1)
    else:
        remedy = "Write one number per line, or start a CSV with a header that names its `score` column."
        raise EarsweepError(f"{path}: holds no scores. {remedy}")
    if len(above) == form.width and above[form.score] in ("id", "index", "label", "subject"):
        remedy = "Name the column of scores `score`."
        raise EarsweepError(f"{path}: its last column is `{above[form.score]}`, which is no score. {remedy}")
    if form.width > 1 and (len(above) != form.width or "score" not in above):
        log.warning("%s: has %d columns, and the last is taken for the score.", path, form.width)
    return form


def table_form(path: Path, lines: list[str]) -> Form:
    """Tell the form of a file of both classes: a CSV with a header, or bob's two, four or five columns."""
    if labelled := _labelled_csv(path, lines):
        return labelled
    if (found := _plain(lines)) and found[0].width in _BOB_COLUMNS:
        form, above = found
        first = lines[form.start].strip()
        if form.width == 2:
            fits = bool(re.fullmatch(r"[-+]?1(\.0*(e\+0+)?)?", split_fields(first)[0]))
        else:  # names with blanks in them, or a header of other columns, only look like bob's
            fits = form.separator == " " or len(first.strip(";").split(form.separator)) == form.width
            fits &= len(above) != form.width or above[-1] == "score"
        if fits:
            return Form(form.start, form.separator, form.width, form.width - 1, _BOB_COLUMNS[form.width])
    raise EarsweepError(
        f"{path}: has no header with the columns score and genuine, and is none of bob's score files. "
        "Add the header, or give two lists as --genuine and --impostor."
    )
