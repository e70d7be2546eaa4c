"""The contents of a template file, and their validation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError, first_line, require_regular, require_regular_tree
from earsweep.store.atomic import recover
from earsweep.store.folder import require_readable
from earsweep.store.other_templates import as_matrix, read_content, require_features
from earsweep.store.shards import is_shard_folder, read_shards, rewrite_shards
from earsweep.store.template_formats import KEYS, OPTIONAL_COLUMNS, READERS, WRITERS, Content, text_cells

FORMAT, VERSION = "earsweep templates", 1
SUFFIXES = tuple(WRITERS)  # those that can be written
READABLE = ".npy, .npz, .zarr, .parquet or .mat"
_UNREADABLE = (".h5", ".hdf5", ".pt", ".pth", ".pkl", ".pickle", ".safetensors", ".feather", ".arrow", ".bin")
DTYPES = {"fp16": np.float16, "fp32": np.float32, "int8": np.int8}
_MAX_PEAK = 1e12  # from its inverse up to here, sums of squares neither underflow nor overflow in fp32


@dataclass(frozen=True)
class TemplateFile:
    """The contents of a template file: one template, path and subject per image."""

    templates: np.ndarray  # [N, D], as stored
    paths: Sequence[str]  # row numbers from 0, where the file has none
    subjects: Sequence[str]  # empty text where unknown
    encoder: str = ""  # the encoder's fingerprint; empty in other systems' files
    about: Mapping[str, Any] = field(default_factory=dict)
    has_paths: bool = True
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # some of `OPTIONAL_COLUMNS`
    other_keys: tuple[str, ...] = ()  # what another system stored besides, which is not read

    @property
    def is_from_embed(self) -> bool:
        return self.about.get("format") == FORMAT

    @property
    def stored_about(self) -> dict[str, Any]:
        """`about` as it is written, with the format and its version."""
        return {"format": FORMAT, "format_version": VERSION, **self.about}

    def content(self) -> Content:
        """Return what a container stores, by key."""
        content = {"templates": self.templates, "paths": [*self.paths], "subjects": [*self.subjects]}
        content |= {
            name: cells if name == "quality" else cells.tolist() for name, cells in self.columns.items()
        }
        return content | {"encoder": self.encoder, "about": json.dumps(self.stored_about)}

    def take(self, rows: list[int]) -> "TemplateFile":
        """Return a file of these rows."""
        paths = [self.paths[row] for row in rows]
        subjects = [self.subjects[row] for row in rows]
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return replace(self, templates=self.templates[rows], paths=paths, subjects=subjects, columns=columns)

    def column(self, name: str) -> np.ndarray:
        """Return an optional column, with its blank value in every row if the file lacks it."""
        return (
            self.columns[name] if name in self.columns else np.full(len(self.paths), OPTIONAL_COLUMNS[name])
        )

    @property
    def origin(self) -> dict[str, Any]:
        """What two files must share for their scores to mean anything."""
        # Not every file's fingerprint covers a preprocessing that `embed` was given.
        steps = {name: self.about[name] for name in ("align", "orient") if name in self.about}
        return {"encoder": self.encoder, "values": self.templates.shape[1], **steps}

    @cached_property
    def peaks(self) -> np.ndarray:
        """The [N] largest magnitudes of the templates, in float64."""
        if self.templates.dtype == np.float16:  # NumPy is slow in fp16, and magnitudes sort as their bits do
            positive = self.templates.view(np.int16).max(1, initial=0).view(np.uint16)
            negative = self.templates.view(np.uint16).max(1) & 0x7FFF
            return np.maximum(positive, negative).view(np.float16).astype(float)
        return np.maximum(self.templates.max(1).astype(float), -self.templates.min(1).astype(float))

    @cached_property
    def is_extreme(self) -> bool:
        """Whether the square of some template's length lies outside the range of fp32."""
        return bool(((self.peaks > _MAX_PEAK) | (self.peaks > 0) & (self.peaks < 1 / _MAX_PEAK)).any())

    def floats(self, rows: Any = slice(None)) -> np.ndarray:
        """Return fp32 templates whose inner product is the score. Other systems' get unit length."""
        values = self.templates[rows]
        if self.is_extreme:  # scaling by a power of two rounds nothing
            values = np.ldexp(values, -np.frexp(self.peaks[rows])[1][:, None])
        values = values.astype(np.float32)
        if self.is_from_embed and not self.is_extreme:
            return values / np.float32(self.about.get("scale", 1))
        return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-30)


def require_same_origin(a: Path, of_a: Mapping[str, Any], b: Path, of_b: Mapping[str, Any]) -> None:
    """Raise unless two files, given with their `TemplateFile.origin`, come from one encoder."""
    steps = [name for name in ("align", "orient") if name in of_a and name in of_b]
    first, second = (
        f"encoder {origin['encoder'] or 'unnamed'} with {origin['values']} values"
        + "".join(f", --{name} {origin[name]}" for name in steps)
        for origin in (of_a, of_b)
    )
    if first != second:
        raise EarsweepError(
            f"{a} is from {first}, and {b} from {second}. Their scores would "
            "mean nothing. Embed both with one encoder, and the same --align and --orient."
        )


