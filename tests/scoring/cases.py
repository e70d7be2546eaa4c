"""Seeded protocols and templates. Their scores are small whole numbers, so they are exact and often tie."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch

from earsweep.data.pairs import AllPairs, FirstSecond
from earsweep.scoring.grid import cut_triangle
from earsweep.scoring.templates import Templates

KINDS = ("all", "members", "same", "different", "first-second")


@dataclass
class Case:
    protocol: AllPairs
    pairs: np.ndarray  # [K, 2] samples, listed from the protocol's definition
    values: np.ndarray  # [N, D]
    blocks: list

    @property
    def matrix(self):
        return self.values @ self.values.T

    @property
    def scores(self):
        return self.matrix[tuple(self.pairs.T)]

    @property
    def genuine(self):
        return np.equal(*self.protocol.subjects[self.pairs].T)


def drawn_case(kind, seed):
    random = np.random.default_rng(seed)
    count = random.integers(20, 60)
    subjects = random.integers(random.integers(3, 12), size=count)
    codes, members = random.integers(-1, 2, count), np.flatnonzero(random.random(count) < 0.7)
    protocol = {
        "all": AllPairs(subjects),
        "members": AllPairs(subjects, members),
        "same": AllPairs(subjects, same=codes),
        "different": AllPairs(subjects, different=(codes + 1,)),
        "first-second": FirstSecond(subjects),
    }[kind]
    places = [(subjects[:row] == subject).sum() for row, subject in enumerate(subjects)]
    is_pair = {
        "all": lambda a, b: True,
        "members": lambda a, b: a in members and b in members,
        "same": lambda a, b: codes[a] == codes[b] >= 0,
        "different": lambda a, b: codes[a] != codes[b],
        "first-second": lambda a, b: subjects[a] == subjects[b] or {places[a], places[b]} == {0, 1},
    }[kind]
    pairs = np.array([pair for pair in combinations(range(count), 2) if is_pair(*pair)])
    values = random.integers(-2, 3, (count, 16)) + random.integers(-1, 2, (12, 16))[subjects]
    shape = [(8, 8, None), (16, 32, 8), (8, 24, None), (64, 64, 16)][seed % 4]
    return Case(protocol, pairs, values.astype(np.float32), cut_triangle(protocol, *shape).blocks)


def computed(tile, protocol, values, device):
    """Compute a tile in two ranges of columns, as for a split layer, over memory that held NaN."""
    scores = torch.full((tile.area,), torch.nan, device=device)
    for number, part in enumerate(np.split(values[protocol.order], 2, 1)):
        templates = Templates(torch.tensor(part, device=device), np.arange(len(part)))
        tile.compute(templates, scores, add=number > 0)
    return scores
