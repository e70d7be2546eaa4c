"""A template file as a folder of Parquet shards, each of which is a template file by itself.

`_earsweep.json` lists the shards and holds the whole `about`. Parquet libraries skip it for its underscore.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from earsweep.core.errors import EarsweepError, require_regular
from earsweep.store.atomic import (
    SHARD_RECORD,
    atomic_folder,
    atomic_write,
    is_partial,
    remove_partial_files,
    write_text,
)
from earsweep.store.folder import Record, require_readable
from earsweep.store.template_formats import (
    COLUMNS,
    OPTIONAL_COLUMNS,
    Content,
    is_our_parquet,
    parquet_bytes,
    parse_parquet,
)

if TYPE_CHECKING:
    from earsweep.store.templates import TemplateFile

FORMAT, VERSION = "earsweep template shards", 1
_DIGITS = 5
_SHARD = re.compile(r"part-[a-z]?\d{5,}\.parquet")
_REMEDY = "Restore it from a copy, or run `embed` again with --overwrite."


def shard_name(number: int) -> str:
    """Name a shard so that names sort as their numbers do: `part-99999`, then `part-a100000`."""
    digits = f"{number:0{_DIGITS}}"
    letter = chr(ord("a") + len(digits) - _DIGITS - 1) if len(digits) > _DIGITS else ""
    return f"part-{letter}{digits}.parquet"


def _on_disk(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _SHARD.fullmatch(path.name))


def is_shard_folder(path: Path) -> bool:
    """Return whether the path is a folder of our shards, even an unfinished or damaged one."""
    return path.is_dir() and ((path / SHARD_RECORD).exists() or any(map(is_our_parquet, _on_disk(path)[:1])))


def shard_record(path: Path) -> Record | None:
    """Return the contents of a folder's `_earsweep.json`, or None if that file is missing or invalid."""
    require_regular(path / SHARD_RECORD)
    try:
        record = json.loads((path / SHARD_RECORD).read_bytes())
        if record["format"] != FORMAT:
            return None
        require_readable(path, record["format_version"], VERSION)
        is_valid = (
            isinstance(record["complete"], bool)
            and isinstance(record["about"], dict)
            and record["shard_rows"] > 0
            and (record["shards"] or not record["complete"])
            and all(
                shard["name"] == shard_name(number) and shard["rows"] > 0 and "crc32" in shard
                for number, shard in enumerate(record["shards"])
            )
        )
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    return record if is_valid else None


def _finished_record(path: Path) -> Record:
    if (record := shard_record(path)) is None:
        if (path / SHARD_RECORD).exists():
            raise EarsweepError(f"{path / SHARD_RECORD}: is damaged. {_REMEDY}")
        cause = f"lacks {SHARD_RECORD}, which lists its shards"
        raise EarsweepError(f"{path}: {cause}. Restore that file, or run `embed` again with another --out.")
    if not record["complete"]:
        raise EarsweepError(f"{path}: is unfinished. Run its `embed` command again, or wait for it to end.")
    return record


def _listed_files(path: Path, record: Record) -> list[Path]:
    files = [path / shard["name"] for shard in record["shards"]]
    for file in files:
        if not file.is_file():
            raise EarsweepError(f"{file}: this shard is missing. {_REMEDY}")
    return files


def shard_files(path: Path) -> list[Path]:
    """List a folder's shards in order. Raise if it is unfinished or lacks one."""
    return _listed_files(path, _finished_record(path))


def _concatenate(path: Path, record: Record) -> Content:
    total = sum(shard["rows"] for shard in record["shards"])
    templates, start = np.empty(0), 0
    columns: dict[str, list[Any]] = {}
    for file, shard in zip(_listed_files(path, record), record["shards"], strict=True):
        data = file.read_bytes()
        if zlib.crc32(data) != shard["crc32"]:
            raise EarsweepError(f"{file}: this shard is damaged, or is from another run. {_REMEDY}")
        part = parse_parquet(data)
        values = part["templates"]
        if len(values) != shard["rows"]:
            raise EarsweepError(f"{path / SHARD_RECORD}: is damaged. {_REMEDY}")
        if not start:
            templates = np.empty((total, values.shape[1]), values.dtype)
        templates[start : start + len(values)] = values
        for name in filter(part.__contains__, COLUMNS):
            if name not in columns:
                columns[name] = [np.asarray(OPTIONAL_COLUMNS.get(name, "")).item()] * total
            cells = part[name]
            columns[name][start : start + len(values)] = cells.tolist() if name == "quality" else cells
        start += len(values)
    about = json.dumps(record["about"])
    return {"templates": templates, **columns, "encoder": part["encoder"], "about": about}


