"""The trial list: the pairs whose scores are stored for every row of a run."""

from dataclasses import dataclass

import numpy as np

from earsweep.data.pairs import Protocol

MAX_PER_CLASS = 2**17


@dataclass(frozen=True)
class Trials:
    pairs: np.ndarray  # [T, 2] samples
    genuine: np.ndarray  # [T] bool; the genuine pairs come first


def trial_list(protocol: Protocol, max_per_class: int = MAX_PER_CLASS) -> Trials:
    """Choose the trial list. A class above `max_per_class` gives one pair from each equal stratum."""
    # NumPy freezes RandomState's stream, and runs of different releases must draw the same list.
    random = np.random.RandomState(0)
    classes = []
    for genuine in (True, False):
        total = protocol.count(genuine)
        count = min(total, max_per_class)
        edges = np.arange(count + 1) * total // max(count, 1)
        offsets = (random.random_sample(count) * np.diff(edges)).astype(np.int64)
        classes.append(protocol.pick(genuine, edges[:-1] + offsets))
    pairs = np.concatenate(classes)
    return Trials(pairs, np.arange(len(pairs)) < len(classes[0]))
