"""The containers of template files: `.npz`, `.zarr`, `.parquet`, `.mat` and bare `.npy`.

A reader runs no code from the file. It gives None for each key that is not one of a template file's.
"""

import io
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.store.atomic import atomic_folder, atomic_write, write_arrays

MAX_MAT_BYTES = 2**32 - 2**10  # MAT 5 stores a variable's size, headers included, in 32 bits
# The columns that a file may lack, each with the value for a row of which it is not known.
OPTIONAL_COLUMNS = {
    "quality": np.float32("nan"),
    "sides": np.str_(""),
    "digests": np.str_(""),
    "training": np.str_(""),
}
TEXT_COLUMNS = ("paths", "subjects", "sides", "digests", "training")
COLUMNS = (*TEXT_COLUMNS, "quality")  # one cell per template
METADATA = ("encoder", "about")
KEYS = ("templates", *COLUMNS, *METADATA)

Content = dict[str, Any]  # by key; `about` is JSON text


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
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "UT":
        return cells.tolist()
    cells = cells.tolist() if hasattr(cells, "tolist") else cells
    if not isinstance(cells, Sequence) or isinstance(cells, str | bytes):
        raise ValueError(f"the labels are one {type(cells).__name__}, not a sequence")
    return [*cells] if set(map(type, cells)) <= {str} else [*map(_text, cells)]


def require_fits(path: Path, count: int, width: int, dtype: str) -> None:
    """Raise if the format cannot hold `count` templates of `width` values. Call this before any long work."""
    size = count * width * (1 if dtype == "int8" else 4)  # `.mat` stores fp16 as single
    if path.suffix.lower() == ".mat" and size > MAX_MAT_BYTES:
        cause = f"{count:,} templates take {size / 2**30:.1f} GiB, and a .mat file holds arrays below 4 GiB"
        raise EarsweepError(f"{path}: {cause}. Write .parquet, which MATLAB reads too, or .npz or .zarr.")


def _read_npy(path: Path) -> Content:
    with path.open("rb") as file:
        return {"templates": np.lib.format.read_array(file, allow_pickle=False)}


def load_npz(path: Path, names: Container[str] | None = None) -> Content:
    """Load a `.npz`, or only some `names` in it. The others give None, and so do Python objects."""
    with path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
        content = dict.fromkeys(saved)
        for name in content:
            with suppress(ValueError):
                content[name] = saved[name] if names is None or name in names else None
        return content


def _read_npz(path: Path) -> Content:
    content = load_npz(path, KEYS)
    for name, values in content.items():
        if values is None and name in KEYS and name not in OPTIONAL_COLUMNS:
            raise ValueError(f"`{name}` is damaged, or holds Python objects, which are never unpickled")
    return content


