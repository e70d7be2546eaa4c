"""Write scores in formats that other tools read."""

import csv
import io
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from earsweep.store.atomic import atomic_folder, atomic_write, escape_formula, real_path, require_space

Batches = Iterable[tuple[np.ndarray, np.ndarray]]  # [K, 2] samples and [K] scores

# Zarr skips a chunk that equals the fill value unless told otherwise, and the comparison is slow.
WRITE_ALL: Any = {"write_empty_chunks": True}
_CHUNK = 1024  # rows and columns in a chunk of the score matrix


def write_bob_csv(
    path: Path, samples: Iterable[Sequence[str]], batches: Batches, both_directions: bool
) -> None:
    """Write scores as bob.bio.base's CSV, where a pair is genuine if its two subject ids are equal.

    `samples` has each sample's subject id, template id and key. The ids are escaped already.
    """

    def joined(sample: Sequence[str]) -> str:
        csv.writer(text := io.StringIO()).writerow([*sample[:2], escape_formula(sample[2])])
        return text.getvalue().removesuffix("\r\n")

    cells = list(map(joined, samples))
    parts = ("subject_id", "template_id", "key")
    header = [f"{side}_{part}" for side in ("probe", "bio_ref") for part in parts]
    with atomic_write(path) as file:
        file.write(f"{','.join(header)},score\n".encode())
        for pairs, scores in batches:
            for directed in (pairs, pairs[:, ::-1]) if both_directions else (pairs,):
                trials = zip(directed.tolist(), scores.tolist(), strict=True)
                lines = [f"{cells[b]},{cells[a]},{score:.9g}\n" for (a, b), score in trials]
                file.write("".join(lines).encode())


def write_text_array(group: zarr.Group, name: str, values: Iterable[str]) -> None:
    """Write strings to a Zarr group as one checksummed chunk."""
    cells = np.array(list(values), dtype=object)
    chunks = (max(1, len(cells)),)
    array = group.create_array(
        name, shape=cells.shape, chunks=chunks, dtype=str, compressors=Crc32cCodec(), config=WRITE_ALL
    )
    array[:] = cells


def write_matrix(path: Path, columns: Mapping[str, np.ndarray], batches: Batches, row: str) -> None:
    """Write a Zarr group with a symmetric [N, N] `scores`, NaN where two samples were not compared."""
    count = len(columns["path"])
    disk = real_path(path).parent
    require_space(disk, 8 * count**2)  # on a full disk, a memory map kills the process
    with atomic_folder(path) as folder, tempfile.TemporaryFile(dir=disk) as file:
        half = np.memmap(file, np.float32, "w+", shape=(count, count))
        half[:] = np.nan
        for pairs, scores in batches:
            half[pairs[:, 0], pairs[:, 1]] = scores
        attributes = {"format": "earsweep score matrix", "format_version": 1, "row": row}
        group = zarr.create_group(folder, attributes=attributes)
        matrix = group.create_array(
            "scores",
            shape=half.shape,
            chunks=(_CHUNK, _CHUNK),
            dtype="float32",
            fill_value=np.nan,
            compressors=Crc32cCodec(),
        )
        for top in range(0, count, _CHUNK):
            matrix[top : top + _CHUNK] = np.fmax(half[top : top + _CHUNK], half[:, top : top + _CHUNK].T)
        for name in ("path", "subject"):
            write_text_array(group, name, columns[name].tolist())
