"""Scores in the forms that other tools read."""

import csv
import io
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from earsweep.store.atomic import atomic_folder, atomic_write, escape_formula

Batches = Iterable[tuple[np.ndarray, np.ndarray]]  # [K, 2] samples and [K] scores

_SIDE = 1024  # of a chunk


def write_bob_csv(path: Path, columns: Mapping[str, np.ndarray], batches: Batches) -> None:
    """bob.bio.base's columns. A pair is genuine when its two subject ids are equal."""

    def cells(subject: str, name: str) -> str:
        csv.writer(text := io.StringIO()).writerow(map(escape_formula, (subject, name, name)))
        return text.getvalue().removesuffix("\r\n")

    samples = list(map(cells, columns["subject"].tolist(), columns["path"].tolist()))
    header = [
        f"{side}_{part}" for side in ("probe", "bio_ref") for part in ("subject_id", "template_id", "key")
    ]
    with atomic_write(path) as file:
        file.write(f"{','.join(header)},score\n".encode())
        for pairs, scores in batches:
            lines = zip(pairs.tolist(), scores.tolist(), strict=True)
            file.write(
                "".join([f"{samples[b]},{samples[a]},{score:.9g}\n" for (a, b), score in lines]).encode()
            )


def write_text_array(group: zarr.Group, name: str, values: Iterable[str]) -> None:
    cells = np.array(list(values), dtype=object)
    array = group.create_array(
        name,
        shape=cells.shape,
        chunks=(max(1, len(cells)),),
        dtype=str,
        compressors=Crc32cCodec(),
        config={"write_empty_chunks": True},
    )
    array[:] = cells


def write_matrix(path: Path, columns: Mapping[str, np.ndarray], batches: Batches, row: str) -> None:
    """A symmetric [N, N] `scores`, NaN where two samples were not compared."""
    count = len(columns["path"])
    with atomic_folder(path) as folder, tempfile.TemporaryFile(dir=path.parent) as file:
        half = np.memmap(file, np.float32, "w+", shape=(count, count))
        half[:] = np.nan
        for pairs, scores in batches:
            half[pairs[:, 0], pairs[:, 1]] = scores
        attributes = {"format": "earsweep score matrix", "format_version": 1, "row": row}
        group = zarr.create_group(folder, attributes=attributes)
        matrix = group.create_array(
            "scores",
            shape=half.shape,
            chunks=(_SIDE, _SIDE),
            dtype="float32",
            fill_value=np.nan,
            compressors=Crc32cCodec(),
        )
        for top in range(0, count, _SIDE):
            matrix[top : top + _SIDE] = np.fmax(half[top : top + _SIDE], half[:, top : top + _SIDE].T)
        for name in ("path", "subject"):
            write_text_array(group, name, columns[name].tolist())
