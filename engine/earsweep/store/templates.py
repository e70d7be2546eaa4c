"""Template files: `.npz`, `.zarr`, `.parquet` and `.mat`. Reading one runs no code from it."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError, first_line, missing_extra
from earsweep.store.atomic import atomic_folder, atomic_write, write_arrays
from earsweep.store.folder import require_readable

FORMAT, VERSION = "earsweep templates", 1
SUFFIXES = (".npz", ".zarr", ".parquet", ".mat")
DTYPES = {"fp16": np.float16, "fp32": np.float32, "int8": np.int8}
_COLUMNS = ("paths", "subjects")
_METADATA = ("encoder", "about")

Content = dict[str, Any]  # templates, paths, subjects, encoder, and `about` as JSON text


@dataclass(frozen=True)
class TemplateFile:
    """The contents of a template file: one template, path and subject per image."""

    templates: np.ndarray  # [N, D], as stored
    paths: Sequence[str]
    subjects: Sequence[str]  # empty text where unknown
    encoder: str = ""  # the encoder's fingerprint; empty in other systems' files
    about: Mapping[str, Any] = field(default_factory=dict)

    def floats(self, rows: Any = slice(None)) -> np.ndarray:
        """Return fp32 templates whose inner product is the score. Other systems' get unit length."""
        values = self.templates[rows].astype(np.float32)
        if self.about.get("format") == FORMAT:
            return values / np.float32(self.about["scale"])
        return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-30)


def is_template_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and (path.is_file() or (path / "templates").is_dir())


def require_library(path: Path) -> None:
    """Raise if the suffix is unknown or its library is missing. Call this before any long work."""
    if path.suffix.lower() not in SUFFIXES:
        raise EarsweepError(f"{path}: a template file's name ends in {', '.join(SUFFIXES)}.")
    if path.suffix.lower() == ".parquet":
        try:
            import pyarrow  # noqa: F401
        except ModuleNotFoundError as error:
            raise missing_extra("pyarrow", "parquet") from error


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
    cells = {name: np.array(content[name], object)[:, None] for name in _COLUMNS}
    values = values.astype("f4") if values.dtype == "f2" else values  # MATLAB has no built-in half type
    with atomic_write(path) as file:
        savemat(file, content | cells | {"templates": values})


def _read_mat(path: Path) -> Content:
    from scipy.io import loadmat

    def text(cell: Any) -> Any:
        return "".join(map(str, cell.ravel())) if isinstance(cell, np.ndarray) else str(cell).rstrip()

    saved = loadmat(path)
    columns = {name: [*map(text, saved[name].ravel())] for name in _COLUMNS if name in saved}
    metadata = {name: text(saved[name]) for name in _METADATA if name in saved}
    return {**columns, "templates": saved["templates"], **metadata}


_FORMATS: dict[str, tuple[Callable[[Path, Content], None], Callable[[Path], Content]]] = {
    ".npz": (lambda path, content: write_arrays(path, **content), _read_npz),
    ".zarr": (_write_zarr, _read_zarr),
    ".parquet": (_write_parquet, _read_parquet),
    ".mat": (_write_mat, _read_mat),
}


def write_templates(path: Path, file: TemplateFile) -> None:
    """Write a template file in the format that the suffix names."""
    about = json.dumps({"format": FORMAT, "format_version": VERSION, **file.about})
    write, _ = _FORMATS[path.suffix.lower()]
    write(path, vars(file) | {"paths": [*file.paths], "subjects": [*file.subjects], "about": about})


def _strings(cells: Iterable[object]) -> list[str]:
    return [cell.decode() if isinstance(cell, bytes) else str(cell) for cell in cells]


def read_templates(path: Path) -> TemplateFile:
    """Read and validate a template file in the format that the suffix names."""
    require_library(path)
    path.stat()  # a missing file raises its own error
    _, read = _FORMATS[path.suffix.lower()]
    try:
        content = read(path)
        values = np.asarray(content["templates"])
        about = json.loads(str(content.get("about", "{}")))
        paths = _strings(content.get("paths", range(len(values))))
        subjects = _strings(content.get("subjects", [""] * len(values)))
        if values.ndim != 2 or values.dtype.kind not in "fiu" or not values.size:
            raise ValueError(f"`templates` is {values.dtype} of shape {values.shape}")
        if not len(values) == len(paths) == len(subjects):
            raise ValueError(f"{len(values)} templates, {len(paths)} paths and {len(subjects)} subjects")
        version = about.get("format_version", 0)
    except Exception as error:  # four libraries, each with its own kinds
        raise EarsweepError(
            f"{path}: is no sound template file ({first_line(error)}). It needs `templates`, "
            "one row of numbers per image, and may have `paths` and `subjects` as plain text."
        ) from error
    require_readable(path, version, VERSION)
    if bad := [paths[row] for row in np.flatnonzero(~np.isfinite(values).all(1))]:
        raise EarsweepError(f"{path}: the template of {bad[0]} holds NaN or infinite values. Remove it.")
    return TemplateFile(values, paths, subjects, str(content.get("encoder", "")), about)
