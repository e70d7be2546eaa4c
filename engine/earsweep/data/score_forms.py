"""The formats of score files, detected from their first lines. What is ambiguous there is an error."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.labels import class_of
from earsweep.data.table import HEADER_WITHIN, require_unique, split_line
from earsweep.settings.parse import column_name

log = logging.getLogger(__name__)

BLANKS = " "  # as a separator: any run of spaces, tabs and semicolons
NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity)", re.I | re.ASCII)
# How programs write a missing value, and spreadsheets an error in any language: #N/A, #NV, #DIV/0!, #NAME?.
NO_SCORE = re.compile(r"(?i:[-+]?nan|#?n/?a|<na>|none|null|failed)|#N/?[A-Z]|#[^\sa-z#]{3,}[!?]|Err:\d+")
# A comma comes last, since it may be a decimal mark.
_SEPARATORS = ("\t", ";", "|", BLANKS, ",")
_SCORE_NAME = re.compile(r"(match_|cosine_)?(scores?|similarity|distance)(_score)?|cosine|llr")
_NO_SCORE_NAMES = ("id", "index", "label", "subject", "quality", "time")
# The columns that tell a pair's class: a label, or two subjects as bob.bio.base names them, now and formerly.
_CLASS_COLUMNS = (
    ("genuine",),
    ("probe_subject_id", "bio_ref_subject_id"),
    ("probe_reference_id", "bio_ref_reference_id"),
)
# The same for bob's files without a header, by their width. Four columns are the claimed subject, the real
# subject, the probe and the score; five have the model after the claimed subject.
_BOB_COLUMNS = {2: (0,), 4: (1, 0), 5: (2, 0)}
_NAME_IT = "Start the file with a header that names every column, and call the right one `score`."

Rows = list[list[str]]


@dataclass(frozen=True)
class Form:
    """Where a file's scores are."""

    start: int  # the number of lines above the first score
    separator: str
    width: int
    score: int  # the column
    classes: tuple[int, ...] = ()  # the column of a label, or those of two subjects
    header: tuple[str, ...] = ()

    @property
    def is_csv(self) -> bool:
        return self.separator != BLANKS

    @property
    def has_comments(self) -> bool:
        """Whether `#` starts a comment. Below a header with subjects, it may start a name."""
        return not (self.header and self.classes and self.is_csv)


def is_row(cells: list[str], has_comments: bool = True) -> bool:
    """Tell a row from an empty one and from a comment. `#N/A` is a missing score, and starts no comment."""
    return any(cells) and not (has_comments and cells[0].startswith("#") and not NO_SCORE.fullmatch(cells[0]))


def split_fields(line: str, separator: str = BLANKS) -> list[str]:
    """Split a line into its fields. A comment and an empty row have none."""
    line = line.replace("\N{MINUS SIGN}", "-")
    if line.strip() == '""':  # pandas writes a missing value in a single column so
        return ["nan"]
    if separator == BLANKS:
        fields = line.replace(";", " ").replace('"', " ").strip().strip(",").split()
    else:
        fields = split_line(line, separator)
    return fields if is_row(fields) else []


def _is_score(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or NO_SCORE.fullmatch(cell))


def _named_score(path: Path, names: Sequence[str]) -> int | None:
    """Find the column `score`, or else the only one with a name such as `similarity`."""
    require_unique(path, names, ["score"])
    found = [name for name in names if _SCORE_NAME.fullmatch(name)]
    return names.index("score") if "score" in names else names.index(found[0]) if len(found) == 1 else None


def _headers(lines: list[str]) -> Iterator[tuple[int, str, tuple[str, ...]]]:
    """Yield every way to read one of the first lines as a header: its number, separator and names."""
    for number, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator in sorted(_SEPARATORS, key=BLANKS.__eq__):
            cells = split_fields(line) if separator == BLANKS else split_line(line, separator)
            yield number, separator, tuple(map(column_name, cells))


