"""An audit's findings as the lines of its files, and the set that is left without them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earsweep.allpairs.single_row import score_templates
from earsweep.auditing.duplicates import Copy, find_copies, thumbnails
from earsweep.auditing.labels import Suspect, can_judge, find_suspects
from earsweep.auditing.people import SamePerson, find_same_people, to_join
from earsweep.auditing.sets import AuditedSets
from earsweep.data.manifest import manifest_cells
from earsweep.data.pair_lists import components
from earsweep.data.pairs import AllPairs
from earsweep.data.samples import Samples
from earsweep.evaluation.curve import Roc
from earsweep.imaging.pixels import Reader

Line = dict[str, Any]  # with its `finding`, which is not written

_PAIR = ("path_a", "path_b", "subject_a", "subject_b")
HEADERS = {
    "duplicates": (*_PAIR, "kind", "mirrored", "rotation", "similarity", "probable"),
    "mislabelled": ("path", "subject", "looks_like", "own_score", "other_score", "probable"),
    "same_person": ("subject_a", "subject_b", "similarity", "probable"),
    "overlap": ("kind", "test", "training", "similarity", "probable"),
}
SHOWN = 3  # images of a subject


def _edges(found: Iterable[Copy | SamePerson]) -> np.ndarray:
    return np.array([each[:2] for each in found if each.is_probable], np.int64).reshape(-1, 2)


@dataclass(frozen=True)
class Findings:
    """All that was found, by the rows and subjects of `sets`."""

    sets: AuditedSets
    templates: np.ndarray
    copies: Sequence[Copy]
    suspects: Sequence[Suspect]
    people: Sequence[SamePerson]

    @classmethod
    def search(cls, sets: AuditedSets, templates: np.ndarray, reader: Reader) -> "Findings":
        """Look for copies, wrong labels and subjects that are one person. `templates` have unit length."""
        samples, digests = sets.samples, [each.digest for each in sets.facts]
        grey = thumbnails(sets.joined, reader)
        copies = find_copies(digests, grey, templates, sets.subjects, reader.device, reader.progress)
        suspects = find_suspects(templates[: len(samples)], samples.subjects)
        persons = dict(zip(samples.columns["subject"], samples.persons, strict=True))
        people = to_join(find_same_people(templates, sets.subjects, len(persons)), list(persons.values()))
        return cls(sets, templates, copies, suspects, people)

    @property
    def samples(self) -> Samples:
        return self.sets.samples

    @property
    def subjects(self) -> np.ndarray:
        return self.sets.subjects

    @cached_property
    def _is_training(self) -> np.ndarray:
        """Mark the images of `against`, or without it those whose `split` is not a test set."""
        if self.sets.against:
            return np.arange(len(self.subjects)) >= len(self.samples)
        splits = self.samples.values("split") if "split" in self.samples.columns else [""] * len(self.samples)
        return np.array([bool(split) and "test" not in split.lower() for split in splits])

    def _most_similar(self, subject: int, rows: Sequence[int] | np.ndarray, without: int = -1) -> list[int]:
        """Choose the subject's images that are most like these."""
        own = np.setdiff1d(np.flatnonzero(self.subjects == subject), [without])
        return own[np.argsort(-self.templates[own] @ self.templates[rows].mean(0))[:SHOWN]].tolist()

    def images_of(self, line: Line) -> list[int]:
        """Choose the images that show a finding."""
        match line["finding"]:
            case Suspect(row, other):
                own = self._most_similar(self.subjects[row], [row], without=row)
                return [row, *own, *self._most_similar(other, [row])]
            case SamePerson(a, b):
                first = self._most_similar(a, np.flatnonzero(self.subjects == b))
                return first + self._most_similar(b, first)
            case found:
                return list(found[:2])

    def _labelled_overlap(self) -> list[tuple[int, int]]:
        """Pair each subject of a test split with itself in training, or else with its person's other ear."""
        if self.sets.against:
            return []
        rows = list(zip(self.subjects.tolist(), self.samples.persons, self._is_training, strict=True))
        trained = {person: subject for subject, person, is_training in rows if is_training}
        in_training = set(self.subjects[self._is_training].tolist())
        tested = {(subject, person) for subject, person, is_training in rows if not is_training}
        pairs = {(own, own if own in in_training else trained.get(person)) for own, person in tested}
        return sorted((test, training) for test, training in pairs if training is not None)

    @cached_property
    def lines(self) -> dict[str, list[Line]]:
        """The lines of each file, by the keys of `HEADERS`."""
        paths, names = self.sets.column("path"), self.sets.column("subject")
        first = np.unique(self.subjects, return_index=True)[1]  # each subject's first row
        lines: dict[str, list[Line]] = {name: [] for name in HEADERS}

        def add(name: str, found: Copy | Suspect | SamePerson, *cells: Any) -> None:
            line = dict(zip(HEADERS[name], (*cells, found.is_probable), strict=True))
            lines[name].append(line | {"finding": found})

        def add_overlap(found: Copy | SamePerson, kind: str, texts: Sequence[str], a: int, b: int) -> None:
            if self._is_training[a] != self._is_training[b]:
                test, training = (b, a) if self._is_training[a] else (a, b)
                add("overlap", found, kind, texts[test], texts[training], found.similarity)

        for copy in self.copies:
            a, b = copy[:2]
            add_overlap(copy, "image", paths, a, b)
            if b < len(self.samples):
                kind = "exact" if copy.is_exact else "near"
                ends = paths[a], paths[b], names[a], names[b]
                add("duplicates", copy, *ends, kind, copy.is_mirrored, copy.rotation, copy.similarity)
        for each in self.suspects:
            scores = each.own_score, each.other_score
            add("mislabelled", each, paths[each.row], names[each.row], names[first[each.other]], *scores)
        for pair in self.people:
            a, b = first[[pair.a, pair.b]]
            add_overlap(pair, "person", names, a, b)
            if b < len(self.samples):
                add("same_person", pair, names[a], names[b], pair.similarity)
        for a, b in self._labelled_overlap():
            kind = "subject" if a == b else "person"
            add("overlap", SamePerson(a, b, 1.0, True), kind, names[first[a]], names[first[b]], None)
        return lines

    @property
    def notices(self) -> list[str]:
        if can_judge(len(self.suspects), self.samples.subjects):
            return []
        share = len(self.suspects) / len(self.samples)
        return [
            f"The templates put {share:.0%} of the images with another subject, so they are too weak to "
            "judge these labels, and no image counts as mislabelled. Give a better --encoder."
        ]

    @property
    def counts(self) -> dict[str, int]:
        """Count the probable findings of each kind."""
        probable = {name: [line for line in lines if line["probable"]] for name, lines in self.lines.items()}
        kinds = product(("exact", "near"), ("within", "across"))
        counts = {f"{kind}_duplicates_{where}_subjects": 0 for kind, where in kinds}
        for line in probable.pop("duplicates"):
            where = "within" if line["subject_a"] == line["subject_b"] else "across"
            counts[f"{line['kind']}_duplicates_{where}_subjects"] += 1
        return counts | {name: len(lines) for name, lines in probable.items()}

    @cached_property
    def merged_subjects(self) -> np.ndarray:
        """Each sample's subject, after those that are probably one person have been joined."""
        count = self.samples.subjects.max() + 1
        edges = _edges(self.people)
        return components(count, edges[edges[:, 1] < count])[self.samples.subjects]

    @cached_property
    def _is_rotated(self) -> np.ndarray:
        """Of each two copies at an angle, mark the one that is less like the rest of its subject."""
        marked = np.zeros(len(self.subjects), bool)
        for copy in self.copies:
            if copy.is_probable and copy.rotation and copy.b < len(self.samples):
                pair = [copy.a, copy.b]
                rest = np.setdiff1d(np.flatnonzero(np.isin(self.subjects, self.subjects[pair])), pair)
                a, b = self.templates[pair] @ self.templates[rest].sum(0)
                marked[copy.a if a < b else copy.b] = True
        for copy in self.copies:  # an exact copy has only its first one's findings
            marked[copy.b] |= copy.is_exact and marked[copy.a]
        return marked

    def without_duplicates(self, subjects: np.ndarray, removed: Sequence[int] = ()) -> np.ndarray:
        """Of the other images, mark each photograph's largest upright copy, unless its subjects differ."""
        count = len(self.samples)
        edges = _edges(self.copies)
        photographs = components(count, edges[(edges[:, 1] < count) & ~np.isin(edges, removed).any(1)])
        areas = np.array([each.width * each.height for each in self.sets.facts[:count]])
        order = np.lexsort((-areas, self._is_rotated[:count], photographs))
        largest = np.setdiff1d(order[np.unique(photographs[order], return_index=True)[1]], removed)
        is_disputed = np.isin(photographs, photographs[subjects != subjects[photographs]])
        return np.isin(np.arange(count), largest) & ~is_disputed

    def _merged_persons(self) -> dict[int, str]:
        """Return the new person of each row whose person is joined to another through their subjects."""
        persons = self.samples.persons
        _, first, numbers = np.unique(persons, return_index=True, return_inverse=True)
        own = first[numbers]  # the first row of each row's person
        leaders = own[np.unique(self.samples.subjects, return_index=True)[1]]
        edges = np.c_[leaders[self.samples.subjects], leaders[self.merged_subjects]]
        joined = components(len(own), edges)[own]
        return {row: persons[joined[row]] for row in np.flatnonzero(joined != own).tolist()}

    @cached_property
    def cleaned(self) -> np.ndarray:
        """Mark the images that no probable finding removes."""
        count = len(self.samples)
        kept = self.without_duplicates(self.merged_subjects, [s.row for s in self.suspects if s.is_probable])
        photographs = components(len(self.subjects), _edges(self.copies))
        trained = [a for a, b in _edges(self.people) if b > self.samples.subjects.max()]
        has_training_copy = np.isin(photographs[:count], photographs[count:])
        return kept & ~has_training_copy & ~np.isin(self.samples.subjects, trained)

    def measure(self, trained: set[str], device: torch.device) -> tuple[dict[str, int], dict[str, Roc]]:
        """Return the size of the whole set and of its cleaner forms, and the ROC of each that has one.

        The ROCs leave out the `trained` people.
        """
        is_new = ~np.isin(self.samples.persons, [*trained])
        subjects = self.samples.subjects
        forms = {
            "all": (subjects, np.ones(len(subjects), bool)),
            "without_duplicates": (subjects, self.without_duplicates(subjects)),
            "cleaned": (self.merged_subjects, self.cleaned),
        }
        sizes, curves = {}, {}
        for name, (labels, kept) in forms.items():
            sizes[name] = int(kept.sum())
            pairs = AllPairs(labels, np.flatnonzero(kept & is_new))
            if pairs.count(True) and pairs.count(False):
                curves[name] = score_templates(self.templates, pairs, device).roc
        return sizes, curves

    def manifest(self, folder: Path) -> Iterator[list[str]]:
        """Yield the header and the lines of a manifest in `folder` that lists the cleaned set."""
        samples = self.samples
        names = np.array(samples.columns["subject"])[np.unique(samples.subjects, return_index=True)[1]]
        cells_of = manifest_cells(samples, folder)
        persons = self._merged_persons()
        yield list(samples.columns)
        for row in np.flatnonzero(self.cleaned).tolist():
            cells = cells_of(row)
            cells["subject"] = str(names[self.merged_subjects[row]])
            if "person" in cells and row in persons:
                cells["person"] = persons[row]
            yield list(cells.values())
