"""A gallery in memory, to which templates are added and from which subjects are removed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError, suggest
from earsweep.data.samples import SIDES
from earsweep.data.table import clean_paths
from earsweep.gallery.pooling import pool, pooled_entries, take_entries, template_digests
from earsweep.pipeline.labelling import clean_subjects
from earsweep.pipeline.templates import LabelledTemplates
from earsweep.store.rows import Skipped
from earsweep.store.template_formats import OPTIONAL_COLUMNS
from earsweep.store.templates import FORMAT, TemplateFile, as_stored

ALREADY = "already enrolled"
# What a gallery takes from the `about` of a file that is enrolled.
_KEPT = ("format", "scale", "thresholds", "random_weights", "align", "orient", "pooled")
# What `embed` notes for `--update`. It is about single images, and would keep a trace of a removed person.
_NOTES = ("skipped", "fallbacks", "uncertain_side", "low_quality", "inputs", "data", "orientation", "dtype")
OWN_ABOUT = {*_KEPT, "format_version", "precision", "parameters"}


def _in_type_of(own: TemplateFile, new: TemplateFile, path: Path) -> np.ndarray:
    """Convert templates to the dtype of another tool's gallery, in which their lengths do not matter."""
    dtype = own.templates.dtype
    if not new.is_from_embed and np.can_cast(new.templates.dtype, dtype):
        return new.templates.astype(dtype)
    values = new.floats()
    if dtype.kind == "f":
        return values.astype(dtype)
    if dtype.kind == "u" and (values < 0).any():
        raise EarsweepError(f"{path}: its {dtype} holds no negative values. Enrol it into a new --gallery.")
    peak = min(np.iinfo(dtype).max, 2**15 - 1)
    return (values * peak / np.abs(values).max(1, keepdims=True)).round().astype(dtype)


def _members(file: TemplateFile) -> list[list[str]]:
    """List the digests by which each entry's images are known: of their files, and of their templates."""
    if pooled := pooled_entries(file):
        return [entry["members"] for entry in pooled]
    templates = template_digests(file.floats())
    return [[*filter(None, both)] for both in zip(file.column("digests").tolist(), templates, strict=True)]


def _differ_by_rounding(a: TemplateFile, row_a: int, b: TemplateFile, row_b: int) -> bool:
    """Recognise an image that was embedded again, where a file has no digests."""
    step = 1 / a.about["scale"] if a.templates.dtype == np.int8 and a.is_from_embed else 0
    return bool(np.abs(a.floats([row_a]) - b.floats([row_b])).max() <= step + 5e-4)


def _as_pools(file: TemplateFile) -> list[dict[str, Any]]:
    """Return `about["pooled"]`, in which an entry that is not pooled yet is a pool of one."""
    return pooled_entries(file) or [{"images": 1, "length": 1.0, "members": m} for m in _members(file)]


def _unique_paths(paths: list[str]) -> list[str]:
    """Number each path that an earlier entry has, since images from two folders may share a name."""
    taken = set(paths)
    seen: set[str] = set()
    for row, path in enumerate(paths):
        if path in seen:
            paths[row] = next(name for number in count(2) if (name := f"{path} ({number})") not in taken)
            taken.add(paths[row])
        seen.add(path)
    return paths


