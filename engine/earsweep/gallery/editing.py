"""Change the rows of a gallery's file, and leave all else as it is stored, whichever tool stored it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError, first_line
from earsweep.gallery.enrolment import OWN_ABOUT
from earsweep.store.atomic import atomic_remove
from earsweep.store.containers import ARRAY_FORMATS, Arrays
from earsweep.store.shards import is_shard_folder, require_only_shards
from earsweep.store.template_formats import COLUMNS, METADATA, text_cells, write_table
from earsweep.store.templates import TemplateFile, write_templates


@dataclass(frozen=True)
class _Edit:
    """A gallery before and after. Its first rows are the `kept` rows of before, and the others are new."""

    before: TemplateFile
    kept: list[int]
    after: TemplateFile
    is_merged: bool  # whether the rows were pooled, so that none is kept as it was

    @property
    def added(self) -> int:
        return len(self.after.paths) - len(self.kept)

    def columns(self) -> Arrays:
        """Return earsweep's own columns, except where another tool uses the name for something else."""
        after = self.after
        columns = {"paths": np.array(after.paths), "subjects": np.array(after.subjects), **after.columns}
        own = {name: cells for name, cells in columns.items() if name not in self.before.other_keys}
        return own | {"templates": after.templates}

    def is_dropped(self, name: str) -> bool:
        """Tell whether pooling ends one of earsweep's own columns, which is about single images."""
        return name in self.before.columns and name not in self.after.columns

    def metadata(self) -> dict[str, str]:
        """Return the `about` to write. Another tool's stays as it is."""
        return {"about": json.dumps(self.after.stored_about)} if self.after.is_from_embed else {}