def _write_zarr(path: Path, content: Content) -> None:
    import zarr

    from earsweep.store.score_files import WRITE_ALL, write_text_array

    with atomic_folder(path) as folder:
        group = zarr.create_group(folder, attributes={key: content[key] for key in METADATA})
        values = content["templates"]
        checksum = zarr.codecs.Crc32cCodec()
        chunks = (max(1, 2**22 // values[0].nbytes), values.shape[1])
        group.create_array("templates", data=values, chunks=chunks, compressors=checksum, config=WRITE_ALL)
        for name in filter(content.__contains__, TEXT_COLUMNS):
            write_text_array(group, name, content[name])
        if "quality" in content:
            group.create_array("quality", data=content["quality"], compressors=checksum, config=WRITE_ALL)


def _read_zarr(path: Path) -> Content:
    import zarr

    group = zarr.open_group(path, mode="r", zarr_format=3)  # format 2 may name a pickle codec
    arrays = {name: array for name, array in group.arrays() if name in KEYS}
    if any(array.nchunks_initialized < array.nchunks for array in arrays.values()):
        raise ValueError("a chunk is missing")
    return {**dict.fromkeys(group), **group.attrs, **{name: array[:] for name, array in arrays.items()}}


def _as_table(content: Content) -> Any:
    import pyarrow as pa

    values = content["templates"]
    columns = {name: content[name] for name in COLUMNS if name in content}
    columns["templates"] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return pa.table(columns, metadata={key: content[key] for key in METADATA})


def _store_table(table: Any, sink: Any) -> None:
    from pyarrow import parquet

    # Templates are close to noise, so a dictionary, compression and statistics would only cost time.
    names = [name for name in table.column_names if name != "templates"]
    parquet.write_table(
        table,
        sink,
        use_dictionary=[name for name in names if name in ("subjects", "sides")],
        compression=dict.fromkeys(names, "snappy"),
        write_statistics=names,
        write_page_checksum=True,
    )


def parquet_bytes(content: Content) -> bytes:
    """Return the bytes of a Parquet template file. The same content always gives the same bytes."""
    sink = io.BytesIO()
    _store_table(_as_table(content), sink)
    return sink.getvalue()


def write_table(path: Path, table: Any) -> None:
    """Write an Arrow table that has a column `templates` as Parquet."""
    with atomic_write(path) as file:
        _store_table(table, file)


def _matrix(column: Any) -> np.ndarray:
    """Convert an Arrow column of equally long lists to an [N, D] array."""
    import pyarrow as pa

    chunks = [chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk for chunk in column.chunks]
    if not all(hasattr(chunk, "value_lengths") for chunk in chunks):
        raise ValueError(f"`templates` is {column.type}, not a list for each row")
    if column.null_count:
        raise ValueError(f"{column.null_count} rows have no template")
    lengths = np.concatenate([chunk.value_lengths().to_numpy() for chunk in chunks])
    if lengths.min() != lengths.max():
        raise ValueError(f"the templates have from {lengths.min()} to {lengths.max()} values")
    values = np.concatenate([chunk.flatten().to_numpy(zero_copy_only=False) for chunk in chunks])
    return values.reshape(len(lengths), lengths[0])


def _from_table(table: Any) -> Content:
    content: Content = {key.decode(): text.decode() for key, text in (table.schema.metadata or {}).items()}
    content |= dict.fromkeys(table.column_names)
    content |= {name: table[name].to_pylist() for name in TEXT_COLUMNS if name in table.column_names}
    if "quality" in table.column_names:
        content["quality"] = table["quality"].to_numpy()
    return content | {"templates": _matrix(table["templates"])}


def _read_parquet(path: Path) -> Content:
    from pyarrow import parquet

    return _from_table(parquet.read_table(path, page_checksum_verification=True))


def parse_parquet(data: bytes) -> Content:
    """Read a Parquet template file from its bytes."""
    import pyarrow as pa
    from pyarrow import parquet

    return _from_table(parquet.ParquetFile(pa.BufferReader(data)).read())


def is_our_parquet(path: Path) -> bool:
    """Return whether a Parquet file has the metadata that earsweep writes."""
    from pyarrow import parquet

    try:
        metadata = parquet.read_schema(path).metadata if path.is_file() else None
    except (OSError, ValueError):
        return False
    return all(key.encode() in (metadata or {}) for key in METADATA)


def save_mat(path: Path, variables: Content) -> None:
    """Write a MAT file that has `templates`. MATLAB has no built-in half type, so fp16 becomes single."""
    from scipy.io import savemat

    values = variables["templates"]
    require_fits(path, len(values), values[0].size, values.dtype.name)
    values = values.astype("f4") if values.dtype == "f2" else values
    with atomic_write(path) as file:
        savemat(file, variables | {"templates": values}, oned_as="column", long_field_names=True)


def _write_mat(path: Path, content: Content) -> None:
    cells = {name: np.array(content[name], object)[:, None] for name in TEXT_COLUMNS if name in content}
    save_mat(path, content | cells)


def _read_mat(path: Path) -> Content:
    from scipy.io import loadmat

    def text(cell: Any) -> Any:
        return "".join(text_cells(cell.ravel())) if isinstance(cell, np.ndarray) else _text(cell).rstrip()

    saved = loadmat(path)
    columns = {name: [*map(text, saved[name].ravel())] for name in TEXT_COLUMNS if name in saved}
    metadata = {name: text(saved[name]) for name in METADATA if name in saved}
    return {name: value for name, value in saved.items() if not name.startswith("__")} | columns | metadata


WRITERS: dict[str, Callable[[Path, Content], None]] = {
    ".npz": lambda path, content: write_arrays(path, **content),
    ".zarr": _write_zarr,
    ".parquet": lambda path, content: write_table(path, _as_table(content)),
    ".mat": _write_mat,
}
READERS = {
    ".npz": _read_npz,
    ".zarr": _read_zarr,
    ".parquet": _read_parquet,
    ".mat": _read_mat,
    ".npy": _read_npy,
}
