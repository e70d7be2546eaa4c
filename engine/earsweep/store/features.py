"""The Zarr store that `extract` writes: raw activations, one array per layer, one row per sample.

Three things keep an unfinished or damaged store from being read as numbers: a missing chunk reads as
NaN, every chunk has a checksum, and the record says `complete` only after the last write.
"""

import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from earsweep.core.errors import EarsweepError, first_line, require_regular_tree
from earsweep.store.folder import OutputFolder, Record
from earsweep.store.score_files import WRITE_ALL, write_text_array

CHUNK_BYTES = 16 * 2**20
_DAMAGE = (ValueError, KeyError, TypeError, FileNotFoundError)


class FeatureStore(OutputFolder):
    """The output of `extract`: a Zarr group whose attributes are the folder's record."""

    format = "earsweep feature store"
    marker = "zarr.json"
    contents = ("layers", "samples")

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._array = cache(self._open_array)

    def _wrap(self, record: Record) -> Record:
        return {"zarr_format": 3, "node_type": "group", "attributes": record}

    def _unwrap(self, stored: Record) -> Record:
        return stored["attributes"]

    def migrated(self, record: Record) -> Record:
        """Older stores do not list the people whom the model learned from."""
        if record.get("complete"):
            record.setdefault("trained_people", [])
        return record

    def _open_array(self, name: str, writable: bool = False) -> zarr.Array:
        array = zarr.open_array(self.path / name, mode="r+" if writable else "r", zarr_format=3)
        return array.with_config(WRITE_ALL)

    def _damaged(self, name: str, cause: str) -> EarsweepError:
        remedy = "Run its `extract` command again to repair it."
        return EarsweepError(f"{self.path / name}: the store is damaged ({cause}). {remedy}")

    def finished_record(self) -> Record:
        """Return the record. Raise if `extract` has not finished."""
        require_regular_tree(self.path)
        record = self.record()
        if not record["complete"]:
            raise EarsweepError(f"{self.path}: the store is unfinished. Run its `extract` command again.")
        return record

    def save_columns(self, columns: Mapping[str, Sequence[str]]) -> None:
        """Write the sample table, as `samples/path`, `samples/subject` and so on."""
        shutil.rmtree(self.path / "samples", ignore_errors=True)
        group = zarr.create_group(self.path / "samples", attributes={"columns": list(columns)})
        for number, (name, values) in enumerate(columns.items()):
            write_text_array(group, _column_key(number, name), values)

    def columns(self) -> dict[str, list[str]]:
        """Read the sample table."""
        try:
            names = zarr.open_group(self.path / "samples", mode="r").attrs["columns"]
            assert isinstance(names, list)
            arrays = {name: self._array(f"samples/{_column_key(k, name)}") for k, name in enumerate(names)}
            if any(array.nchunks_initialized < array.nchunks for array in arrays.values()):
                raise self._damaged("samples", "a chunk is missing")
            return {name: np.asarray(array[:]).tolist() for name, array in arrays.items()}
        except _DAMAGE as error:
            raise self._damaged("samples", first_line(error)) from error

    def prepare_layer(self, name: str, shape: Sequence[int], dtype: str, batch: int) -> np.ndarray:
        """Create the layer's array, or check the existing one. Return a mask of its intact rows."""
        key = f"layers/{name}"
        require_regular_tree(self.path / key)
        intact = np.zeros(shape[0], bool)
        try:
            array = self._array(key, writable=True)
        except _DAMAGE:
            self._create_layer(name, shape, dtype, batch)
            return intact
        self.remove_partial_chunks(name)
        for chunk in (self.path / key).glob("c.*"):
            start = int(chunk.name.split(".")[1]) * array.chunks[0]
            rows = slice(start, start + array.chunks[0])
            try:
                values = np.asarray(array[rows])
                intact[rows] = np.isfinite(values).reshape(len(values), -1).all(1)
            except _DAMAGE:
                chunk.unlink()
        return intact

    def remove_partial_chunks(self, name: str = "") -> None:
        """Delete the temporary files of interrupted writes, for one layer or for all."""
        for partial in (self.path / "layers" / name).rglob("*.partial"):
            partial.unlink()

    def _create_layer(self, name: str, shape: Sequence[int], dtype: str, batch: int) -> None:
        # Batches and chunks are powers of two, so a batch writes whole chunks.
        max_rows = max(1, CHUNK_BYTES // (prod(shape[1:]) * np.dtype(dtype).itemsize))
        if not (self.path / "layers" / "zarr.json").exists():
            zarr.create_group(self.path / "layers")
        zarr.create_array(
            self.path / "layers" / name,
            shape=tuple(shape),
            chunks=(min(batch, 1 << max_rows.bit_length() - 1), *shape[1:]),
            dtype=dtype,
            fill_value=np.nan,
            compressors=Crc32cCodec(),
            chunk_key_encoding={"name": "default", "separator": "."},
            overwrite=True,
        )

    def write(self, name: str, start: int, values: np.ndarray) -> None:
        self._array(f"layers/{name}", writable=True)[start : start + len(values)] = values

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Read the given rows (ascending) of a layer. Raise if a chunk is missing or damaged."""
        key = f"layers/{name}"
        consecutive = rows[-1] - rows[0] + 1 == len(rows)
        try:
            array = self._array(key)
            values = np.asarray(array[rows[0] : rows[-1] + 1] if consecutive else array.oindex[rows])
        except (*_DAMAGE, IndexError) as error:
            raise self._damaged(key, first_line(error)) from error
        # `extract` writes no NaN, and a chunk holds whole rows: one value per row reveals a missing chunk.
        if len(values) != len(rows) or np.isnan(values.reshape(len(rows), -1)[:, 0]).any():
            raise self._damaged(key, "a chunk is missing")
        return values


def _column_key(number: int, name: str) -> str:
    """Return a column's array name. A name that may not be a safe file name is replaced by its number."""
    return name if name.isidentifier() and not name.startswith("_") else f"column-{number}"
