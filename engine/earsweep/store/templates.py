"""Template files: `.npz`, `.zarr`, `.parquet`, `.mat` and bare `.npy`. Reading one runs no code from it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import (
    EarsweepError,
    first_line,
    missing_extra,
    require_regular,
    require_regular_tree,
)
from earsweep.store.atomic import atomic_folder, atomic_write, write_arrays
from earsweep.store.folder import require_readable

FORMAT, VERSION = "earsweep templates", 1
SUFFIXES = (".npz", ".zarr", ".parquet", ".mat")  # those that can be written
DTYPES = {"fp16": np.float16, "fp32": np.float32, "int8": np.int8}
MAX_MAT_BYTES = 2**32 - 2**10  # MAT 5 stores a variable's size, headers included, in 32 bits
_MAX_PEAK = 1e12  # from its inverse up to here, sums of squares neither underflow nor overflow in fp32
_COLUMNS = ("paths", "subjects")
_METADATA = ("encoder", "about")

Content = dict[str, Any]  # templates, paths, subjects, encoder, and `about` as JSON text


@dataclass(frozen=True)
class TemplateFile:
    """The contents of a template file: one template, path and subject per image."""

    templates: np.ndarray  # [N, D], as stored
    paths: Sequence[str]  # row numbers from 0, where the file has none
    subjects: Sequence[str]  # empty text where unknown
    encoder: str = ""  # the encoder's fingerprint; empty in other systems' files
    about: Mapping[str, Any] = field(default_factory=dict)
    has_paths: bool = True

    @property
    def is_from_embed(self) -> bool:
        return self.about.get("format") == FORMAT

    def take(self, rows: list[int]) -> "TemplateFile":
        """Return a file of these rows."""
        paths = [self.paths[row] for row in rows]
        subjects = [self.subjects[row] for row in rows]
        return replace(self, templates=self.templates[rows], paths=paths, subjects=subjects)

    @cached_property
    def peaks(self) -> np.ndarray:
        """The [N] largest magnitudes of the templates, in float64."""
        if self.templates.dtype == np.float16:  # NumPy is slow in fp16, and magnitudes sort as their bits do
            positive = self.templates.view(np.int16).max(1, initial=0).view(np.uint16)
            negative = self.templates.view(np.uint16).max(1) & 0x7FFF
            return np.maximum(positive, negative).view(np.float16).astype(float)
        return np.maximum(self.templates.max(1).astype(float), -self.templates.min(1).astype(float))

    @cached_property
    def _is_extreme(self) -> bool:
        return bool(((self.peaks > _MAX_PEAK) | (self.peaks > 0) & (self.peaks < 1 / _MAX_PEAK)).any())

    def floats(self, rows: Any = slice(None)) -> np.ndarray:
        """Return fp32 templates whose inner product is the score. Other systems' get unit length."""
        values = self.templates[rows]
        if self._is_extreme:  # scaling by a power of two rounds nothing
            values = np.ldexp(values, -np.frexp(self.peaks[rows])[1][:, None])
        values = values.astype(np.float32)
        if self.is_from_embed and not self._is_extreme:
            return values / np.float32(self.about.get("scale", 1))
        return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-30)


def is_template_file(path: Path) -> bool:
    """Return whether the path is to be read as templates. A Zarr group may be a feature store instead."""
    if path.is_dir() or path.suffix.lower() == ".zarr":
        return path.suffix.lower() in SUFFIXES and (path / "templates").is_dir()
    return path.suffix.lower() in _READERS


def require_library(path: Path) -> None:
    """Raise if the suffix is unknown or its library is missing. Call this before any long work."""
    if path.suffix.lower() not in SUFFIXES:
        raise EarsweepError(f"{path}: a template file's name ends in {', '.join(SUFFIXES)}.")
    if path.suffix.lower() == ".parquet":
        try:
            import pyarrow  # noqa: F401
        except ModuleNotFoundError as error:
            raise missing_extra("pyarrow", "parquet") from error


def require_fits(path: Path, count: int, width: int, dtype: str) -> None:
    """Raise if the format cannot hold `count` templates of `width` values. Call this before any long work."""
    size = count * width * (1 if dtype == "int8" else 4)  # `.mat` stores fp16 as single
    if path.suffix.lower() == ".mat" and size > MAX_MAT_BYTES:
        cause = f"{count:,} templates take {size / 2**30:.1f} GiB, and a .mat file holds arrays below 4 GiB"
        raise EarsweepError(f"{path}: {cause}. Write .parquet, which MATLAB reads too, or .npz or .zarr.")


def _read_npy(path: Path) -> Content:
    with path.open("rb") as file:
        return {"templates": np.lib.format.read_array(file, allow_pickle=False)}


def _read_npz(path: Path) -> Content:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
        return {name: saved[name] for name in saved if name in ("templates", *_COLUMNS, *_METADATA)}