def read_shards(path: Path) -> Content:
    """Read all shards of a folder as one file. Raise if it is unfinished, or a shard is not as written."""
    record = _finished_record(path)
    while True:
        try:
            return _concatenate(path, record)
        except (EarsweepError, FileNotFoundError):
            before, record = record, _finished_record(path)
            if record == before:  # or else a writer has replaced the folder meanwhile
                raise


def require_only_shards(path: Path) -> None:
    """Raise if the path is a folder that holds anything but our shards, since it is about to be replaced."""
    if not path.is_dir():
        return
    has_record = (path / SHARD_RECORD).exists()
    for entry in sorted(path.iterdir()):
        is_ours = has_record and (entry.name == SHARD_RECORD or _SHARD.fullmatch(entry.name))
        if entry.is_dir() or not (is_ours or is_partial(entry.name)):
            cause = f"holds `{entry.name}`, which is not one of its shards"
            raise EarsweepError(f"{path}: {cause}. Move that away, or write to another folder.")


def _write_record(folder: Path, shard_rows: int, shards: list[Record], about: Mapping[str, Any]) -> None:
    record = {"format": FORMAT, "format_version": VERSION, "complete": bool(shards), "shard_rows": shard_rows}
    write_text(folder / SHARD_RECORD, json.dumps(record | {"shards": shards, "about": about}) + "\n")


def _write_blocks(
    folder: Path, blocks: Iterator["TemplateFile"], shard_rows: int, about: Callable[[], Mapping[str, Any]]
) -> None:
    """Write each block as it arrives, remove what an earlier run left, and mark the folder complete."""
    shards: list[Record] = []
    for block in blocks:
        data = parquet_bytes(block.content())
        path = folder / shard_name(len(shards))
        if not (path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data):
            with atomic_write(path) as file:
                file.write(data)
        shards.append({"name": path.name, "rows": len(block.paths), "crc32": zlib.crc32(data)})
    names = {shard["name"] for shard in shards}
    for path in _on_disk(folder):
        if path.name not in names:
            path.unlink()
    _write_record(folder, shard_rows, shards, replace(block, about=about()).stored_about)


def write_shards(
    path: Path, blocks: Iterable["TemplateFile"], shard_rows: int, about: Callable[[], Mapping[str, Any]]
) -> None:
    """Write a folder with one shard for each block that has rows. Without any, nothing changes.

    A new or unfinished folder is written in place. A finished folder or a single file stays until its
    successor is complete. The caller holds `lock_output(path)`.

    Args:
        path: The folder.
        blocks: The shards, which are pulled one at a time. Their `about` should list no images.
        shard_rows: The rows of a full shard, which is recorded for later writers.
        about: Gives the whole file's `about`. It is called after the last block.
    """
    require_only_shards(path)
    filled: Iterator[TemplateFile] = (block for block in blocks if len(block.paths))
    if (first := next(filled, None)) is None:
        return
    short = first.stored_about
    filled = chain(iter([first]), filled)  # the list's iterator lets go of the block
    del first
    record = None
    with suppress(EarsweepError):  # a folder of a later release is replaced as any finished one is
        record = shard_record(path)
    if record and not record["complete"]:
        remove_partial_files(path)
        _write_record(path, shard_rows, [], short)
        _write_blocks(path, filled, shard_rows, about)
        return
    has_output = path.is_file() or (path / SHARD_RECORD).exists()
    with atomic_folder(path) as folder:  # so that no folder is ever without its record
        _write_record(folder, shard_rows, [], short)
        if has_output:
            _write_blocks(folder, filled, shard_rows, about)
    if not has_output:
        _write_blocks(path, filled, shard_rows, about)


def rewrite_shards(path: Path, file: "TemplateFile") -> None:
    """Replace a folder of shards by a whole file, in shards of the same size."""
    count = len(file.paths)
    rows = record["shard_rows"] if (record := shard_record(path)) else count
    about = {key: value for key, value in file.about.items() if not isinstance(value, list | tuple)}
    short = replace(file, about=about)
    blocks = (short.take([*range(start, min(start + rows, count))]) for start in range(0, count, rows))
    write_shards(path, blocks, rows, lambda: file.about)
