"""Read a score file in blocks of lines, in bounded memory.

pyarrow parses the regular blocks, in threads. A block with anything else in it, such as a comment or a
mistake, is read line by line, which also gives an error its line number.
"""

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from math import isinf, nan
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from earsweep.core import limits
from earsweep.core.errors import EarsweepError
from earsweep.data.score_forms import NO_SCORE, NUMBER, Form, class_of, is_comment, split_fields
from earsweep.data.table import clean_label
from earsweep.store.templates import READABLE

BLOCK_BYTES = 2**21
_HEAD_BYTES = 2**16  # from which the form is told
_MAX_THREADS = 16

_CONTROL = re.compile(rb"[\x00-\x08]")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_SUMMARY = re.compile(r"\b(total|sum|mean|average|median)\b", re.I)  # a spreadsheet's last rows

Columns = list[np.ndarray]  # the scores, NaN where one failed; then the labels, or the two subjects' numbers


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


def _decode(data: bytes, path: Path, lines_above: int) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = lines_above + data.count(b"\n", 0, error.start) + 1
        remedy = "Save it as UTF-8 (in Excel: CSV UTF-8)."
        raise EarsweepError(f"{path}: is not UTF-8 text (line {line}). {remedy}") from error


def _require_text(head: bytes, path: Path) -> None:
    """Raise for a file with control characters. Text in UTF-16 has them too, and needs other advice."""
    if _CONTROL.search(head) and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise EarsweepError(
            f"{path}: is a binary file of a kind that is not read. Save scores as CSV or plain text, or one "
            f"class of them as .npy. Save templates as {READABLE}."
        )


def _blocks(file: BinaryIO, path: Path, size: int, quoted: bool = False) -> Iterator[bytes]:
    """Yield the rest of a file in blocks of whole lines, which with `quoted` end outside of quotes."""
    while len(block := file.read(size)) == size:
        if not (end := block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1):
            raise EarsweepError(f"{path}: has a line of over {size:,} bytes. Write one score per line.")
        if quoted and b'"' in block:
            cut, quotes = end, block.count(b'"', 0, end)
            while quotes % 2:
                previous = block.rfind(b"\n", 0, block.rfind(b'"', 0, cut)) + 1
                cut, quotes = previous, quotes - block.count(b'"', previous, cut)
            end = cut or end
        file.seek(end - size, io.SEEK_CUR)
        yield block[:end]
    if block:
        yield block