def as_stored(templates: np.ndarray, dtype: np.dtype | type, scale: float) -> np.ndarray:
    """Convert fp32 templates to a file's dtype. `scale` applies to int8 only."""
    values = (templates * np.float32(scale)).round().clip(-127, 127) if dtype == np.int8 else templates
    return values.astype(dtype)


def _has_shards(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and is_shard_folder(path)


def is_template_file(path: Path) -> bool:
    """Return whether the path is to be read as templates. A Zarr group may be a feature store instead.

    Other systems' usual containers count, so that `read_templates` can say which formats it takes.
    """
    if _has_shards(path):
        return True
    if path.is_dir() or path.suffix.lower() == ".zarr":
        return path.suffix.lower() in SUFFIXES and (path / "templates").is_dir()
    return path.suffix.lower() in (*READERS, *_UNREADABLE)


def require_template_suffix(path: Path) -> None:
    """Raise if no template file can be written under this name. Call this before any long work."""
    if path.suffix.lower() not in SUFFIXES:
        raise EarsweepError(f"{path}: a template file's name ends in {', '.join(SUFFIXES)}.")


def write_templates(path: Path, file: TemplateFile) -> None:
    """Write a template file in the format that the suffix names. A folder of shards stays one."""
    if _has_shards(path):
        rewrite_shards(path, file)
    else:
        WRITERS[path.suffix.lower()](path, file.content())


def _optional_columns(content: Content, count: int) -> dict[str, np.ndarray]:
    """Return the optional columns that have the right type and length. Other systems use such names too."""
    given = {name: np.asarray(content[name]).ravel() for name in OPTIONAL_COLUMNS if name in content}
    found = {}
    for name, cells in given.items():
        if len(cells) == count and cells.dtype.kind in ("fiu" if name == "quality" else "UT"):
            found[name] = cells.astype(np.float32) if name == "quality" else cells
    return {name: np.array(c.tolist()) if c.dtype.kind == "T" else c for name, c in found.items()}


def checked_templates(content: Content, origin: Path) -> TemplateFile:
    """Build a template file from its arrays. Raise `ValueError` if their types or shapes are wrong."""
    values = as_matrix(np.asarray(content["templates"]))
    if values.ndim != 2 or values.dtype.kind not in "fiu" or not values.size:
        raise ValueError(f"`templates` is {values.dtype} of shape {values.shape}")
    about = json.loads(str(content.get("about", "{}")))
    require_readable(origin, about.get("format_version", 0), VERSION)
    given = text_cells(content.get("paths", [""] * len(values)))
    subjects = text_cells(content.get("subjects", [""] * len(values)))
    if not len(values) == len(given) == len(subjects):
        hint = "; transpose the templates" if values.shape[1] in (len(given), len(subjects)) else ""
        raise ValueError(f"{len(values)} templates, {len(given)} paths and {len(subjects)} subjects{hint}")
    paths = given if all(given) else [path or str(row) for row, path in enumerate(given)]
    columns = _optional_columns(content, len(values))
    others = tuple(key for key in content if key not in KEYS or key in OPTIONAL_COLUMNS.keys() - columns)
    encoder = str(content.get("encoder", ""))
    file = TemplateFile(values, paths, subjects, encoder, about, any(given), columns, others)
    if len(bad := np.flatnonzero(~np.isfinite(file.peaks))):
        name = given[bad[0]] or f"row {bad[0]} (from 0)"
        remedy = "Remove it, or set it to zero to have it skipped."
        raise EarsweepError(f"{origin}: the template of {name} holds NaN or infinite values. {remedy}")
    if not file.is_from_embed:
        require_features(values, origin)
    return file


def read_templates(path: Path) -> TemplateFile:
    """Read and validate a template file in the format that the suffix names."""
    if path.suffix.lower() not in READERS:
        raise EarsweepError(f"{path}: is no template file of a kind that is read. Save it as {READABLE}.")
    recover(path)
    path.stat()  # a missing file raises its own error
    require_regular(path)
    require_regular_tree(path)
    try:
        read = read_shards if _has_shards(path) else read_content
        return checked_templates(read(path), path)
    except EarsweepError:
        raise
    except Exception as error:  # four libraries, each with its own kinds
        needs = "one row of numbers per image"
        if path.suffix.lower() != ".npy":
            needs = f"`templates`, {needs}, and may have `paths` and `subjects` as plain text or numbers"
        cause = f"is no sound template file ({first_line(error)})"
        raise EarsweepError(f"{path}: {cause}. It needs {needs}.") from error