def _write_zarr(path: Path, content: Content) -> None:
    import zarr

    from earsweep.store.score_files import WRITE_ALL, write_text_array

    with atomic_folder(path) as folder:
        group = zarr.create_group(folder, attributes={key: content[key] for key in _METADATA})
        values = content["templates"]
        checksum = zarr.codecs.Crc32cCodec()
        chunks = (max(1, 2**22 // values[0].nbytes), values.shape[1])
        group.create_array("templates", data=values, chunks=chunks, compressors=checksum, config=WRITE_ALL)
        for name in _COLUMNS:
            write_text_array(group, name, content[name])


def _read_zarr(path: Path) -> Content:
    import zarr

    group = zarr.open_group(path, mode="r", zarr_format=3)  # format 2 may name a pickle codec
    arrays = {name: array for name, array in group.arrays() if name in ("templates", *_COLUMNS)}
    if any(array.nchunks_initialized < array.nchunks for array in arrays.values()):
        raise ValueError("a chunk is missing")
    return {**group.attrs, **{name: array[:] for name, array in arrays.items()}}


def _write_parquet(path: Path, content: Content) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    values = content["templates"]
    columns = {name: content[name] for name in _COLUMNS}
    columns["templates"] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    with atomic_write(path) as file:
        table = pa.table(columns, metadata={key: content[key] for key in _METADATA})
        parquet.write_table(table, file, write_page_checksum=True)


def _read_parquet(path: Path) -> Content:
    from pyarrow import parquet

    table = parquet.read_table(path, page_checksum_verification=True)
    content: Content = {key.decode(): text.decode() for key, text in (table.schema.metadata or {}).items()}
    content |= {name: table[name].to_pylist() for name in _COLUMNS if name in table.column_names}
    return content | {"templates": np.stack(table["templates"].to_numpy())}


def _write_mat(path: Path, content: Content) -> None:
    from scipy.io import savemat

    values = content["templates"]
    require_fits(path, len(values), values.shape[1], values.dtype.name)
    cells = {name: np.array(content[name], object)[:, None] for name in _COLUMNS}
    values = values.astype("f4") if values.dtype == "f2" else values  # MATLAB has no built-in half type
    with atomic_write(path) as file:
        savemat(file, content | cells | {"templates": values})


def _read_mat(path: Path) -> Content:
    from scipy.io import loadmat

    def text(cell: Any) -> Any:
        return "".join(text_cells(cell.ravel())) if isinstance(cell, np.ndarray) else _text(cell).rstrip()

    saved = loadmat(path)
    columns = {name: [*map(text, saved[name].ravel())] for name in _COLUMNS if name in saved}
    metadata = {name: text(saved[name]) for name in _METADATA if name in saved}
    return {**columns, "templates": saved["templates"], **metadata}


_WRITERS: dict[str, Callable[[Path, Content], None]] = {
    ".npz": lambda path, content: write_arrays(path, **content),
    ".zarr": _write_zarr,
    ".parquet": _write_parquet,
    ".mat": _write_mat,
}
_READERS = {
    ".npz": _read_npz,
    ".zarr": _read_zarr,
    ".parquet": _read_parquet,
    ".mat": _read_mat,
    ".npy": _read_npy,
}


def write_templates(path: Path, file: TemplateFile) -> None:
    """Write a template file in the format that the suffix names."""
    about = json.dumps({"format": FORMAT, "format_version": VERSION, **file.about})
    content = {"templates": file.templates, "paths": [*file.paths], "subjects": [*file.subjects]}
    _WRITERS[path.suffix.lower()](path, content | {"encoder": file.encoder, "about": about})


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return str(cell)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell  # a NumPy scalar, an array or a tensor
    if isinstance(cell, list | tuple):
        if len(cell) != 1:
            raise ValueError(f"a row has {len(cell)} labels, not one")
        return _text(cell[0])
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, float):
        return "" if isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None else str(cell)


def text_cells(cells: Any) -> list[str]:
    """Turn a column of labels into text: 1.0 is "1", bytes are UTF-8, and None and NaN are empty."""
    cells = cells.tolist() if hasattr(cells, "tolist") else cells
    if not isinstance(cells, Sequence) or isinstance(cells, str | bytes):
        raise ValueError(f"the labels are one {type(cells).__name__}, not a sequence")
    return [*map(_text, cells)]


def checked_templates(content: Content, origin: Path) -> TemplateFile:
    """Build a template file from its arrays. Raise `ValueError` if their types or shapes are wrong."""
    values = np.asarray(content["templates"])
    if values.ndim != 2 or values.dtype.kind not in "fiu" or not values.size:
        raise ValueError(f"`templates` is {values.dtype} of shape {values.shape}")
    about = json.loads(str(content.get("about", "{}")))
    require_readable(origin, about.get("format_version", 0), VERSION)
    given = text_cells(content.get("paths", [""] * len(values)))
    subjects = text_cells(content.get("subjects", [""] * len(values)))
    if not len(values) == len(given) == len(subjects):
        raise ValueError(f"{len(values)} templates, {len(given)} paths and {len(subjects)} subjects")
    paths = [path or str(row) for row, path in enumerate(given)]
    file = TemplateFile(values, paths, subjects, str(content.get("encoder", "")), about, any(given))
    if len(bad := np.flatnonzero(~np.isfinite(file.peaks))):
        name = given[bad[0]] or f"row {bad[0]} (from 0)"
        remedy = "Remove it, or set it to zero to have it skipped."
        raise EarsweepError(f"{origin}: the template of {name} holds NaN or infinite values. {remedy}")
    return file


def read_templates(path: Path) -> TemplateFile:
    """Read and validate a template file in the format that the suffix names."""
    is_bare = path.suffix.lower() == ".npy"
    if not is_bare:
        require_library(path)
    path.stat()  # a missing file raises its own error
    require_regular(path)
    require_regular_tree(path)
    try:
        return checked_templates(_READERS[path.suffix.lower()](path), path)
    except EarsweepError:
        raise
    except Exception as error:  # four libraries, each with its own kinds
        needs = "one row of numbers per image"
        if not is_bare:
            needs = f"`templates`, {needs}, and may have `paths` and `subjects` as plain text or numbers"
        cause = f"is no sound template file ({first_line(error)})"
        raise EarsweepError(f"{path}: {cause}. It needs {needs}.") from error