def _labelled_form(path: Path, lines: list[str]) -> Form | None:
    """Find a header that names the score and the class."""
    for columns in _CLASS_COLUMNS:
        for number, separator, names in _headers(lines):
            if not set(columns) <= set(names) or (score := _named_score(path, names)) is None:
                continue
            form = Form(number, separator, len(names), score, tuple(map(names.index, columns)), names)
            if not form.is_csv and {*map(len, _rows(lines, form)[:1])} != {form.width}:
                continue  # a title in words, such as `Genuine scores`
            require_unique(path, names, columns)
            return form
    return None


def _rows(lines: list[str], form: Form) -> Rows:
    return [fields for line in lines[form.start :] if (fields := split_fields(line, form.separator))]


def _row_above(lines: list[str], form: Form) -> list[str]:
    """Return the fields of the line above the first score, if there is one for each column."""
    above = split_fields(lines[form.start - 1], form.separator) if form.start else []
    return above if len(above) == form.width else []


def _csv_form(path: Path, lines: list[str]) -> Form | None:
    """Find a header of several columns above a list. It settles that `1,90` is two cells, and not 1.90."""
    if re.fullmatch(r"[,;\t|]0", lines[0].rstrip()):  # pandas, for a series without a name
        return Form(1, lines[0][0], 2, 1, (), ("", "0"))
    for number, separator, names in _headers(lines):
        line = lines[number - 1].strip()
        if separator == BLANKS or line.startswith("#"):
            continue
        below = next(filter(None, (split_fields(text, separator) for text in lines[number:])), [])
        fits = len(names) == len(below) and any(map(_is_score, below))
        if "score" not in names and any(map(_is_score, split_line(line, separator))):
            if fits or len(names) == 1:
                return None
            continue  # a title with a number
        if len(names) < 2 or len(below) < 2:
            continue
        if separator == "," and ", " in line and "score" not in names and ", " not in lines[-1]:
            continue  # a title in words, above decimal commas
        fits_as_header = fits and (names[-1] or _named_score(path, names) is not None)
        if fits_as_header or ("score" in names and names[-1]):
            return Form(number, separator, len(names), len(names) - 1, (), names)
    return None


def _is_title(fields: list[str], below: Rows) -> bool:
    """Tell a title with a number, such as `Run 3` or `2024 results`, from the rows below it."""
    if len(fields) < 2 or not below:
        return False
    if all(len(row) == 1 for row in below):
        return not all(map(_is_score, fields))
    if not re.fullmatch(r"\d{1,9}", fields[-1]):
        return False
    if fields[0].isalpha() and all(NUMBER.fullmatch(row[0]) for row in below):
        return True
    return len(below) >= 5 and int(fields[-1]) > 1 and not any(row[-1].isdecimal() for row in below)


def _headerless_form(lines: list[str], separator: str) -> Form | None:
    """Find the first row of scores below any title, if the separator fits. The score is the last column."""
    split = {number: fields for number, line in enumerate(lines) if (fields := split_fields(line, separator))}
    rows = [*split.values()]
    for index, (start, fields) in enumerate(islice(split.items(), HEADER_WITHIN)):
        width, body = len(fields), rows[index:]
        is_as_wide = width == len(rows[-1])
        if separator == BLANKS:
            has_score = _is_score(fields[0]) or (is_as_wide and _is_score(fields[-1]))
        else:  # a spreadsheet pads a title with empty cells, and a failed comparison has only one
            is_failed = width > 2 and all(fields[:-1]) and not fields[-1]
            has_score = is_as_wide and width > 1 and (is_failed or any(map(_is_score, fields)))
        if not has_score or _is_title(fields, body[1:]):
            continue
        if separator == BLANKS:
            if 2 * sum(any(map(_is_score, row)) for row in body) < len(body):
                return None
            above = tuple(map(column_name, rows[index - 1])) if index else ()
            return Form(start, separator, width, width - 1, (), above if len(above) == width else ())
        if any(len(row) != width for row in body):
            return None
        filled = [column for column, cells in enumerate(zip(*body, strict=True)) if any(cells)]
        return Form(start, separator, width, filled[-1]) if len(filled) > 1 else None
    return None


