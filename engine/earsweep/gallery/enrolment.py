"""A gallery in memory, to which templates are added and from which subjects are removed."""

from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError, suggest
from earsweep.data.samples import SIDES
from earsweep.data.table import clean_labels, clean_paths
from earsweep.gallery.pooling import pool
from earsweep.pipeline.labelling import clean_subjects
from earsweep.pipeline.templates import LabelledTemplates
from earsweep.store.fingerprint import DIGEST_LENGTH, fingerprint
from earsweep.store.rows import Skipped
from earsweep.store.template_formats import OPTIONAL_COLUMNS
from earsweep.store.templates import FORMAT, TemplateFile, as_stored

ALREADY = "already enrolled"
# The rest of `about` names images, and would keep a trace of a removed person.
_KEPT = ("format", "scale", "thresholds", "random_weights", "align", "orient", "pooled")


def _as_gallery(file: TemplateFile) -> TemplateFile:
    """Bring a file into the form that a gallery is written in. Another system's templates get unit length."""
    about = {"scale": 1} | {key: file.about[key] for key in _KEPT if key in file.about}
    if file.is_from_embed:
        return replace(file, about=about)
    return replace(file, templates=file.floats(), about=about | {"format": FORMAT, "scale": 1})


def _members(file: TemplateFile) -> list[list[str]]:
    """List the digests by which each entry's images are known: of their files, and of their templates."""
    if pooled := file.about.get("pooled"):
        return [entry["members"] for entry in pooled]
    # In fp16, as a .mat file changes the dtype, and pooling that of an int8 gallery.
    templates = (fingerprint([row])[:DIGEST_LENGTH] for row in file.floats().astype(np.float16))
    return [[*filter(None, both)] for both in zip(file.column("digests").tolist(), templates, strict=True)]


def _differ_by_rounding(a: TemplateFile, row_a: int, b: TemplateFile, row_b: int) -> bool:
    """Recognise an image that was embedded again, where a file has no digests."""
    step = 1 / a.about["scale"] if a.templates.dtype == np.int8 else 0
    return bool(np.abs(a.floats([row_a]) - b.floats([row_b])).max() <= step + 5e-4)


def _pooled_entries(file: TemplateFile) -> list[dict[str, Any]]:
    """Return `about["pooled"]`, in which an entry that is not pooled yet is a pool of one."""
    return file.about.get("pooled") or [{"images": 1, "length": 1.0, "members": m} for m in _members(file)]


def _take(file: TemplateFile, rows: list[int]) -> TemplateFile:
    pooled = {"pooled": [file.about["pooled"][row] for row in rows]} if "pooled" in file.about else {}
    return replace(file.take(rows), about={**file.about, **pooled})


def _distinct(paths: list[str]) -> list[str]:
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
        """Take the contents of a gallery file, unless writing them back would lose something."""
        if file.other_keys:
            cause = f"holds `{file.other_keys[0]}`, which `enrol` would drop"
            raise EarsweepError(f"{path}: {cause}. Enrol this file into a new --gallery.")
        subjects = clean_subjects(path, file.subjects, file.is_from_embed)
        return cls(path, replace(_as_gallery(file), subjects=subjects))

    @classmethod
    def of_templates(cls, path: Path, templates: LabelledTemplates) -> "Gallery":
        """Take the usable rows of a file that is to be enrolled, with their subjects and sides."""
        file = _take(_as_gallery(templates.file), templates.rows.tolist())
        columns = dict(file.columns)
        if sides := templates.samples.columns.get("side"):
            columns["sides"] = np.array([SIDES.get(side.lower(), "") for side in sides])
        return cls(path, replace(file, subjects=templates.samples.columns["subject"], columns=columns))

    @property
    def is_pooled(self) -> bool:
        return "pooled" in self.file.about

    def emptied(self) -> "Gallery":
        return replace(self, file=_take(self.file, []))

    def without(self, subjects: tuple[str, ...]) -> "Gallery":
        """Remove every entry of these subjects. Raise if one has none."""
        names = set(clean_labels(subjects))
        if absent := sorted(names.difference(self.file.subjects)):
            hint = suggest(absent[0], set(self.file.subjects[:10_000]))
            raise EarsweepError(f"{self.path}: has no subject `{absent[0]}`, so nothing is changed.{hint}")
        rows = [row for row, subject in enumerate(self.file.subjects) if subject not in names]
        return replace(self, file=_take(self.file, rows))

    def stored_as(self, gallery: "Gallery") -> "Gallery":
        """Convert these templates to another gallery's dtype and scale."""
        file = self.file
        dtype, scale = gallery.file.templates.dtype, gallery.file.about["scale"]
        if (file.templates.dtype, file.about["scale"]) == (dtype, scale):
            return self
        templates = as_stored(file.floats(), dtype, scale)
        return replace(self, file=replace(file, templates=templates, about={**file.about, "scale": scale}))

    def unknown_to(self, gallery: "Gallery") -> tuple["Gallery", list[Skipped]]:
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
        return replace(self, file=_take(self.file, rows)), skipped

    def joined(self, other: "Gallery", pooled: bool) -> "Gallery":
        """Append another's entries. With `pooled`, merge those of each subject and side."""
        own, new = self.file, other.stored_as(self).file
        names = [name for name in OPTIONAL_COLUMNS if name in own.columns or name in new.columns]
        file = replace(
            own,
            templates=np.concatenate([own.templates, new.templates]),
            paths=_distinct(clean_paths([*own.paths, *new.paths])),
            subjects=[*own.subjects, *new.subjects],
            about={**new.about, **own.about},
            columns={name: np.concatenate([own.column(name), new.column(name)]) for name in names},
        )
        return replace(
            self, file=_pool(file, [*_pooled_entries(own), *_pooled_entries(new)]) if pooled else file
        )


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
    dtype = np.float16 if file.templates.dtype == np.int8 else file.templates.dtype
    columns = {name: cells for name, cells in first.columns.items() if name == "sides"}
    about = {**file.about, "scale": 1, "pooled": merged}
    return replace(first, templates=templates.astype(dtype), columns=columns, about=about)