class ScoreReader:
    """Reads one file, whose form `tell_form` finds in its first lines."""

    def __init__(self, path: Path, tell_form: Callable[[Path, list[str]], Form], decimals: Decimals) -> None:
        if reason := limits.size_error(path, limits.MAX_TABLE_BYTES):
            raise EarsweepError(f"{path}: is {reason}. Check that it is the right file.")
        with path.open("rb") as file:
            _require_text(file.read(_HEAD_BYTES), path)
            file.seek(0)
            head = next(_blocks(file, path, _HEAD_BYTES), b"")
        body = head.removeprefix(codecs.BOM_UTF8)
        lines = io.StringIO(_decode(body, path, 0), newline="").readlines()
        self._form = tell_form(path, lines)
        self._offset = len(head) - len("".join(lines[self._form.start :]).encode())
        self._path = path
        self._decimals = decimals
        self.subjects: dict[str, int] = {}  # the number of each one that has been read
        self._code = cache(self._subject if len(self._form.classes) == 2 else self._label)

    def _label(self, cell: str) -> int:
        """Return 1 for genuine, 0 for impostor and -1 for anything else."""
        return -1 if (genuine := class_of(cell)) is None else genuine

    def _subject(self, cell: str) -> int:
        """Return the subject's number, or -1 for an empty cell."""
        name = clean_label(cell)
        return self.subjects.setdefault(name, len(self.subjects)) if name else -1

    def _parse(self, block: bytes, decimal_comma: bool) -> tuple[int, Any]:
        """Count a block's lines, and parse it with pyarrow. The table is None unless the block is regular."""
        form = self._form
        lines = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))) or block.count(b"\r")
        has_quotes = b'"' in block
        if has_quotes and (not form.is_csv or b' "' in block):
            return lines, None
        if form.width > 1 and form.has_comments and b"#" in block:
            return lines, None
        if not form.classes and _SUMMARY.search(block[-500:].decode(errors="ignore")):
            return lines, None
        text = pa.dictionary(pa.int32(), pa.string())
        types = {str(form.score): pa.float64()} | {str(column): text for column in form.classes}
        try:
            table = pa.csv.read_csv(
                pa.py_buffer(block),
                pa.csv.ReadOptions(
                    column_names=[*map(str, range(form.width))], use_threads=False, block_size=len(block) + 1
                ),
                pa.csv.ParseOptions(
                    delimiter=form.separator if form.width > 1 else ";", newlines_in_values=has_quotes
                ),
                pa.csv.ConvertOptions(
                    column_types=types,
                    include_columns=[*types],
                    null_values=["NA", "N/A", "#N/A", "None", *[""] * (form.is_csv and bool(form.classes))],
                    decimal_point="," if decimal_comma else ".",
                ),
            )
        except pa.ArrowInvalid:
            return lines, None
        runs_over_lines = has_quotes and len(table) != lines + (not block.endswith((b"\n", b"\r")))
        return lines, None if runs_over_lines else table

    def _from_table(self, table: Any) -> Columns | None:
        """Convert what pyarrow parsed, or return None if a cell in it is wrong."""
        scores, *classes = (column.combine_chunks() for column in table.columns)
        columns = [scores.to_numpy(zero_copy_only=False)]
        for column in classes:
            codes = np.array([*map(self._code, column.dictionary.to_pylist())], np.int32)
            if (codes < 0).any():
                return None
            columns.append(codes.take(column.indices.to_numpy()))
        return None if np.isinf(columns[0]).any() else columns

    def _plain_rows(self, text: io.StringIO, above: int) -> Iterator[tuple[int, list[str]]]:
        form = self._form
        for number, line in enumerate(text, above + 1):
            if (fields := split_fields(line)) and not self._is_header(fields):
                if len(fields) != form.width:
                    cause = f"has {len(fields)} fields, and the first row has {form.width}"
                    remedy = "Write one comparison per line, with nan for a score that is missing."
                    raise EarsweepError(f"{self._path}, line {number}: {cause}. {remedy}")
                yield number, fields

    def _csv_rows(self, text: io.StringIO, above: int) -> Iterator[tuple[int, list[str]]]:
        form = self._form
        reader = csv.reader(text, delimiter=form.separator, skipinitialspace=True, strict=True)
        needed = max((form.score, *form.classes)) + 1
        number = above + 1  # of the line where the next row starts
        try:
            for raw in reader:
                where = f"{self._path}, line {number}"
                line, number = number, above + reader.line_num + 1
                cells = [cell.strip(" \t\r\n\xa0\ufeff") for cell in raw]
                if not any(cells) or (form.has_comments and is_comment(cells[0])):
                    continue
                if any(cells[form.width :]):
                    remedy = f"Put quotes around a value that holds {form.separator!r}."
                    raise EarsweepError(f"{where}: has more cells than the header. {remedy}")
                if len(cells) < needed:
                    raise EarsweepError(f"{where}: has fewer cells than the header. Complete or remove it.")
                if number > line + 1 and any(self._holds_a_row(cell) for cell in cells):
                    raise csv.Error("a cell runs over rows")
                if not self._is_header(cells):
                    yield line, cells
        except csv.Error as error:
            cause = f"is not valid CSV ({error}) at or just above line {number}"
            raise EarsweepError(f"{self._path}: {cause}. Look for a stray quote.") from error

    def _is_header(self, cells: list[str]) -> bool:
        """Tell whether a row repeats the header, as in files that were joined."""
        form = self._form
        name = form.header[form.score] if form.header and len(cells) > form.score else ""
        return name[:1].isalpha() and cells[form.score].lstrip("\ufeff").lower() == name

    def _holds_a_row(self, cell: str) -> bool:
        """Tell the work of two stray quotes from a name with a line break in it."""
        first, *others = (part.split(self._form.separator) for part in cell.splitlines() or [""])
        numbers = any(NUMBER.fullmatch(field.strip()) for fields in (first, *others) for field in fields)
        return bool(others) and numbers and cell.count(self._form.separator) >= self._form.width - 1

    def _from_lines(self, block: bytes, above: int) -> Columns:
        form = self._form
        text = io.StringIO(_decode(block, self._path, above), newline="")
        scores, codes = [], []
        for line, cells in (self._csv_rows if form.is_csv else self._plain_rows)(text, above):
            if not form.classes and _SUMMARY.fullmatch(cells[0].rstrip(":")):
                raise EarsweepError(
                    f"{self._path}, line {line}: `{cells[0]}` is no comparison. Remove the line."
                )
            scores.append(self._decimals.parse(cells[form.score], self._path, line))
            for column in form.classes:
                codes.append(self._code(cells[column]))
                if codes[-1] < 0:
                    no_class = f"`{cells[column][:80]}` is no class. Write 1 for genuine and 0 for impostor."
                    no_subject = "a subject is empty. Fill it in, or remove the line."
                    fault = no_class if len(form.classes) == 1 else no_subject
                    raise EarsweepError(f"{self._path}, line {line}: {fault}")
        return [np.array(scores, float), *np.array(codes, np.int32).reshape(len(scores), len(form.classes)).T]

    def _parsed(self) -> Iterator[tuple[bytes, int, Any]]:
        """Yield each block with its number of lines and its table, while threads parse the next ones."""
        threads = min(pa.cpu_count(), _MAX_THREADS)
        waiting: deque[tuple[bytes, Future[tuple[int, Any]]]] = deque()
        with self._path.open("rb") as file, ThreadPoolExecutor(threads) as pool:
            file.seek(self._offset)
            for block in _blocks(file, self._path, BLOCK_BYTES, quoted=self._form.is_csv):
                waiting.append((block, pool.submit(self._parse, block, self._decimals.has_comma)))
                if len(waiting) > 2 * threads:
                    block, parsed = waiting.popleft()
                    yield block, *parsed.result()
            for block, parsed in waiting:
                yield block, *parsed.result()

    def read(self) -> Iterator[Columns]:
        """Yield the columns of each block."""
        above = self._form.start
        for block, lines, table in self._parsed():
            yield (self._from_table(table) if table else None) or self._from_lines(block, above)
            above += lines