@dataclass(frozen=True)
class Gallery:
    """The entries of a gallery file. Each method returns a new gallery."""

    path: Path
    file: TemplateFile

    @classmethod
    def of_file(cls, path: Path, file: TemplateFile) -> "Gallery":
        """Take the contents of a gallery file, with clean subjects."""
        about = file.about
        if file.is_from_embed:
            notes = _NOTES if "skipped" in about else ()
            about = {"scale": 1} | {key: value for key, value in about.items() if key not in notes}
        subjects = clean_subjects(file.subjects, file.is_from_embed)
        return cls(path, replace(file, subjects=subjects, about=about))

    @classmethod
    def of_templates(cls, path: Path, templates: LabelledTemplates) -> "Gallery":
        """Take the usable rows of a file that is to be enrolled, with their subjects and sides."""
        file = templates.file
        about = {key: file.about[key] for key in _KEPT if key in file.about and file.is_from_embed}
        file = take_entries(replace(file, about={"scale": 1} | about), templates.rows.tolist())
        columns = dict(file.columns)
        if sides := templates.samples.columns.get("side"):
            columns["sides"] = np.array([SIDES.get(side.lower(), "") for side in sides])
        return cls(path, replace(file, subjects=templates.samples.columns["subject"], columns=columns))

    @property
    def is_pooled(self) -> bool:
        return pooled_entries(self.file) is not None

    def empty_like(self, path: Path) -> "Gallery":
        """Return an empty gallery for templates like these. Another tool's will get unit length in fp32."""
        file = take_entries(self.file, [])
        if not file.is_from_embed:
            about = {"format": FORMAT, "scale": 1}
            file = replace(file, templates=file.templates.astype(np.float32), about=about)
        return Gallery(path, file)

    def rows_without(self, subjects: Sequence[str]) -> list[int]:
        """List the entries of all other subjects. Raise if one of these has none."""
        names = set(subjects)
        if absent := sorted(names.difference(self.file.subjects)):
            hint = suggest(absent[0], set(self.file.subjects[:10_000]))
            raise EarsweepError(f"{self.path}: has no subject `{absent[0]}`, so nothing is changed.{hint}")
        return [row for row, subject in enumerate(self.file.subjects) if subject not in names]

    def take(self, rows: list[int]) -> "Gallery":
        is_all = len(rows) == len(self.file.paths)
        return self if is_all else replace(self, file=take_entries(self.file, rows))

    def stored_as(self, gallery: "Gallery") -> "Gallery":
        """Convert these templates to another gallery's dtype and scale."""
        file, own = self.file, gallery.file
        if not own.is_from_embed:
            if self.is_pooled:
                raise EarsweepError(f"{self.path}: is pooled, and {gallery.path} is not. Pool that first.")
            return replace(self, file=replace(file, templates=_in_type_of(own, file, gallery.path), about={}))
        dtype, scale = own.templates.dtype, own.about["scale"]
        if file.is_from_embed and (file.templates.dtype, file.about["scale"]) == (dtype, scale):
            return self
        about = {**file.about, "format": FORMAT, "scale": scale}
        return replace(
            self, file=replace(file, templates=as_stored(file.floats(), dtype, scale), about=about)
        )

    def split_new(self, gallery: "Gallery") -> tuple["Gallery", list[Skipped]]:
        """Split these entries into those that the gallery lacks, and the others with their reasons."""
        own = gallery.file
        enrolled = zip(_members(own), own.subjects, strict=True)
        owners = {digest: subject for digests, subject in enrolled for digest in digests}
        by_name = {name: row for row, name in enumerate(zip(own.subjects, own.paths, strict=True))}
        rows, skipped = [], []
        for row, digests in enumerate(_members(self.file)):
            subject = self.file.subjects[row]
            owner = next((owners[digest] for digest in digests if digest in owners), None)
            namesake = by_name.get((subject, self.file.paths[row]))
            if namesake is not None and _differ_by_rounding(own, namesake, self.file, row):
                owner = subject
            if owner is None:
                owners |= dict.fromkeys(digests, subject)
                rows.append(row)
            else:
                reason = ALREADY if owner == subject else f"{ALREADY} as another subject, `{owner}`"
                skipped.append(Skipped(self.file.paths[row], reason))
        return self.take(rows), skipped

    def joined(self, other: "Gallery", pooled: bool) -> "Gallery":
        """Append entries that are `stored_as` these. With `pooled`, merge those of each subject and side."""
        own, new = self.file, other.file
        taken = [key for key in ("format", "scale", "pooled") if key in own.about]
        if pooled and taken and not own.is_from_embed:
            cause = f"--pool would replace `{taken[0]}` in its `about`"
            raise EarsweepError(f"{self.path}: {cause}. Enrol this file into a new --gallery.")
        names = [name for name in OPTIONAL_COLUMNS if name in own.columns or name in new.columns]
        file = replace(
            own,
            templates=np.concatenate([own.templates, new.templates]),
            paths=_unique_paths(clean_paths([*own.paths, *new.paths])),
            subjects=[*own.subjects, *new.subjects],
            about={**new.about, **own.about},
            columns={name: np.concatenate([own.column(name), new.column(name)]) for name in names},
        )
        return replace(self, file=_pool(file, [*_as_pools(own), *_as_pools(new)]) if pooled else file)


def _pool(file: TemplateFile, entries: list[dict[str, Any]]) -> TemplateFile:
    """Merge the entries of each subject and side. Their stored lengths give each image the same weight."""
    keys = zip(file.subjects, file.column("sides").tolist(), strict=True)
    members: dict[object, list[int]] = {}
    for row, key in enumerate(keys):
        members.setdefault(key if key[0] else row, []).append(row)
    groups = np.empty(len(entries), int)
    for number, rows in enumerate(members.values()):
        groups[rows] = number
    weights = np.array([entry["length"] for entry in entries], np.float32)
    templates, lengths = pool(file.floats() * weights[:, None], groups)
    merged = [
        {
            "images": sum(entries[row]["images"] for row in rows),
            "length": length,
            "members": [digest for row in rows for digest in entries[row]["members"]],
        }
        for rows, length in zip(members.values(), lengths.tolist(), strict=True)
    ]
    first = file.take([rows[0] for rows in members.values()])
    # int8 would clip a pooled template, and round it anew with each added image.
    dtype = file.templates.dtype
    if dtype.kind != "f":
        dtype = np.dtype(np.float16 if file.is_from_embed else np.float32)
    columns = {name: cells for name, cells in first.columns.items() if name == "sides"}
    if "training" in file.columns:
        columns["training"] = np.array([max(file.columns["training"][rows]) for rows in members.values()])
    about = {**file.about, "format": FORMAT, "scale": 1, "pooled": merged}
    return replace(first, templates=templates.astype(dtype), columns=columns, about=about)
