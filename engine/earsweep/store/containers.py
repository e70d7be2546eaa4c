"""All that a template file holds, as it is stored, so that it can be written back with other rows.

What cannot be written back as it was raises `ValueError`, whose text names it.
"""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.store.atomic import atomic_folder, write_arrays
from earsweep.store.template_formats import TEXT_COLUMNS, load_npz, save_mat

Arrays = dict[str, np.ndarray]


def read_npz(path: Path) -> Arrays:
    for name, values in (arrays := load_npz(path)).items():
        if not isinstance(values, np.ndarray):
            raise ValueError(f"`{name}`, {'of Python objects' if values is None else 'which is no array'}")
    return arrays


def read_mat(path: Path) -> Arrays:
    from scipy.io import loadmat, whosmat

    for name, _, kind in whosmat(path):
        if kind in ("struct", "object", "opaque", "function", "sparse"):
            raise ValueError(f"`{name}`, a MATLAB {kind}")
    with warnings.catch_warnings():
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        try:
            saved = loadmat(path, mat_dtype=True)
        except (np.exceptions.ComplexWarning, TypeError):
            raise ValueError("complex numbers or MATLAB objects") from None
    if "__function_workspace__" in saved:
        raise ValueError("MATLAB objects")
    return {name: values for name, values in saved.items() if not name.startswith("__")}


def write_mat(path: Path, arrays: Arrays, metadata: dict[str, str]) -> None:
    from scipy.io import whosmat

    # New text goes into cells, since a character matrix would pad it.
    known = {name for name, *_ in whosmat(path)}
    cells = {name: arrays[name].astype(object) for name in TEXT_COLUMNS if name in arrays.keys() - known}
    save_mat(path, arrays | cells | metadata)


def _zarr_arrays(path: Path) -> dict[str, Any]:
    import zarr

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Object at .* is not recognized")  # such files are copied
        members = zarr.open_group(path, mode="r", zarr_format=3, use_consolidated=False).members(None)
    return {name: member for name, member in members if isinstance(member, zarr.Array)}


def read_zarr(path: Path) -> Arrays:
    return {name: np.asarray(array[...]) for name, array in _zarr_arrays(path).items()}


def write_zarr(path: Path, arrays: Arrays, metadata: dict[str, str]) -> None:
    import zarr

    from earsweep.store.score_files import WRITE_ALL

    before = _zarr_arrays(path)

    def arrays_in(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(path).as_posix() in before]

    with atomic_folder(path) as folder:
        shutil.copytree(path, folder, ignore=arrays_in)
        group = zarr.open_group(folder, mode="r+", zarr_format=3, use_consolidated=False)
        group.update_attributes(metadata)
        for name, values in arrays.items():
            options: dict[str, Any] = {"compressors": zarr.codecs.Crc32cCodec(), "config": WRITE_ALL}
            if (old := before.get(name)) is not None:
                options |= {"compressors": old.compressors, "attributes": dict(old.attrs)}
                options["dimension_names"] = old.metadata.dimension_names
                options |= {"fill_value": old.fill_value} if old.dtype == values.dtype else {}
            if values.dtype.kind == "U" and (old is None or old.dtype.kind != "U"):
                values = values.astype("T")
            if values.size and values.ndim:
                rows = max(1, 2**22 // values[:1].nbytes)
                options["chunks"] = (min(rows, len(values)), *values.shape[1:])
            group.create_array(name, data=values, **options)
        if zarr.open_group(path, mode="r", zarr_format=3).metadata.consolidated_metadata:
            zarr.consolidate_metadata(folder)


ARRAY_FORMATS: dict[str, tuple[Callable[[Path], Arrays], Callable[[Path, Arrays, dict[str, str]], None]]] = {
    ".npz": (read_npz, lambda path, arrays, metadata: write_arrays(path, **arrays | metadata)),
    ".mat": (read_mat, write_mat),
    ".zarr": (read_zarr, write_zarr),
}
