"""Sets of pairs: all pairs under optional masks, `first-second`, and lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from earsweep.store.fingerprint import fingerprint


def joint_codes(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Number the combinations of several [N] columns of codes. A sample with any negative code gets -1."""
    table = np.stack(columns, 1)
    return np.where((table < 0).any(1), -1, np.unique(table, axis=0, return_inverse=True)[1].ravel())


@dataclass(frozen=True)
class AllPairs:
    """Every unordered pair once, or those that the masks keep. They are counted and numbered, never listed.

    Samples are sorted by `same` and then by subject. So the later partners of each sample are two runs of
    positions: genuine ones up to its entry of `ends`, and impostors from there to its entry of `limits`.
    """

    subjects: np.ndarray  # [N]
    members: np.ndarray | None = None  # ascending; only these samples, as if there were no others
    same: np.ndarray | None = None  # [N] codes that a pair must share; a negative one is in no pair
    different: tuple[np.ndarray, ...] = ()  # [N] codes each, in all of which a pair must differ

    @property
    def population(self) -> np.ndarray:
        """The samples whose mean `--centre` subtracts."""
        return np.arange(len(self.subjects)) if self.members is None else self.members

    @property
    def _groups(self) -> np.ndarray:
        return np.zeros(len(self.subjects), np.int64) if self.same is None else self.same

    @cached_property
    def order(self) -> np.ndarray:
        """The samples, sorted. A sample's index here is its position."""
        rows = self.population[self._groups[self.population] >= 0]
        return rows[np.lexsort((self.subjects[rows], self._groups[rows]))]

    @cached_property
    def ends(self) -> np.ndarray:
        """For each position, the first position of the next subject."""
        ordered = (self._groups * (self.subjects.max() + 1) + self.subjects)[self.order]
        return np.searchsorted(ordered, ordered, side="right")

    @cached_property
    def limits(self) -> np.ndarray:
        """For each position, the position at which its impostors end."""
        ordered = self._groups[self.order]
        return np.searchsorted(ordered, ordered, side="right")

    @cached_property
    def _agreements(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Inclusion and exclusion over `different`: each term's sign, its keys, and those with positions."""
        terms = []
        for size in range(1, len(self.different) + 1):
            for columns in combinations(self.different, size):
                keys = joint_codes(columns)[self.order] * (len(self.order) + 1)
                terms.append(((-1) ** size, keys, np.sort(keys + np.arange(len(keys)))))
        return terms

    def partner_index(self, positions: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Count the positions before each stop that `different` allows, plus a constant per position."""
        terms = self._agreements
        return stops + sum(
            sign * np.searchsorted(table, keys[positions] + stops) for sign, keys, table in terms
        )

    def differ(self, a: np.ndarray | np.integer, b: np.ndarray) -> np.ndarray:
        """Mark the pairs of positions that `different` allows."""
        kept = np.ones(np.broadcast_shapes(a.shape, b.shape), bool)
        for codes in self.different:
            kept &= codes[self.order[a]] != codes[self.order[b]]
        return kept

    @cached_property
    def _partners(self) -> tuple[np.ndarray, np.ndarray]:
        """The index of each position's first later partner, and their count, as [2, N]: genuine, impostor."""
        positions = np.arange(len(self.order))
        edges = self.partner_index(positions, np.stack([positions + 1, self.ends, self.limits]))
        return edges[:2], np.diff(edges, axis=0)

    @cached_property
    def mated(self) -> np.ndarray:
        """The positions that are in some genuine pair."""
        positions = np.arange(len(self.order))
        starts, stops = self.partner_index(
            positions, np.stack([self.ends.searchsorted(self.ends), self.ends])
        )
        return np.flatnonzero(stops - starts > (0 if self.different else 1))

    def count(self, genuine: bool) -> int:
        return int(self._partners[1][int(not genuine)].sum())

    @property
    def total(self) -> int:
        return self.count(True) + self.count(False)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The [N, 2] table that numbers pairs: positions p < q have offsets[p, c] + partner_index(p, q).

        c is 0 for a genuine pair and 1 for an impostor pair. Impostor numbers follow the genuine ones.
        """
        first, counts = (each.ravel() for each in self._partners)
        return (np.cumsum(counts) - counts - first).reshape(2, -1).T

    def pick(self, genuine: bool, numbers: np.ndarray) -> np.ndarray:
        """Return the [K, 2] samples of the pairs that have these numbers within their class."""
        first, counts = (each[int(not genuine)] for each in self._partners)
        stops = np.cumsum(counts)
        position = np.searchsorted(stops, numbers, side="right")
        partner = index = first[position] + numbers - (stops - counts)[position]
        if self.different:  # the last position with that index, found bit by bit
            partner = np.zeros_like(index)
            for bit in reversed(range(len(stops).bit_length())):
                further = np.minimum(partner + (1 << bit), len(stops))
                partner = np.where(self.partner_index(position, further) <= index, further, partner)
        return self.order[np.stack([position, partner], 1)]

    def fingerprint(self) -> str:
        masks = [] if self.same is None else [self.same]
        return fingerprint(["all-pairs", self.subjects, *masks, *self.different])

    def masked(self, same: np.ndarray | None, different: Sequence[np.ndarray] = ()) -> "Protocol":
        """Keep only the pairs that also share `same`, and differ in each of `different`."""
        shared = [codes for codes in (self.same, same) if codes is not None]
        same = joint_codes(shared) if len(shared) > 1 else next(iter(shared), None)
        return replace(self, same=same, different=(*self.different, *different))


@dataclass(frozen=True)
class FirstSecond(AllPairs):
    """All genuine pairs, and each subject's first image against every other subject's second."""

    @cached_property
    def limits(self) -> np.ndarray:
        return self.ends  # its impostor pairs are no runs of positions

    @cached_property
    def firsts(self) -> np.ndarray:
        """The position of each subject's first image."""
        return np.flatnonzero(np.diff(self.ends, prepend=-1))

    @cached_property
    def seconds(self) -> np.ndarray:
        return self.firsts[self.has_second] + 1

    @cached_property
    def has_second(self) -> np.ndarray:
        return self.ends[self.firsts] > self.firsts + 1

    @cached_property
    def impostor_starts(self) -> np.ndarray:
        """The number of each first image's first impostor pair, and then the count of all."""
        return np.r_[0, np.cumsum(len(self.seconds) - self.has_second)]

    def count(self, genuine: bool) -> int:
        return super().count(True) if genuine else int(self.impostor_starts[-1])

    def pick(self, genuine: bool, numbers: np.ndarray) -> np.ndarray:
        if genuine:
            return super().pick(True, numbers)
        row = np.searchsorted(self.impostor_starts, numbers, side="right") - 1
        column = numbers - self.impostor_starts[row]
        column += self.has_second[row] & (self.seconds[column] > self.firsts[row])  # skip its own second
        return self.order[np.stack([self.firsts[row], self.seconds[column]], 1)]

    def fingerprint(self) -> str:
        return fingerprint(["first-second", self.subjects])

    def masked(self, same: np.ndarray | None, different: Sequence[np.ndarray] = ()) -> "Protocol":
        return listed(self).masked(same, different)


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

    def masked(self, same: np.ndarray | None, different: Sequence[np.ndarray] = ()) -> "ListedPairs":
        a, b = self.pairs.T
        kept = np.ones(len(a), bool) if same is None else (same[a] == same[b]) & (same[a] >= 0)
        for codes in different:
            kept &= codes[a] != codes[b]
        return ListedPairs(self.subjects, self.pairs[kept])


Protocol = AllPairs | ListedPairs


def numbered_pairs(protocol: Protocol, batch_size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield all pairs in batches, genuine first, as a slice of pair numbers and [K, 2] samples."""
    for genuine, offset in ((True, 0), (False, protocol.count(True))):
        count = protocol.count(genuine)
        for start in range(0, count, batch_size):
            stop = min(start + batch_size, count)
            yield slice(offset + start, offset + stop), protocol.pick(genuine, np.arange(start, stop))


def positions_of_pairs(protocol: Protocol, pairs: np.ndarray) -> np.ndarray:
    """Turn [K, 2] samples into their positions."""
    positions = np.zeros(len(protocol.subjects), np.int64)
    positions[protocol.order] = np.arange(len(protocol.order))
    return positions[pairs]


def listed(protocol: Protocol) -> ListedPairs:
    """List a protocol's pairs, in the order of their numbers."""
    batches = (pairs for _, pairs in numbered_pairs(protocol, 2**20))
    return ListedPairs(protocol.subjects, np.concatenate([np.empty((0, 2), np.int64), *batches]))