def _appended(stored: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Append rows in the stored type. Numbered subjects become text only if a new one is no such number."""
    if not len(new):
        return stored
    if stored.dtype.kind in "UTO":
        new = new.astype(str if stored.dtype.kind == "U" else stored.dtype)
    elif new.dtype.kind != "U":
        new = new.astype(stored.dtype) if stored.dtype.kind == "f" else new
    elif stored.dtype.kind == "S":
        new = np.char.encode(new)
    else:
        with suppress(ValueError, OverflowError):
            if text_cells(numbers := new.astype(stored.dtype)) == new.tolist():
                return _appended(stored, numbers)
        stored = np.array(text_cells(stored), str)
    return np.concatenate([stored, new.reshape(len(new), *stored.shape[1:])])


def _edited_foreign_array(name: str, values: np.ndarray, edit: _Edit) -> np.ndarray:
    """Edit another tool's array. One with a value for each entry follows its rows, and any other stays."""
    count, width = edit.before.templates.shape
    subjects = set(edit.before.subjects)
    if count not in values.shape:
        if len(subjects) > 1 and len(subjects) in values.shape and subjects != set(edit.after.subjects):
            raise ValueError(f"`{name}`, which may have a value for each subject")
        return values
    if count in values.shape[1:] or count == 1 or (count == width and values.dtype.kind == "f"):
        raise ValueError(f"`{name}`, which may or may not have a row for each entry")
    if edit.is_merged:
        raise ValueError(f"`{name}`, whose rows cannot be pooled")
    if not edit.added:
        return values[edit.kept]
    if values.dtype.kind not in "fUTSO":
        raise ValueError(f"`{name}`, of {values.dtype}, which has no blank for a new entry")
    blank = np.full((edit.added, *values.shape[1:]), np.nan if values.dtype.kind == "f" else "")
    return _appended(values[edit.kept], blank)


def _edited_arrays(stored: Arrays, edit: _Edit) -> Arrays:
    count, columns = len(edit.before.paths), edit.columns()
    if "templates" not in stored or len(stored["templates"]) != count:
        raise ValueError("its templates in another layout than `templates`, one to a row")
    edited = {}
    for name, values in stored.items():
        is_row_vector = count > 1 and values.shape == (1, count)  # as MATLAB stores a list
        values = values.T if is_row_vector else values
        if name in METADATA:
            pass
        elif name == "templates" and edit.is_merged:
            values = columns[name].reshape(-1, *values.shape[1:])
        elif name in columns and values.ndim:
            values = _appended(values[edit.kept], columns[name][len(edit.kept) :])
        elif name in columns or edit.is_dropped(name):
            continue
        else:
            values = _edited_foreign_array(name, values, edit)
        edited[name] = values.T if is_row_vector else values
    return edited | {name: cells for name, cells in columns.items() if name not in edited}


def _as_column(cells: np.ndarray) -> Any:
    import pyarrow as pa

    if cells.ndim == 1:
        return pa.array(cells)
    return pa.FixedSizeListArray.from_arrays(cells.ravel(), cells.shape[1])


def _appended_column(stored: Any, new: np.ndarray) -> Any:
    """Append to an Arrow column, as `_appended` does to an array."""
    import pyarrow as pa

    with suppress(pa.ArrowException):
        cast = _as_column(new).cast(stored.type)
        if new.dtype.kind != "U" or text_cells(cast.to_pylist()) == new.tolist():
            return pa.chunked_array([*stored.chunks, cast])
    if new.dtype.kind != "U":
        raise ValueError(f"a column of {stored.type}, which cannot take the new values")
    return pa.array([*text_cells(stored.to_pylist()), *new.tolist()])


def _edit_parquet(path: Path, edit: _Edit) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    if path.is_dir():
        raise ValueError("another tool's folder of Parquet files")
    table, columns = parquet.read_table(path), edit.columns()
    if "templates" not in table.column_names:
        raise ValueError("its templates under another name than `templates`")
    fields, edited = [], []
    for field, stored in zip(table.schema, table.take(pa.array(edit.kept, "int64")).columns, strict=True):
        if field.name == "templates" and edit.is_merged:
            stored = _as_column(columns.pop(field.name))
        elif field.name in columns:
            new = columns.pop(field.name)[len(edit.kept) :]
            stored = _appended_column(stored, new) if edit.added else stored
        elif edit.is_dropped(field.name):
            continue
        elif edit.is_merged:
            raise ValueError(f"`{field.name}`, whose rows cannot be pooled")
        elif edit.added:
            stored = pa.chunked_array([*stored.chunks, pa.nulls(edit.added, field.type)])
            field = field.with_nullable(True)
        fields.append(field.with_type(stored.type))
        edited.append(stored)
    metadata = (table.schema.metadata or {}) | {key.encode(): text for key, text in edit.metadata().items()}
    table = pa.Table.from_arrays(edited, schema=pa.schema(fields, metadata))
    for name, cells in columns.items():
        table = table.append_column(name, pa.array(cells))
    write_table(path, table)


def _require_one_copy(path: Path) -> None:
    """Raise if the change would miss another name of the gallery, or a part that lies elsewhere."""
    if path.is_file() and (names := path.stat().st_nlink) > 1:
        cause = f"has {names} hard links, and the others would keep the old gallery"
        raise EarsweepError(f"{path}: {cause}. Make those symbolic links, or copies of their own.")
    if link := next(filter(Path.is_symlink, path.rglob("*")), None):
        cause = "is a link, and what it leads to would keep the old gallery"
        raise EarsweepError(f"{link}: {cause}. Link to the whole of {path} instead.")


def edit_gallery(path: Path, before: TemplateFile, kept: list[int] | None, after: TemplateFile) -> None:
    """Rewrite a gallery at one stroke. Raise if that would lose anything that another tool has stored.

    Args:
        path: The gallery, whose lock the caller holds.
        before: What it holds.
        kept: The rows of `before` that `after` begins with, or None if the rows were pooled.
        after: What it is to hold.
    """
    _require_one_copy(path)
    edit, suffix = _Edit(before, kept or [], after, kept is None), path.suffix.lower()
    try:
        if suffix in ARRAY_FORMATS:
            read, write = ARRAY_FORMATS[suffix]
            write(path, _edited_arrays(read(path), edit), edit.metadata())
        elif is_shard_folder(path):
            write_templates(path, after)
        else:
            _edit_parquet(path, edit)
    except ValueError as error:
        remedy = "Change it with the tool that wrote it, or enrol this file into a new --gallery."
        raise EarsweepError(f"{path}: holds {first_line(error)}, so it is not changed. {remedy}") from error


def delete_gallery(path: Path, file: TemplateFile) -> None:
    """Remove a gallery that has no entry left. Raise if it holds anything that another tool has stored."""
    _require_one_copy(path)
    others = [*file.other_keys, *(key for key in file.about if key not in OWN_ABOUT)]
    if is_shard_folder(path):
        require_only_shards(path)
    elif path.is_dir():
        others += {part.name for part in path.iterdir()} - {"zarr.json", "templates", *COLUMNS}
    if others:
        cause = f"would be deleted with its last subject, and holds `{others[0]}` too"
        raise EarsweepError(f"{path}: {cause}. Save what you need, and delete it yourself.")
    atomic_remove(path)
