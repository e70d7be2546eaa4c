"""The trial list: the pairs whose scores every row of a run keeps."""

from dataclasses import dataclass

import numpy as np

from earsweep.data.protocols import Protocol

MAX_PER_CLASS = 2**17


@dataclass(frozen=True)
class Trials:
    pairs: np.ndarray  # [T, 2] samples
    genuine: np.ndarray  # [T] bool; the genuine pairs come first


def trial_list(protocol: Protocol, most: int = MAX_PER_CLASS) -> Trials:
    """All pairs of a class or, where it has more than `most`, one from each of `most` equal stretches."""
    # NumPy freezes RandomState's stream, and runs of different releases must draw the same list.
    random = np.random.RandomState(0)
    classes = []
    for genuine in (True, False):
        total = protocol.count(genuine)
        count = min(total, most)
        edges = np.arange(count + 1) * total // max(count, 1)
        offsets = (random.random_sample(count) * np.diff(edges)).astype(np.int64)
        classes.append(protocol.pick(genuine, edges[:-1] + offsets))
    pairs = np.concatenate(classes)
    return Trials(pairs, np.arange(len(pairs)) < len(classes[0]))
