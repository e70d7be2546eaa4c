"""Where each image's template is to be found, while `embed` runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from earsweep.data.samples import SIDES, Samples, short_digests
from earsweep.encoder.parts import LOW_QUALITY, EarlierFile, Load, Part
from earsweep.store.rows import Skipped
from earsweep.store.templates import TemplateFile


class TrainingMarks(NamedTuple):
    """What an encoder learned from."""

    digests: set[str]  # of images
    rows: set[int]  # of DATA, whose person has such an image that a filter left out

    def of(self, digests: Sequence[str], rows: Sequence[int]) -> np.ndarray:
        """Return a template file's column `training` for these rows."""
        both = zip(digests, rows, strict=True)
        return np.array(
            ["image" if own in self.digests else "person" * (row in self.rows) for own, row in both]
        )


class Ledger:
    """For each row of DATA, the part that holds its result and its place there.

    A part's row is reused only if its path, its file's bytes and its other inputs are what they are now.
    `precision` is the one that was asked for, if any.
    """

    def __init__(
        self,
        samples: Samples,
        input_digests: Callable[[Sequence[int]], list[str]],
        precision: str | None,
        min_quality: float | None,
    ) -> None:
        self._samples = samples
        self._input_digests = input_digests
        self._precision = precision
        self._min_quality = -np.inf if min_quality is None else min_quality
        self._loads: list[Load] = []
        self._load = lru_cache(2)(lambda number: self._loads[number]())
        self._unwritten: dict[int, tuple[Part, int]] = {}  # new parts and their last rows, until read
        self._part = np.full(len(samples), -1, np.int32)
        self._place = np.zeros(len(samples), np.int32)
        self.is_kept = np.zeros(len(samples), bool)  # whether the row goes into the file
        self.was_kept = np.zeros(len(samples), bool)  # whether its path is in the earlier file
        self.dropped = 0  # templates of the earlier file whose path is gone
        self.precisions: Counter[str] = Counter()
        self._skipped: dict[int, str] = {}
        self._fallbacks: dict[int, str] = {}
        self._low_quality: dict[int, list[Any]] = {}
        self._is_uncertain = np.zeros(len(samples), bool)

    @property
    def missing(self) -> np.ndarray:
        return np.flatnonzero(self._part < 0)

    def add(self, rows: np.ndarray, part: Part, load: Load, places: np.ndarray | None = None) -> None:
        """Note that these rows are done, and lie at `places` in the part: by default, row for row."""
        is_new = places is None
        places = np.arange(len(rows)) if places is None else places
        self._part[rows], self._place[rows] = len(self._loads), places
        if is_new:
            self._unwritten[len(self._loads)] = part, int(rows[-1])
        self._loads.append(load)
        problems, quality = part.problems[places], part.quality[places]
        is_low = np.isin(problems, ["", LOW_QUALITY]) & (quality < self._min_quality)
        self.is_kept[rows] = is_kept = (problems == "") & ~is_low
        self._is_uncertain[rows] = part.uncertain[places]
        self.precisions.update(part.precisions[places[is_kept]].tolist())
        for index in np.flatnonzero(~is_kept):
            row, place = int(rows[index]), places[index]
            self._skipped[row] = str(problems[index])
            if is_low[index]:
                self._skipped[row] = f"its quality, {quality[index]:.4g}, is below --min-quality"
                known = part.paths, part.digests, part.inputs, part.quality
                self._low_quality[row] = [column[place].item() for column in known]
        for index in np.flatnonzero(part.fallbacks[places] != ""):
            self._fallbacks[int(rows[index])] = str(part.fallbacks[places[index]])

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The paths' sorted hashes and their rows, in a sixth of a dictionary's memory."""
        hashes = np.fromiter(map(hash, self._samples.paths), np.int64, len(self._samples))
        return hashes[order := hashes.argsort()], order

    def _rows_of(self, paths: Sequence[str]) -> np.ndarray:
        """Return the row of each path, or -1 if DATA lacks it."""
        hashes, order = self._index
        rows = order[hashes.searchsorted(np.fromiter(map(hash, paths), np.int64)).clip(max=len(order) - 1)]
        known = self._samples.paths
        return np.where(
            [known[row] == path for row, path in zip(rows.tolist(), paths, strict=True)], rows, -1
        )

    def reuse(self, part: Part, load: Load) -> np.ndarray:
        """Take the results of a part that still hold. Return its rows in DATA, as `_rows_of` does."""
        rows = self._rows_of(part.paths.tolist())
        is_open = (rows >= 0) & (self._part[rows] < 0) & (part.digests != "")
        is_open &= (part.problems != LOW_QUALITY) | (part.quality < self._min_quality)
        if self._precision:
            is_open &= np.isin(part.precisions, ["", self._precision])
        places = np.flatnonzero(is_open)
        own = rows[places].tolist()
        digests = short_digests(part.paths[places].tolist(), chain(*self._samples.read_digests(own)))
        is_same = part.digests[places] == np.array(digests, str)
        places = places[is_same & (part.inputs[places] == np.array(self._input_digests(own), str))]
        self.add(rows[places], part, load, places)
        return rows

    def reuse_file(self, earlier: EarlierFile) -> bool:
        """Reuse an earlier file. Return whether all of its rows stay, with their order and their labels."""
        stays, last = True, -1
        for name in earlier.files:
            file = earlier.read(name)
            rows = self.reuse(earlier.as_part(file), partial(earlier.load, name))
            self.dropped += int((rows < 0).sum())
            self.was_kept[rows[rows >= 0]] = True
            stays = stays and bool((np.diff(rows, prepend=last) > 0).all() and self.is_kept[rows].all())
            stays = stays and self._labels(rows) == ([*file.subjects], file.column("sides").tolist())
            last = rows[-1]
        if low := earlier.low_quality():
            self.reuse(low, lambda: low)
        return stays

    def _labels(self, rows: np.ndarray) -> tuple[list[str], list[str]]:
        """Return the subjects and the sides of these rows."""
        subjects, sides = self._samples.columns["subject"], self._samples.columns.get("side")
        own = rows.tolist()
        found = [SIDES.get(sides[row].lower(), "") for row in own] if sides else [""] * len(own)
        return [subjects[row] for row in own], found

    def notes(self) -> dict[str, list[Any]]:
        """Return the lists of images that a template file's `about` holds."""
        paths = self._samples.paths
        skipped = [Skipped(paths[row], reason) for row, reason in sorted(self._skipped.items())]
        return {
            "skipped": [*self._samples.skipped, *skipped],
            "fallbacks": [(paths[row], reason) for row, reason in sorted(self._fallbacks.items())],
            "uncertain_side": [paths[row] for row in np.flatnonzero(self._is_uncertain).tolist()],
            "low_quality": [entry for _, entry in sorted(self._low_quality.items())],
        }

    def blocks(self, steps: Iterator[object], size: int) -> Iterator[np.ndarray]:
        """Take the steps that fill this ledger, and yield the kept rows in order, `size` at a time."""
        done, ready = 0, np.empty(0, np.int64)
        for _ in chain([None], steps):
            while done < len(self._part) and self._part[done] >= 0:
                is_done = self._part[done : done + 2**16] >= 0
                end = done + (len(is_done) if is_done.all() else int(is_done.argmin()))
                ready, done = np.append(ready, done + np.flatnonzero(self.is_kept[done:end])), end
                while len(ready) >= size:
                    yield ready[:size]
                    ready = ready[size:]
        if len(ready):
            yield ready

    def gather(
        self, rows: np.ndarray, like: TemplateFile, has_quality: bool, marks: TrainingMarks | None
    ) -> TemplateFile:
        """Read the templates of some kept rows. `like` gives their width, dtype, encoder and `about`."""
        templates = np.empty((len(rows), like.templates.shape[1]), like.templates.dtype)
        quality = np.empty(len(rows), np.float32)
        digests, inputs = np.empty((2, len(rows)), object)
        numbers = self._part[rows]
        order = numbers.argsort(kind="stable")
        for targets in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            number, places = int(numbers[targets[0]]), self._place[rows[targets]]
            part = self._unwritten[number][0] if number in self._unwritten else self._load(number)
            templates[targets], quality[targets] = part.templates[places], part.quality[places]
            digests[targets], inputs[targets] = part.digests[places], part.inputs[places]
        self._unwritten = {key: held for key, held in self._unwritten.items() if held[1] > rows[-1]}
        subjects, sides = self._labels(rows)
        columns = {"digests": digests} | ({"quality": quality} if has_quality else {})
        columns |= {"sides": np.array(sides, str)} if "side" in self._samples.columns else {}
        if marks:
            columns["training"] = marks.of(digests.tolist(), rows.tolist())
        about = {**like.about, "inputs": inputs.tolist()} if any(inputs) else like.about
        paths = self._samples.paths
        own = [paths[row] for row in rows.tolist()]
        return TemplateFile(templates, own, subjects, like.encoder, about, columns=columns)
