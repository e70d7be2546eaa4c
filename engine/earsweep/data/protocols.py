"""Protocols, which define the pairs of samples that are compared."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.pair_lists import NAMED, list_files, read_pairs
from earsweep.data.samples import Samples
from earsweep.store.fingerprint import fingerprint


@dataclass(frozen=True)
class AllPairs:
    """Every unordered pair once. The pairs are counted and numbered, but never listed."""

    subjects: np.ndarray  # [N]
    members: np.ndarray | None = None  # ascending; only these samples, as if there were no others

    @property
    def population(self) -> np.ndarray:
        """The samples whose mean `--centre` subtracts."""
        return np.arange(len(self.subjects)) if self.members is None else self.members

    @cached_property
    def order(self) -> np.ndarray:
        """The samples sorted by subject. A sample's index here is its position."""
        return self.population[np.argsort(self.subjects[self.population], kind="stable")]

    @cached_property
    def ends(self) -> np.ndarray:
        """For each position, the first position of the next subject, as [N]."""
        ordered = self.subjects[self.order]
        return np.searchsorted(ordered, ordered, side="right")

    def _partners(self, genuine: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return each position's first later partner of that class, and its number of partners."""
        after = np.arange(1, len(self.ends) + 1)
        return (after, self.ends - after) if genuine else (self.ends, len(self.ends) - self.ends)

    def count(self, genuine: bool) -> int:
        return int(self._partners(genuine)[1].sum())

    @property
    def total(self) -> int:
        return len(self.order) * (len(self.order) - 1) // 2

    @cached_property
    def offsets(self) -> np.ndarray:
        """The [N, 2] table that numbers pairs: positions p < q have the number offsets[p, c] + q.

        c is 0 for a genuine pair and 1 for an impostor pair. Impostor numbers follow the genuine ones.
        """
        first, counts = np.hstack([self._partners(True), self._partners(False)])
        return (np.cumsum(counts) - counts - first).reshape(2, -1).T

    def pick(self, genuine: bool, numbers: np.ndarray) -> np.ndarray:
        """Return the [K, 2] samples of the pairs that have these numbers within their class."""
        first, counts = self._partners(genuine)
        stops = np.cumsum(counts)
        position = np.searchsorted(stops, numbers, side="right")
        return self.order[np.stack([position, first[position] + numbers - (stops - counts)[position]], 1)]

    def fingerprint(self) -> str:
        return fingerprint(["all-pairs", self.subjects])


@dataclass(frozen=True)
class ListedPairs:
    """A protocol of explicitly listed pairs, with the same interface as `AllPairs`."""

    subjects: np.ndarray  # [N]
    pairs: np.ndarray  # [K, 2] samples

    @property
    def population(self) -> np.ndarray:
        return np.arange(len(self.subjects))

    @cached_property
    def order(self) -> np.ndarray:
        """The samples that occur in some pair. A sample's index here is its position."""
        return np.unique(self.pairs)

    @cached_property
    def is_genuine(self) -> np.ndarray:
        return self.subjects[self.pairs[:, 0]] == self.subjects[self.pairs[:, 1]]

    @property
    def total(self) -> int:
        return len(self.pairs)

    def count(self, genuine: bool) -> int:
        return int((self.is_genuine == genuine).sum())

    def pick(self, genuine: bool, numbers: np.ndarray) -> np.ndarray:
        return self.pairs[self.is_genuine == genuine][numbers]

    def fingerprint(self) -> str:
        return fingerprint([self.subjects, self.pairs])


Protocol = AllPairs | ListedPairs


def numbered_pairs(protocol: Protocol, batch_size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield all pairs in batches, genuine first, as a slice of pair numbers and [K, 2] samples."""
    for genuine, offset in ((True, 0), (False, protocol.count(True))):
        count = protocol.count(genuine)
        for start in range(0, count, batch_size):
            stop = min(start + batch_size, count)
            yield slice(offset + start, offset + stop), protocol.pick(genuine, np.arange(start, stop))


def read_protocol(name: str, samples: Samples) -> Protocol:
    """Return the protocol for `name`, which is one of `NAMED` or the path of a pair list."""
    if name == "all-pairs":
        return AllPairs(samples.subjects)
    if name == "first-second":
        return first_second(samples.subjects)
    if list_files(name):
        return ListedPairs(samples.subjects, read_pairs(name, samples))
    remedy = f"Use {', '.join(NAMED)}, or a CSV with path_a and path_b."
    raise EarsweepError(f"--protocol {name}: no such protocol or file. {remedy}")


def require_both_classes(protocol: Protocol, name: str, samples: Samples) -> None:
    """Raise unless the protocol has both genuine and impostor pairs."""
    subjects = len(set(samples.columns["subject"]))
    found = f"({len(samples)} usable images of {subjects} subjects, protocol {name})"
    needs = {"genuine": "two images of one subject", "impostor": "images of two subjects"}
    for kind, need in needs.items():
        if not protocol.count(genuine=kind == "genuine"):
            raise EarsweepError(f"{samples.source}: there is no {kind} pair {found}. An EER needs {need}.")


def first_second(subjects: np.ndarray) -> ListedPairs:
    """List all genuine pairs, and each subject's first image against every other subject's second."""
    all_pairs = AllPairs(subjects)
    genuine = all_pairs.pick(True, np.arange(all_pairs.count(True)))
    starts = np.flatnonzero(np.diff(all_pairs.ends, prepend=-1))
    seconds = starts[all_pairs.ends[starts] > starts + 1] + 1
    impostor = all_pairs.order[np.stack(np.meshgrid(starts, seconds, indexing="ij"), 2).reshape(-1, 2)]
    impostor = impostor[subjects[impostor[:, 0]] != subjects[impostor[:, 1]]]
    return ListedPairs(subjects, np.concatenate([genuine, impostor]))
