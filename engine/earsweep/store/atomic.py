"""Writes that leave either the old file or the whole new one."""

import csv
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.memory import format_bytes


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Write to a temporary file beside `path`, then rename it. The caller must hold the folder's lock.

    Without `durable` a power cut may corrupt the file. Use that only for files that are checked before reuse.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def write_arrays(path: Path, /, **arrays: Any) -> None:
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read a whole `.npz`, which verifies its checksums. A damaged one raises many kinds of error."""
    with path.open("rb") as file, np.load(file) as saved:
        return dict(saved)


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in chain([header], rows))
    write_text(path, text.getvalue())


def require_absent(path: Path, overwrite: bool, *suffixes: str) -> None:
    """Raise if an output file or Zarr group has the wrong suffix, or would replace what it must not."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise EarsweepError(f"{path}: expected a name that ends in {' or '.join(suffixes)}.")
    if path.is_dir() and not (path / "zarr.json").exists():
        raise EarsweepError(f"{path}: is a folder of yours. Choose another --out.")
    if (path / "layers").is_dir():
        raise EarsweepError(f"{path}: is a feature store. Choose another --out.")
    if path.exists() and not overwrite:
        raise EarsweepError(f"{path}: exists. Choose another --out, or add --overwrite.")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path` to build a folder at, then rename it to `path`."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        yield Path(scratch, "new")
        if path.exists():
            path.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(path)


def require_space(folder: Path, needed: int, hint: str = "") -> None:
    """Raise if the folder's disk has fewer than `needed` bytes free."""
    if needed > (free := shutil.disk_usage(folder).free):
        sizes = f"{format_bytes(needed)} more is needed, and {format_bytes(free)} is free"
        raise EarsweepError(f"{folder}: the disk would be full: {sizes}. Free some space. {hint}".strip())
