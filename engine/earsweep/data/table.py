"""Read text and CSV files, allowing for the ways that people and spreadsheets save them."""

import csv
import io
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, reduce
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TABLE_BYTES, size_error
from earsweep.settings.parse import column_name

if TYPE_CHECKING:
    import pyarrow as pa

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # lines; a title and notes may stand above the header
BLOCK = 2**20  # characters that are parsed at once

_GENUINE = "1 +1 1.0 1,0 true t yes y genuine mated match target same"
_IMPOSTOR = (
    "0 -1 0.0 0,0 -1.0 false f no n impostor imposter nonmated non-mated nonmatch non-match mismatch "
    "nontarget non-target different"
)
# Is a pair with this label genuine?
CLASSES = dict.fromkeys(_GENUINE.split(), True) | dict.fromkeys(_IMPOSTOR.split(), False)

_ESCAPED = r"^'('*[-=+@\t\r])"  # the group is how the cell started before `escape_formula`
_COMMENT = re.compile(r"#+(\s|$)|(%|//)\s|sep=", re.IGNORECASE)  # `#12` and `#N/A` are labels


class Header(NamedTuple):
    """Where a table starts, and how its lines are laid out."""

    line: int  # counted from 1; the rows start below it, so it is 0 for a file with no header
    separator: str
    names: Sequence[str]  # "" for a column without a name


@contextmanager
def _opened(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> Iterator[TextIO]:
    if reason := size_error(path, max_bytes):
        raise EarsweepError(f"{path}: is {reason}. Check that it is the right file.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        found = error.object[max(error.start - 20, 0) : error.end].splitlines()[-1].decode(errors="replace")
        remedy = "Save it as UTF-8 (in Excel: CSV UTF-8)."
        raise EarsweepError(f"{path}: is not UTF-8 text (at {found!r}). {remedy}") from error


def read_text(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> str:
    """Read a UTF-8 file of at most `max_bytes`, with or without a byte order mark."""
    with _opened(path, max_bytes) as file:
        return file.read()


def first_lines(path: Path) -> list[str]:
    """Return the lines among which a header is looked for, without reading the rest of the file."""
    with _opened(path) as file:
        return file.read(BLOCK).split("\n", HEADER_WITHIN)[:HEADER_WITHIN]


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


def find_header(path: Path, required: Sequence[str]) -> Header | None:
    """Return the first line that names all the required columns, or None. Comments are tried last."""
    lines = first_lines(path)
    for number in sorted(range(1, len(lines) + 1), key=lambda number: is_comment(lines[number - 1])):
        if header := _as_header(lines, number, required):
            if twice := [name for name in header.names if name and header.names.count(name) > 1]:
                raise EarsweepError(f"{path}: has two columns named `{twice[0]}`. Rename one.")
            return header
    return None


def has_columns(path: Path, names: Sequence[str]) -> bool:
    """Return whether the file has a header with these columns."""
    return find_header(path, names) is not None


def require_header(path: Path, required: Sequence[str]) -> Header:
    """Like `find_header`, but raise if there is none."""
    if header := find_header(path, required):
        return header
    remedy = f"Start it with the line: {','.join(required)}"
    raise EarsweepError(f"{path}: has no header with the columns {' and '.join(required)}. {remedy}")


def has_more_lines(path: Path, header: Header, limit: int) -> bool:
    """Return whether more than `limit` lines that are not empty lie below the header."""
    count = -sum(map(bool, first_lines(path)[: header.line]))
    previous = b"\n"
    with path.open("rb") as file:
        while count <= limit and (block := file.read(BLOCK)):
            data = np.frombuffer(previous + block, np.uint8)
            is_break = (data == ord("\n")) | (data == ord("\r"))
            count += int(np.count_nonzero(is_break[:-1] & ~is_break[1:]))
            previous = block[-1:]
    return count > limit


def _regular_block(text: str, header: Header) -> "list[pa.Array] | None":
    """Parse lines that each hold one row of the header's width, or return None if they do not."""
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    quoted = '"' in text
    if quoted and ' "' in text:  # pyarrow sees no quote after a space
        return None
    names = [str(index) for index in range(len(header.names))]
    data = (text if text.endswith("\n") else text + "\n").encode()
    with suppress(pa.ArrowInvalid):
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            arrow_csv.ParseOptions(delimiter=header.separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        columns = [column.chunk(0) for column in table.combine_chunks().columns]
        left_open = columns[-1][-1].as_py().endswith("\n")
        if not quoted or (len(table) == data.count(b"\n") and not left_open):
            return columns
    return None


def _ragged_block(
    path: Path, text: str, rest: TextIO, header: Header, above: int
) -> "tuple[np.ndarray, list[pa.Array]]":
    """Parse what pyarrow cannot: short rows, and cells that run over lines, which may go on in `rest`."""
    import pyarrow as pa

    width = len(header.names)
    lines = io.StringIO(text).readlines()
    reader = csv.reader(chain(lines, rest), delimiter=header.separator, skipinitialspace=True, strict=True)
    numbers, rows = [above], []
    try:
        while reader.line_num < len(lines):
            cells = next(reader)
            numbers.append(above + reader.line_num)
            if len(cells) > width and "".join(cells[width:]).strip():
                remedy = f"Put quotes around a value that holds {header.separator!r}."
                cause = f"has more cells than the {'header' if header.line else 'first line'}"
                raise EarsweepError(f"{path}, line {numbers[-1]}: {cause}. {remedy}")
            rows += (cells + [""] * width)[:width]
    except csv.Error as error:
        cause = f"is not valid CSV ({error}). Look for a stray quote"
        raise EarsweepError(f"{path}, line {numbers[-1] + 1}: {cause}.") from error
    return np.array(numbers[1:]), [pa.array(rows[index::width], pa.string()) for index in range(width)]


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

    with _opened(path) as file:
        for _ in range(above := header.line):
            file.readline()
        while text := file.read(BLOCK) + file.readline():
            if regular := _regular_block(text, header):
                lines, cells = above + 1 + np.arange(len(regular[0])), regular
            else:
                lines, cells = _ragged_block(path, text, file, header, above)
            above = int(lines[-1])
            cells = [*map(_trimmed, cells)]
            columns = {name: column for name, column in zip(header.names, cells, strict=True) if name}
            kept = ~(reduce(np.logical_and, map(_blank, cells)) | _repeats_header(columns))
            for name in required:
                for row in np.flatnonzero(kept & _blank(columns[name]))[:1]:
                    cause = f"`{name}` is empty; fill it in or remove the line"
                    raise EarsweepError(f"{path}, line {lines[row]}: {cause}.")
                if (
                    not regular
                    and (row := pc.index(pc.match_substring(columns[name], "\n"), True).as_py()) >= 0
                ):
                    cause = f"`{name}` runs over lines; close its quote or remove the line"
                    raise EarsweepError(f"{path}, line {lines[row]}: {cause}.")
            if kept.all():
                yield lines, columns
            elif kept.any():
                yield lines[kept], {name: column.filter(kept) for name, column in columns.items()}


def as_list(column: "pa.Array") -> list[str]:
    """Return a column's cells. Equal cells share one string, which keeps a long table small."""
    encoded = column.dictionary_encode()
    return encoded.dictionary.to_numpy(zero_copy_only=False)[encoded.indices.to_numpy()].tolist()