def _numbers(cells: Sequence[str]) -> np.ndarray:
    """Return a column's numbers, or none if it is mostly text."""
    found = [float(cell.replace(",", ".")) for cell in cells if NUMBER.fullmatch(cell)]
    words = sum(bool(cell) and not _is_score(cell) for cell in cells)
    return np.array(found if len(found) > words else [])


def _numeric_columns(rows: Rows, width: int) -> dict[int, np.ndarray]:
    columns = zip(*(fields for fields in rows if len(fields) == width), strict=True)
    return {column: values for column, values in enumerate(map(_numbers, columns)) if len(values)}


def _has_fractions(values: np.ndarray) -> bool:
    return bool((values != values.round()).any())


def _ambiguous(path: Path, columns: Sequence[int]) -> EarsweepError:
    listed = " or ".join(f"column {column + 1}" for column in columns[-4:])
    return EarsweepError(f"{path}: the score may be {listed}. {_NAME_IT}")


def _unnamed_score(path: Path, form: Form, rows: Rows) -> int:
    """Take the last column of numbers, unless another is as likely to be the score."""
    if not (numeric := _numeric_columns(rows, form.width)):
        return form.score
    *others, last = numeric
    values = numeric[last]
    if form.header:
        others = [column for column in others if form.header[column].split("_")[-1] not in _NO_SCORE_NAMES]
    if _has_fractions(values):
        others = [column for column in others if _has_fractions(numeric[column])]
    elif others and not any(_has_fractions(numeric[column]) for column in others):
        is_label_or_count = len(np.unique(values)) <= 2 or (np.diff(values) == 1).all()
        follows_ids = last > 1 or (np.diff(numeric[others[0]]) >= 0).all()  # of a pair, or in order
        if follows_ids and not is_label_or_count:
            others = []
    if others or (last != form.score and not _has_fractions(values)):
        raise _ambiguous(path, [*others, last] if others else [last, form.score])
    return last


def _require_unambiguous_column(path: Path, cells: list[str], first_line: bool) -> None:
    """Raise if a list with no header starts with what may be pandas' header, or counts its lines."""
    if first_line and cells[0] == "0" and cells[1:] and "0" not in cells[1:]:
        doubt = f"{path}, line 1: `0` may be a score, or the header that pandas writes."
        remedy = "Remove the line if it is a header, or write it as 0.0."
        if not all(map(str.isdecimal, cells)) or cells != sorted(cells, key=int):
            raise EarsweepError(f"{doubt} {remedy}")
        log.warning("%s It counts as a score, since the list rises from it in whole numbers.", doubt)
    pairs = [re.fullmatch(r"(\d{1,9}),\d+", cell) for cell in cells if not NO_SCORE.fullmatch(cell)]
    counted = [int(pair[1]) for pair in pairs if pair]
    if len(counted) == len(pairs) > 2 and counted == [*range(counted[0], counted[0] + len(counted))]:
        raise EarsweepError(
            f"{path}: `{cells[0]}` may have a decimal comma, or be a line's number and its score. "
            "Start the file with a header: `score` for one column, or `id,score` for two."
        )


def _require_no_gaps(path: Path, lines: list[str], start: int) -> None:
    """Raise if empty lines are scattered over a single column, as a spreadsheet saves its empty cells."""
    is_empty = [not line.strip() for line in lines]
    gaps = [number for number in range(start + 1, len(lines)) if is_empty[number] > is_empty[number - 1]]
    if len({b - a for a, b in pairwise(gaps)}) > 2:
        raise EarsweepError(
            f"{path}, line {gaps[0] + 1}: this empty line and others may be comparisons that failed. "
            "Write nan in them if so, and otherwise remove them."
        )


