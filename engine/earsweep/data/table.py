"""Read text and CSV files, allowing for the ways that people and spreadsheets save them."""

import csv
import io
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TABLE_BYTES, size_error
from earsweep.settings.parse import column_name

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # lines; a title and notes may stand above the header


def read_text(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> str:
    """Read a UTF-8 file of at most `max_bytes`, with or without a byte order mark."""
    if reason := size_error(path, max_bytes):
        raise EarsweepError(f"{path}: is {reason}. Check that it is the right file.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        remedy = "Save it as UTF-8 (in Excel: CSV UTF-8)."
        raise EarsweepError(f"{path}: is not UTF-8 text (byte {error.start}). {remedy}") from error


def clean_label(cell: str) -> str:
    """Normalise Unicode and whitespace, so that labels that look the same count as one subject."""
    return unicodedata.normalize("NFC", "".join(filter(str.isprintable, " ".join(cell.split()))))


def clean_path(cell: str) -> str:
    """Normalise a path from a table, and turn backslashes into slashes."""
    return posixpath.normpath(cell.replace("\\", "/"))


def read_table(path: Path, required: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and cells. The header is the first line with the required columns."""
    lines = io.StringIO(read_text(path)).readlines()
    try:
        start, separator, header = _require_header(path, lines, required)
        reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
        for raw in reader:
            line = start + 1 + reader.line_num
            cells = [cell.strip() for cell in raw]
            if not any(cells) or [*map(column_name, cells)] == header:
                continue
            if any(cells[len(header) :]):
                remedy = f"Put quotes around a value that holds {separator!r}."
                raise EarsweepError(f"{path}, line {line}: has more cells than the header. {remedy}")
            cells += [""] * len(header)
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            for name in required:
                if not row[name] or "\n" in row[name]:
                    cause = "runs over lines; close its quote" if row[name] else "is empty; fill it in"
                    raise EarsweepError(f"{path}, line {line}: `{name}` {cause} or remove the line.")
            yield line, row
    except csv.Error as error:
        raise EarsweepError(f"{path}: is not valid CSV ({error}). Look for a stray quote.") from error


def has_columns(path: Path, names: Sequence[str]) -> bool:
    """Return whether the file has a header with these columns."""
    return _header(read_text(path).split("\n", HEADER_WITHIN), names) is not None


def _header(lines: Sequence[str], required: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """Return the index, separator and names of the first line with the required columns, or None."""
    for start, line in enumerate(lines[:HEADER_WITHIN]):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            if set(required) <= set(header := [*map(column_name, cells)]):
                return start, separator, header
    return None


def _require_header(path: Path, lines: Sequence[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    if found := _header(lines, required):
        if twice := [name for name in found[2] if name and found[2].count(name) > 1]:
            raise EarsweepError(f"{path}: has two columns named `{twice[0]}`. Rename one.")
        return found
    remedy = f"Start it with the line: {','.join(required)}"
    raise EarsweepError(f"{path}: has no header with the columns {' and '.join(required)}. {remedy}")
