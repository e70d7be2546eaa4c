"""Find the header and clean the cells of a table, allowing for the ways that people save one."""

import csv
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TABLE_BYTES
from earsweep.data.csv_reader import HEAD_BYTES, CsvReader, Header, decode, read_blocks, require_size
from earsweep.settings.parse import column_name

if TYPE_CHECKING:
    import pyarrow as pa

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # lines; a title and notes may stand above the header

_ESCAPED = r"^'('*[-=+@\t\r])"  # the group is how the cell started before `escape_formula`
_COMMENT = re.compile(r"#+(\s|$)|(%|//)\s|sep=", re.IGNORECASE)  # `#12` and `#N/A` are labels


def read_text(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> str:
    """Read a UTF-8 file of at most `max_bytes`, with or without a byte order mark."""
    require_size(path, max_bytes)
    return decode(path.read_bytes(), path)


def first_lines(path: Path) -> list[str]:
    """Return the lines among which a header is looked for, without reading the rest of the file."""
    return decode(next(read_blocks(path, HEAD_BYTES), b""), path).split("\n", HEADER_WITHIN)[:HEADER_WITHIN]


def clean_label(cell: str) -> str:
    """Normalise Unicode and whitespace, so that labels that look the same count as one subject."""
    return unicodedata.normalize("NFC", "".join(filter(str.isprintable, " ".join(cell.split()))))


def clean_path(cell: str) -> str:
    """Normalise a path from a table, and turn backslashes into slashes."""
    return posixpath.normpath(cell.replace("\\", "/"))


def clean_labels(cells: Sequence[str]) -> list[str]:
    """Apply `clean_label` to a column. One look at its joined text shows that most columns are clean."""
    text = "|".join(["", *cells, ""])
    is_clean = text.isascii() and text.isprintable() and not any(part in text for part in ("  ", " |", "| "))
    return list(cells if is_clean else map(cache(clean_label), cells))


def clean_paths(cells: Sequence[str]) -> list[str]:
    """Apply `clean_path` to a column, likewise."""
    text = "/".join(["", *(cell.removeprefix("/") for cell in cells), ""])
    is_clean = not any(part in text for part in ("\\", "//", "/./", "/../"))
    return list(cells if is_clean else map(clean_path, cells))


def split_line(line: str, separator: str) -> list[str]:
    """Return the trimmed cells of one of a file's first lines."""
    cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `write_csv` puts before text that a spreadsheet would run."""
    return re.sub(_ESCAPED, r"\1", cell) if cell.startswith("'") else cell


def is_comment(line: str) -> bool:
    """Recognise a comment, and the line `sep=;` that tells Excel the separator."""
    return bool(_COMMENT.match(line.lstrip(' "')))


def _as_header(lines: Sequence[str], number: int, required: Sequence[str]) -> Header | None:
    """Read a line as a header with the required columns. `numpy.savetxt` writes a # before it."""
    line = lines[number - 1]
    for separator in SEPARATORS + " ":
        cells = split_line(line.lstrip("#").strip(" "), separator)
        names = [column_name(unescape_formula(cell)) for cell in cells]
        if not set(required) <= set(names):
            continue
        # A title or a comment may mention the columns, so then the rows have to fit too.
        rows = (row.strip(" ") for row in lines[number:] if row.strip() and not is_comment(row))
        widths = {len(split_line(row, separator)) for row in rows}
        if separator == " ":
            is_table = {"path", "subject"} <= set(names) or {"path_a", "path_b"} <= set(names)
            fits = is_table and widths == {len(names)}
        else:
            is_prose = is_comment(line) or any(cell.count(" ") > 1 for cell in cells)
            fits = not (is_prose and widths and widths.isdisjoint({len(names), sum(map(bool, names))}))
        if fits:
            return Header(number, separator, names)
    return None


def require_unique(path: Path, names: Sequence[str], needed: Sequence[str]) -> None:
    """Raise if a header's `names` hold one of the `needed` ones twice."""
    if twice := [name for name in needed if name and names.count(name) > 1]:
        raise EarsweepError(f"{path}: has two columns named `{twice[0]}`. Rename one.")


def find_header(path: Path, required: Sequence[str]) -> Header | None:
    """Return the first line that names all the required columns, or None. Comments are tried last."""
    lines = first_lines(path)
    for number in sorted(range(1, len(lines) + 1), key=lambda number: is_comment(lines[number - 1])):
        if header := _as_header(lines, number, required):
            require_unique(path, header.names, header.names)
            return header
    return None


def has_columns(path: Path, names: Sequence[str]) -> bool:
    """Return whether the file has a header with these columns."""
    return find_header(path, names) is not None


def _blank(column: "pa.Array") -> np.ndarray:
    import pyarrow.compute as pc

    return pc.binary_length(column).to_numpy() == 0


def _trimmed(column: "pa.Array") -> "pa.Array":
    """Trim a column's cells, and apply `unescape_formula` to them."""
    import pyarrow.compute as pc

    column = pc.utf8_trim_whitespace(column)
    is_escaped = pc.any(pc.starts_with(column, "'")).as_py()
    return pc.replace_substring_regex(column, _ESCAPED, r"\1") if is_escaped else column


def _repeats_header(columns: "dict[str, pa.Array]") -> np.ndarray:
    """Mark the rows that repeat the header, as in files that were joined."""
    import pyarrow as pa
    import pyarrow.compute as pc

    found = np.array(True)
    for name, column in columns.items():
        forms = [mark + name.replace("_", gap) for gap in "_ -" for mark in ("", "\ufeff")]
        found = found & pc.is_in(pc.utf8_lower(column), pa.array(forms)).to_numpy(zero_copy_only=False)
        if not found.any():
            break
    return found


def read_batches(
    path: Path, header: Header, required: Sequence[str] = ()
) -> "Iterator[tuple[np.ndarray, dict[str, pa.Array]]]":
    """Yield the rows below the header in batches: their line numbers, and each named column as trimmed text.

    Empty rows and repeated headers are left out. A `required` cell must be filled, and lie on one line.
    """
    import pyarrow.compute as pc

    reader = CsvReader(path, header)
    for lines, cells in reader:
        cells = [*map(_trimmed, cells)]
        columns = {name: column for name, column in zip(header.names, cells, strict=True) if name}
        kept = ~(reduce(np.logical_and, map(_blank, cells)) | _repeats_header(columns))
        for name in required:
            for line in lines[kept & _blank(columns[name])][:1]:
                raise reader.error(line, f"`{name}` is empty; fill it in or remove the line.")
            if (row := pc.index(pc.match_substring(columns[name], "\n"), True).as_py()) >= 0:
                cause = f"`{name}` runs over lines"
                raise reader.error(lines[row], f"{cause}; close its quote or remove the line.")
        if not kept.all():
            columns = {name: column.filter(kept) for name, column in columns.items()}
        if kept.any():
            yield lines[kept], columns


def as_list(column: "pa.Array") -> list[str]:
    """Return a column's cells. Equal cells share one string, which keeps a long table small."""
    encoded = column.dictionary_encode()
    return encoded.dictionary.to_numpy(zero_copy_only=False)[encoded.indices.to_numpy()].tolist()
