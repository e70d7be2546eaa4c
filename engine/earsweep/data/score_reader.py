"""Turn the rows of a score file into numbers."""

import codecs
import re
from collections.abc import Callable, Iterator
from functools import cache
from math import isinf, nan
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.csv_reader import CsvReader, Header, Rows, decode, read_blocks, require_size
from earsweep.data.labels import class_of
from earsweep.data.score_forms import NO_SCORE, NUMBER, Form, is_row, split_fields
from earsweep.data.table import clean_label
from earsweep.store.templates import READABLE

_FORM_BYTES = 2**16  # from which the form is detected

_CONTROL = re.compile(rb"[\x00-\x08]")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_SUMMARY = re.compile(r"\b(total|sum|mean|average|median)\b", re.I)  # a spreadsheet's last rows


class Decimals:
    """Parses scores. `1,204` has a decimal comma only if another score, such as `0,5`, leaves no doubt."""

    def __init__(self) -> None:
        self.has_comma = False
        self._doubtful: dict[str, str] = {}  # the first score that may have thousands, by its mark

    def parse(self, cell: str, path: Path, line: int) -> float:
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if not NUMBER.fullmatch(cell) or isinf(value := float(cell.replace(",", "."))):
            if not cell or NO_SCORE.fullmatch(cell):
                return nan
            remedy = "Write a plain number, or nan for a comparison that failed."
            raise EarsweepError(f"{path}, line {line}: the score `{cell[:80]}` is no finite number. {remedy}")
        if grouped := _THOUSANDS.fullmatch(cell):
            self._doubtful.setdefault(grouped[1], f"{path}, line {line}: in `{cell}`")
        elif "," in cell:
            self.has_comma = True
        return value

    def require_unambiguous(self) -> None:
        """Raise if a mark may separate thousands. Call it after the last score."""
        mark, name = (".", "point") if self.has_comma else (",", "comma")
        if mark in self._doubtful:
            raise EarsweepError(
                f"{self._doubtful[mark]}, the {name} is ambiguous: it may mark thousands or decimals. "
                "Write all scores with a decimal point, and with no thousands separator."
            )


def _require_text(path: Path) -> None:
    """Raise for a file with control characters. Text in UTF-16 has them too, and needs other advice."""
    require_size(path)
    with path.open("rb") as file:
        head = file.read(_FORM_BYTES)
    if _CONTROL.search(head) and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise EarsweepError(
            f"{path}: is a binary file of a kind that is not read. Save scores as CSV or plain text, or one "
            f"class of them as .npy. Save templates as {READABLE}."
        )


class ScoreReader(CsvReader):
    """Reads one file, whose form `find_form` detects in its first lines.

    A batch is a list of arrays: the scores, NaN where one failed, then the labels or two subjects' numbers.
    """

    def __init__(self, path: Path, find_form: Callable[[Path, list[str]], Form], decimals: Decimals) -> None:
        _require_text(path)
        head = decode(next(read_blocks(path, _FORM_BYTES), b""), path)
        self._form = form = find_form(path, head.removesuffix("\n").split("\n"))
        separator = form.separator if form.width > 1 else ";"  # pyarrow trims the spaces around a lone number
        super().__init__(path, Header(form.start, separator, [""] * form.width))
        self._decimals = decimals
        self.subjects: dict[str, int] = {}  # the number of each one that has been read
        self._code = cache(self._subject if len(form.classes) == 2 else self._label)

    def _label(self, cell: str) -> int:
        """Return 1 for genuine, 0 for impostor and -1 for anything else."""
        return -1 if (genuine := class_of(cell)) is None else genuine

    def _subject(self, cell: str) -> int:
        """Return the subject's number, or -1 for an empty cell."""
        name = clean_label(cell)
        return self.subjects.setdefault(name, len(self.subjects)) if name else -1

    def conversion(self, block: bytes) -> dict[str, Any] | None:
        import pyarrow as pa

        form = self._form
        may_have_comment = form.width > 1 and form.has_comments and b"#" in block
        may_have_summary = not form.classes and _SUMMARY.search(block[-500:].decode(errors="ignore"))
        if may_have_comment or may_have_summary or (not form.is_csv and b'"' in block):
            return None
        text = pa.dictionary(pa.int32(), pa.string())
        types = {str(form.score): pa.float64()} | {str(column): text for column in form.classes}
        return {
            "column_types": types,
            "include_columns": [*types],
            "null_values": ["NA", "N/A", "#N/A", "None", *[""] * (form.is_csv and bool(form.classes))],
            "decimal_point": "," if self._decimals.has_comma else ".",
        }

    def from_table(self, table: Any, block: bytes, filled: np.ndarray) -> list[np.ndarray] | None:
        scores, *classes = (column.combine_chunks() for column in table.columns)
        columns = [scores.to_numpy(zero_copy_only=False)]
        for column in classes:
            codes = np.array([*map(self._code, column.dictionary.to_pylist())], np.int32)
            if (codes < 0).any():
                return None
            columns.append(codes.take(column.indices.to_numpy()))
        return None if np.isinf(columns[0]).any() else columns

    def split(self, lines: Iterator[str]) -> Iterator[list[str]]:
        if not self._form.is_csv:
            return map(split_fields, lines)
        return ([cell.strip(" \t\n\xa0\ufeff") for cell in cells] for cells in super().split(lines))

    def require_width(self, line: int, cells: list[str]) -> None:
        form = self._form
        if not form.is_csv and len(cells) != form.width:
            remedy = "Write one comparison per line, with nan for a score that is missing."
            raise self.error(line, f"has {len(cells)} fields, and the first row has {form.width}. {remedy}")
        super().require_width(line, cells)
        if len(cells) <= max((form.score, *form.classes)):
            raise self.error(line, "has fewer cells than the header. Complete or remove it.")

    def _is_header(self, cells: list[str]) -> bool:
        """Tell whether a row repeats the header, as in files that were joined."""
        form = self._form
        name = form.header[form.score] if form.header and len(cells) > form.score else ""
        return name[:1].isalpha() and cells[form.score].lstrip("\ufeff").lower() == name

    def _holds_a_row(self, cell: str) -> bool:
        """Tell the work of two stray quotes from a name with a line break in it."""
        separator = self._form.separator
        parts = cell.replace("\n", separator).split(separator)
        return cell.count(separator) >= self._form.width - 1 and any(
            NUMBER.fullmatch(p.strip()) for p in parts
        )

    def from_rows(self, rows: Rows) -> list[np.ndarray]:
        form = self._form
        scores, codes = [], []
        for line, cells in rows:
            if not is_row(cells, form.has_comments) or self._is_header(cells):
                continue
            self.require_width(line, cells)
            if any("\n" in cell and self._holds_a_row(cell) for cell in cells):
                raise self.error(line, "a cell runs over rows. Look for a stray quote here and above.")
            if not form.classes and _SUMMARY.fullmatch(cells[0].rstrip(":")):
                raise self.error(line, f"`{cells[0]}` is no comparison. Remove the line.")
            scores.append(self._decimals.parse(cells[form.score], self.path, line))
            for column in form.classes:
                codes.append(self._code(cells[column]))
                if codes[-1] < 0:
                    no_class = f"`{cells[column][:80]}` is no class. Write 1 for genuine and 0 for impostor."
                    no_subject = "a subject is empty. Fill it in, or remove the line."
                    raise self.error(line, no_class if len(form.classes) == 1 else no_subject)
        return [np.array(scores, float), *np.array(codes, np.int32).reshape(len(scores), len(form.classes)).T]
