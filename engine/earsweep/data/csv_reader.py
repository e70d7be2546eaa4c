"""Read the rows of a CSV file in bounded memory: a manifest, labels, a pair list or scores.

pyarrow parses blocks of lines, in threads. It has no way to read a short row, a comment, or a quote after a
space, and its errors have no line numbers. So a block that is not regular goes to Python's `csv`.
"""

import csv
import io
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TABLE_BYTES, size_error
from earsweep.core.parallel import map_ahead

if TYPE_CHECKING:
    import pyarrow as pa

BLOCK_BYTES = 2**21  # parsed at once
HEAD_BYTES = 2**20  # the most that may lie above the first row
_MAX_THREADS = 16

Rows = Iterator[tuple[int, list[str]]]  # the number of each row's last line, and its cells


class Header(NamedTuple):
    """Where a table starts, and how its lines are laid out."""

    line: int  # counted from 1; the rows start below it, so it is 0 for a file with no header
    separator: str
    names: Sequence[str]  # "" for a column without a name


def require_size(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> None:
    """Raise for a file that is too large to read, and for a pipe or a device."""
    if reason := size_error(path, max_bytes):
        raise EarsweepError(f"{path}: is {reason}. Check that it is the right file.")


def decode(data: bytes, path: Path, lines_above: int = 0) -> str:
    """Turn UTF-8 into text with no byte order mark, in which every line end is a line feed."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        lines = error.object[: error.end].splitlines()
        place = f"line {lines_above + len(lines)}, at {lines[-1][-21:].decode(errors='replace')!r}"
        remedy = "Save it as UTF-8 (in Excel: CSV UTF-8)."
        raise EarsweepError(f"{path}: is not UTF-8 text ({place}). {remedy}") from error


def _last_line_start(data: bytes) -> int:
    """Find where the last line starts. A carriage return at the very end may be half of a line end."""
    return data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1


def read_blocks(path: Path, size: int, lines_above: int = 0) -> Iterator[bytes]:
    """Yield a file in blocks of whole lines, of up to `size` bytes, without its first `lines_above` lines."""
    require_size(path)
    with path.open("rb") as file:
        if lines_above:
            file.seek(sum(map(len, file.read(HEAD_BYTES).splitlines(keepends=True)[:lines_above])))
        while len(block := file.read(size)) == size:
            if not (end := _last_line_start(block)):
                raise EarsweepError(f"{path}: has a line of over {size:,} bytes. Write one row per line.")
            file.seek(end - size, io.SEEK_CUR)
            yield block[:end]
        if block:
            yield block


def _filled_lines(block: bytes) -> np.ndarray:
    """Mark the lines of a block that are not empty."""
    ended = block if block.endswith((b"\n", b"\r")) else block + b"\n"
    text = np.frombuffer(ended.replace(b"\r\n", b"\n"), np.uint8)
    return np.diff(np.flatnonzero((text == ord("\n")) | (text == ord("\r"))), prepend=-1) > 1


def has_more_lines(path: Path, header: Header, limit: int) -> bool:
    """Return whether more than `limit` lines that are not empty lie below the header."""
    counts = (np.count_nonzero(_filled_lines(block)) for block in read_blocks(path, HEAD_BYTES, header.line))
    return any(total > limit for total in accumulate(counts))


def _ends_in_quotes(block: bytes, separator: str) -> bool:
    """Tell whether the last line leaves a quote open, which pyarrow would close in silence."""
    block = block.rstrip(b"\r\n")
    line = block[_last_line_start(block) :].decode(errors="replace")
    return next(csv.reader([line + "\n"], delimiter=separator))[-1].endswith("\n")


class CsvReader:
    """Yields the rows below a header in batches: their line numbers, and a list of columns of text.

    A subclass that makes other batches overrides `conversion`, `from_table` and `from_rows`.
    """

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.header = path, header
        self._line = header.line  # the last one that has been read

    def __iter__(self) -> Iterator[Any]:
        import pyarrow as pa

        blocks = read_blocks(self.path, BLOCK_BYTES, self.header.line)
        with closing(map_ahead(self._parse, blocks, min(pa.cpu_count(), _MAX_THREADS))) as parsed:
            for block, filled, table in parsed:
                if table and (batch := self.from_table(table, block, filled)):
                    yield batch
                    self._line += len(filled)
                else:
                    yield self.from_rows(self._rows(block, (later for later, _, _ in parsed)))

    def error(self, line: int, message: str) -> EarsweepError:
        return EarsweepError(f"{self.path}, line {line}: {message}")

    def conversion(self, block: bytes) -> dict[str, Any] | None:
        """Return pyarrow's `ConvertOptions`, with columns named by index, or None if it must not parse."""
        return {"column_types": {str(index): "string" for index in range(len(self.header.names))}}

    def _parse(self, block: bytes) -> "tuple[bytes, Any, pa.Table | None]":
        """Return the block, its `_filled_lines`, and its table if each of those lines is one whole row."""
        import pyarrow as pa
        from pyarrow import csv as arrow

        has_quotes = b'"' in block
        if (has_quotes and b' "' in block) or (options := self.conversion(block)) is None:
            return block, None, None
        names = [*map(str, range(len(self.header.names)))]
        with suppress(pa.ArrowInvalid, csv.Error):
            table = arrow.read_csv(
                pa.py_buffer(block),
                arrow.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
                arrow.ParseOptions(delimiter=self.header.separator, newlines_in_values=has_quotes),
                arrow.ConvertOptions(**options),
            )
            feeds = np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))
            is_plain = feeds == len(table) and block.endswith(b"\n")
            filled = np.ones(feeds, bool) if is_plain else _filled_lines(block)
            is_open = has_quotes and _ends_in_quotes(block, self.header.separator)
            if np.count_nonzero(filled) == len(table) and not is_open:
                return block, filled, table
        return block, None, None

    def from_table(self, table: "pa.Table", block: bytes, filled: np.ndarray) -> Any:
        """Make a batch of a regular block, or return None to have the block read row by row."""
        return self._line + 1 + np.flatnonzero(filled), [column.combine_chunks() for column in table.columns]

    def split(self, lines: Iterator[str]) -> Iterator[list[str]]:
        """Cut lines into rows of cells."""
        return csv.reader(lines, delimiter=self.header.separator, skipinitialspace=True, strict=True)

    def _rows(self, block: bytes, later: Iterator[bytes]) -> Rows:
        """Yield a block's rows. If the last runs on into one of the `later` blocks, that one is read too."""
        waiting: deque[str] = deque()

        def lines() -> Iterator[str]:
            for data in chain([block], later):
                waiting.extend(io.StringIO(decode(data, self.path, self._line)))
                while waiting:
                    self._line += 1
                    yield waiting.popleft()

        start = self._line + 1
        try:
            for cells in self.split(lines()):
                yield self._line, cells
                if not waiting:
                    return
                start = self._line + 1
        except csv.Error as error:
            raise self.error(start, f"is not valid CSV ({error}). Look for a stray quote.") from error

    def require_width(self, line: int, cells: list[str]) -> None:
        """Raise if a row has text beyond the header's last column."""
        if "".join(cells[len(self.header.names) :]).strip():
            cause = f"has more cells than the {'header' if self.header.line else 'first line'}"
            remedy = f"Put quotes around a value that holds {self.header.separator!r}."
            raise self.error(line, f"{cause}. {remedy}")

    def from_rows(self, rows: Rows) -> Any:
        """Make a batch of rows. A short row is filled up with empty cells."""
        import pyarrow as pa

        width = len(self.header.names)
        lines, flat = [], []
        for line, cells in rows:
            self.require_width(line, cells)
            lines.append(line)
            flat += (cells + [""] * width)[:width]
        return np.array(lines), [pa.array(flat[index::width], pa.string()) for index in range(width)]