def _require_no_row_above(path: Path, form: Form, lines: list[str]) -> None:
    """Raise if what passed for a header or a title is a row with a faulty score, going by its names."""
    above = _row_above(lines, form)
    if len(above) < 2 or _named_score(path, [*map(column_name, above)]) is not None:
        return
    if above[form.score] and any(row[0] == above[0] != "" for row in _rows(lines, form)):
        cause = f"the score `{above[form.score][:80]}` is no number"
        raise EarsweepError(
            f"{path}, line {form.start}: {cause}. Write one, or nan for a comparison that failed."
        )


def _headerless_forms(lines: list[str]) -> Iterator[Form]:
    return filter(None, (_headerless_form(lines, separator) for separator in _SEPARATORS))


def list_form(path: Path, lines: list[str]) -> Form:
    """Tell the form of a list of one class's scores from its first lines."""
    if (form := _labelled_form(path, lines)) and (form.is_csv or "score" in form.header):
        remedy = "Give it as SCORES, without --genuine and --impostor."
        raise EarsweepError(f"{path}: has a column that tells genuine from impostor. {remedy}")
    if not (form := _csv_form(path, lines) or next(_headerless_forms(lines), None)):
        remedy = "Write one number per line, or start a CSV with a header that names its `score` column."
        raise EarsweepError(f"{path}: holds no scores. {remedy}")
    _require_no_row_above(path, form, lines)
    rows = _rows(lines, form)
    if form.width > 1 and len(rows) == 1 and not (form.header and form.is_csv):
        raise EarsweepError(f"{path}: has one line of several fields. Write one score per line.")
    score = _named_score(path, form.header)
    if form.width == 1:
        _require_no_gaps(path, lines, form.start)
        if score is None:
            _require_unambiguous_column(path, [fields[0] for fields in rows], first_line=not form.start)
    if score is None:
        score = _unnamed_score(path, form, rows)
    if form.header and form.header[score] in _NO_SCORE_NAMES:
        remedy = "Name the column of scores `score`."
        raise EarsweepError(f"{path}: its last column is `{form.header[score]}`, which is no score. {remedy}")
    if not form.header and any(map(split_fields, lines[: form.start])):
        log.info("%s: reading from line %d; the lines above are taken as a title.", path, form.start + 1)
    return replace(form, score=score)


def _fits_bob(form: Form, lines: list[str]) -> bool:
    """Tell whether a file has bob's columns. One with a header of other columns only looks so."""
    if form.score + 1 not in _BOB_COLUMNS:
        return False
    if (above := _row_above(lines, form)) and all(above) and not _is_score(above[-1]):
        *names, last = map(column_name, above)
        if "score" in names or last in _NO_SCORE_NAMES or (form.is_csv and not _SCORE_NAME.fullmatch(last)):
            return False
    elif form.separator == "," and NUMBER.fullmatch(lines[form.start].strip()):  # `1,25` may be one score
        return False
    return form.score > 1 or class_of(split_fields(lines[form.start], form.separator)[0]) is not None


def table_form(path: Path, lines: list[str]) -> Form:
    """Tell the form of a file of both classes: one with a header, or bob's two, four or five columns."""
    if labelled := _labelled_form(path, lines):
        return labelled
    form = next((form for form in _headerless_forms(lines) if form.score), None)
    if not (form and _fits_bob(form, lines)):
        raise EarsweepError(
            f"{path}: has no header with the columns score and genuine, and is none of bob's score files. "
            "Add the header, or give two lists as --genuine and --impostor."
        )
    _require_no_row_above(path, form, lines)
    numeric = _numeric_columns(_rows(lines, form), form.width)
    if others := [column for column in numeric if column < form.score and _has_fractions(numeric[column])]:
        raise _ambiguous(path, [*others, form.score])
    return replace(form, classes=_BOB_COLUMNS[form.score + 1], header=())
