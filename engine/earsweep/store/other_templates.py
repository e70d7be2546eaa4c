"""Templates as other systems save them: under other names, with further axes, or unfit for a cosine."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.store.template_formats import KEYS, READERS, Content, load_npz

_TEMPLATE_NAMES = ("template", "features", "feature", "feats", "feat", "embeddings", "embedding")
_SUBJECT_NAMES = ("subjects", "subject", "labels", "label")
_SAMPLED_ROWS = 256
_MIN_SCORE_MATRIX = 8  # rows; a smaller matrix may be symmetric by chance


def _arrays(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield every array of a file that can be loaded without running code."""
    suffix = path.suffix.lower()
    if suffix == ".zarr":
        import zarr

        for name, array in zarr.open_group(path, mode="r", zarr_format=3).arrays():
            yield name, np.asarray(array[...])
    elif suffix == ".parquet":
        from pyarrow import parquet

        table = parquet.read_table(path)
        for name in table.column_names:
            cells = table[name].to_numpy()
            with suppress(ValueError):  # lists of several lengths
                yield name, np.stack(cells) if isinstance(cells[0], np.ndarray) else cells
    else:
        content = load_npz(path) if suffix == ".npz" else READERS[suffix](path)
        yield from ((name, np.asarray(value)) for name, value in content.items() if value is not None)


def read_content(path: Path) -> Content:
    """Read a file. Without `templates`, its one matrix is taken for them, and `labels` for `subjects`."""
    content: dict[str, Any] = {}
    try:
        content = READERS[path.suffix.lower()](path)
    except KeyError:  # Parquet's reader asks for the column
        pass
    except NotImplementedError as error:  # SciPy's answer to HDF5
        remedy = "In MATLAB, save it again with the option -v7."
        raise EarsweepError(f"{path}: is a MAT file of version 7.3, which is not read. {remedy}") from error
    if "templates" in content:
        return content
    arrays = dict(_arrays(path))
    matrices = [
        name for name, each in arrays.items() if each.dtype.kind in "fiub" and each.squeeze().ndim > 1
    ]
    if len(named := [name for name in matrices if name.lower() in _TEMPLATE_NAMES] or matrices) != 1:
        found = f"the matrices {', '.join(named)}" if named else f"no matrix among {', '.join(arrays)[:200]}"
        remedy = "Save one row of numbers per image under the name `templates`."
        raise EarsweepError(f"{path}: has no `templates`, and {found}. {remedy}")
    content = content or {name: array if name in KEYS else None for name, array in arrays.items()}
    subjects = next((arrays[name] for name in _SUBJECT_NAMES if name in arrays), None)
    if "subjects" not in content and subjects is not None and subjects.squeeze().ndim == 1:
        content["subjects"] = subjects.ravel()
    return content | {"templates": arrays[named[0]]}


def as_matrix(values: np.ndarray) -> np.ndarray:
    """Drop further axes of length 1, as in [N, 1, D] or [N, D, 1, 1], and convert booleans to int8."""
    if values.ndim > 2:
        long = [length for length in values.shape if length != 1]
        values = values.reshape(long if len(long) > 1 else (len(values), -1))
    return values.astype(np.int8) if values.dtype == bool else values


def _may_be_packed(values: np.ndarray) -> bool:
    """Recognise packed bits. They fill their type's range evenly, and quantised features do not."""
    if values.dtype.kind not in "iu":
        return False
    if values.dtype == np.uint8:  # even if they are quantised, their zero is unknown
        return bool(values.max() > 1)
    sample, limits = values[:: -(-len(values) // _SAMPLED_ROWS)], np.iinfo(values.dtype)
    quarters = np.histogram(sample.astype(float), 4, (float(limits.min), float(limits.max)))[0]
    return bool(quarters.min() > 0.17 * sample.size and len(np.unique(sample)) > 16)


def require_features(values: np.ndarray, origin: Path) -> None:
    """Raise for another system's matrix whose rows' cosines would not be that system's scores."""
    if _may_be_packed(values):
        raise EarsweepError(
            f"{origin}: its {values.dtype} values may be packed bits, which a cosine would spoil. Give "
            "bits as 2.0 * numpy.unpackbits(x.view('uint8'), axis=1) - 1, whose cosine ranks as the Hamming "
            "distance does. Give quantised features as x.astype('float32'), less their zero point."
        )
    if len(values) == values.shape[1] >= _MIN_SCORE_MATRIX:
        corner = values[:_SAMPLED_ROWS, :_SAMPLED_ROWS].astype(float)
        above, below = (each[np.triu_indices(len(corner), 1)] for each in (corner, corner.T))
        if np.abs(above - below).max() < 1e-3 * above.std():
            raise EarsweepError(
                f"{origin}: is square and symmetric, so it holds scores, and no templates. Give "
                "`evaluate` its genuine and impostor scores, as --genuine and --impostor."
            )
