"""Pool several templates of one subject into one."""

import numpy as np


def pool(templates: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of each group's templates at unit length, and the length that it had.

    The groups are numbered from 0, with no gaps.
    """
    order = np.argsort(groups, kind="stable")
    sums = np.add.reduceat(templates[order], np.flatnonzero(np.diff(groups[order], prepend=-1)))
    lengths = np.linalg.norm(sums, axis=1)
    return sums / lengths.clip(1e-30)[:, None], lengths
