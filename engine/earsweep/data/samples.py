"""The table of samples that every kind of DATA is read into."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from earsweep.core import limits
from earsweep.core.errors import EarsweepError, suggest
from earsweep.core.parallel import available_cores, map_ahead
from earsweep.data.boxes import BOX, PixelBox, box_of
from earsweep.data.files import File, file_digests, take_files
from earsweep.data.labels import plain_values, value_key
from earsweep.settings.shared import DataSettings
from earsweep.store.fingerprint import DIGEST_LENGTH, fingerprint
from earsweep.store.rows import Skipped

log = logging.getLogger(__name__)

SIDES = {"l": "L", "left": "L", "r": "R", "right": "R"}
DIGEST_TASK = 256  # files
_TAGGED = re.compile(r"(.+)(#(?:[LR]|\d+))")


@dataclass(frozen=True)
class Samples:
    """One row per image. Every column is text, so subject 001 stays 001."""

    source: Path | str  # text is a URL
    layout: str
    columns: Mapping[str, Sequence[str]]  # always `subject`, and `path`, which only `bench` repeats
    files: Sequence[File] = ()  # empty when the samples come from a store
    skipped: tuple[Skipped, ...] = ()
    filtered: frozenset[str] = frozenset()  # paths that --where, --one-per or --min-sessions left out
    # By path, for the files that have been read so far. Subsets share it, so no file is read again for it.
    known_digests: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def paths(self) -> Sequence[str]:
        return self.columns["path"]

    @property
    def has_subjects(self) -> bool:
        return any(self.columns["subject"])

    @cached_property
    def has_boxes(self) -> bool:
        return all(any(self.columns.get(name, ())) for name in BOX)

    def box(self, row: int) -> PixelBox | None:
        """Return the box to which a row's image is cropped, or None."""
        return box_of(self.columns, row) if self.has_boxes else None

    @cached_property
    def subjects(self) -> np.ndarray:
        """The [N] subject numbers, assigned in order of first appearance."""
        numbers: dict[str, int] = {}
        return np.array([numbers.setdefault(s, len(numbers)) for s in self.columns["subject"]], np.int64)

    @property
    def persons(self) -> list[str]:
        """Each image's person: its `person` cell, else one of its subject's, else the subject itself."""
        subjects = self.columns["subject"]
        if "person" not in self.columns:
            return list(subjects)
        rows = list(zip(plain_values(self.columns["person"], "person"), subjects, strict=True))
        known = {subject: person for person, subject in rows if person and subject}
        return [person or known.get(subject, subject) for person, subject in rows]

    def suits_processes(self, count: int) -> bool:
        """Tell whether to read `count` of the files in processes, which take a second to start."""
        return count >= limits.MIN_IMAGES_FOR_PROCESSES and getattr(self.files, "suits_processes", True)

    def read_digests(self, rows: Sequence[int]) -> Iterator[list[str]]:
        """Read the files of these rows in parallel, and yield their digests a few at a time."""
        starts = range(0, len(rows), DIGEST_TASK)
        tasks = (take_files(self.files, rows[start : start + DIGEST_TASK]) for start in starts)
        return map_ahead(file_digests, tasks, available_cores(), self.suits_processes(len(rows)))

    @property
    def _file_digests(self) -> list[str]:
        known = self.known_digests
        rows = [row for row, path in enumerate(self.paths) if path not in known] if self.files else []
        found = chain.from_iterable(self.read_digests(rows))
        known.update(zip((self.paths[row] for row in rows), found, strict=True))
        return [known[path] for path in self.paths] if self.files else []

    @cached_property
    def digests(self) -> dict[str, str]:
        """A short digest of each image's file, by path. It ends in the path's tag, such as `#L`."""
        return dict(zip(self.paths, short_digests(self.paths, self._file_digests), strict=True))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the paths, subjects, boxes and image bytes. Moving the set does not change it."""
        boxes = [[*map(self.box, range(len(self)))]] if self.has_boxes else []
        return fingerprint([list(self.paths), list(self.columns["subject"]), self._file_digests, *boxes])

    def take(self, rows: Sequence[int]) -> "Samples":
        """Return the samples in these rows."""
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        return replace(self, columns=columns, files=take_files(self.files, rows) if self.files else ())

    def without(self, unusable: Mapping[int, str]) -> "Samples":
        """Move rows to `skipped`, each with its reason."""
        skipped = [Skipped(self.paths[row], reason) for row, reason in sorted(unusable.items())]
        kept = self.take([row for row in range(len(self)) if row not in unusable])
        return replace(kept, skipped=(*self.skipped, *skipped))

    def column(self, name: str) -> Sequence[str]:
        """Return a column, or raise an error that lists the available ones."""
        if name not in self.columns:
            cause = f"has no column `{name}`; it has {', '.join(self.columns)}"
            raise EarsweepError(f"{self.source}: {cause}. A manifest CSV can add columns.")
        return self.columns[name]

    def values(self, name: str) -> Sequence[str]:
        """Return a column with one spelling for each value, and "" where a cell means unknown."""
        cells = self.column(name)
        if name == "person":
            return self.persons
        return cells if name in ("path", "subject") else plain_values(cells, name)

    def _spellings(self, name: str, wanted: set[str]) -> set[str]:
        """Return the cells of a column that spell one of the wanted values. Raise if a value has none."""
        cells = set(self.column(name))
        if name in ("path", "subject") and wanted <= cells:  # `07` and `7` may be two of these
            return wanted
        keys = {cell: value_key(cell, name) for cell in cells}
        wanted_keys = {value_key(value, name): value for value in wanted}
        if absent := sorted(wanted_keys[key] for key in wanted_keys.keys() - keys.values()):
            raise EarsweepError(
                f"{self.source}: no sample has {name}={absent[0]}.{suggest(absent[0], cells)}"
            )
        return {cell for cell, key in keys.items() if key in wanted_keys}

    def matching(self, settings: DataSettings) -> list[int]:
        """Return the rows that pass `--where`, `--one-per` and `--min-sessions`, and check `--expect`.

        `--where` keeps any of one column's values, in every column that it names.
        """
        where = settings.where
        rows = list(range(len(self)))
        for name in dict(where):
            values = self.column(name)
            wanted = self._spellings(name, {value for column, value in where if column == name})
            rows = [row for row in rows if values[row] in wanted]
        if settings.one_per:
            columns = [self.values(name) for name in settings.one_per]
            first: dict[tuple[str, ...], int] = {}
            rows = [row for row in rows if first.setdefault(tuple(c[row] for c in columns), row) == row]
        if min_sessions := settings.min_sessions:
            sessions = self.values("session")
            seen = defaultdict(set)
            for row in rows:
                seen[self.subjects[row]].add(sessions[row])
            rows = [row for row in rows if len(seen[self.subjects[row]] - {""}) >= min_sessions]
        if not rows:
            raise EarsweepError(f"{self.source}: --where and --min-sessions leave no sample. Loosen them.")
        if settings.expect:
            self._check_counts(rows, settings.expect)
        return rows

    def _check_counts(self, rows: Sequence[int], expect: Sequence[tuple[str, str]]) -> None:
        found = {"images": len(rows), "subjects": len(np.unique(self.subjects[rows]))}
        for name, count in expect:
            if name not in found or not count.isdecimal():
                raise EarsweepError(
                    f"--expect {name}={count}: write images=N or subjects=N, in plain digits."
                )
        if any(found[name] != int(count) for name, count in expect):
            expected = " and ".join(f"{int(count):,} {name}" for name, count in expect)
            actual = f"{found['images']:,} images of {found['subjects']:,} subjects"
            log.warning("%s: expected %s, but found %s.", self.source, expected, actual)

    def require_own_images(self) -> None:
        """Raise if two samples are eyes of one photo, for a job that would compare the whole photos."""
        seen: dict[str, str] = {}
        for name in (name for name in self.paths if "#" in name and not self.has_boxes):
            if (other := seen.setdefault(split_tag(name)[0], name)) != name:
                cause = f"{other} and {name} are one image, which would be compared with itself"
                raise EarsweepError(f"{self.source}: {cause}. Use --align eye, or remove one of the lines.")

    def only(self, rows: Sequence[int]) -> "Samples":
        """Like `take`, but also record the other paths as `filtered`."""
        if len(rows) == len(self) and all(row == index for index, row in enumerate(rows)):
            return self
        kept = self.take(rows)
        return replace(kept, filtered=self.filtered | (frozenset(self.paths) - frozenset(kept.paths)))


def short_digests(paths: Iterable[str], digests: Iterable[str]) -> list[str]:
    """Shorten the files' digests, and add a name's tag, such as `#L`. That of an unread file stays empty."""
    found = zip(paths, digests, strict=True)
    return [own and own[:DIGEST_LENGTH] + (split_tag(path)[1] if "#" in path else "") for path, own in found]


def evenly_spaced(total: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced indices below `total`."""
    return np.unique(np.linspace(0, total - 1, count).round().astype(int)).tolist()


def split_tag(name: str) -> tuple[str, str]:
    """Split a sample's name, such as `photo.jpg#L`, into its image's path and `#L`, which is usually ""."""
    match = _TAGGED.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def as_text(name: str) -> str:
    """Escape a file name so that it can be stored as UTF-8, whatever bytes it contains."""
    return os.fsencode(name).decode(errors="backslashreplace")
