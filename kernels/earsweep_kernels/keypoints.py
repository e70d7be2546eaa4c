"""Count the geometrically consistent matches between keypoints. CPU only."""

import numpy as np
from numba import njit


@njit(nogil=True, cache=True)
def _pairs(gaps: np.ndarray, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Find mutual nearest neighbours that pass the ratio test on either side. `gaps` are squared."""
    rows, columns = gaps.shape
    down, down_next = np.full(columns, np.inf, np.float32), np.full(columns, np.inf, np.float32)
    nearest_row = np.zeros(columns, np.int32)
    for row in range(rows):
        for column in range(columns):
            gap, least = gaps[row, column], down[column]
            down_next[column] = min(down_next[column], max(gap, least))
            nearest_row[column] = row if gap < least else nearest_row[column]
            down[column] = min(gap, least)
    ours, theirs, count = np.empty(columns, np.int64), np.empty(columns, np.int64), 0
    for column in range(columns):
        row, least, across_next = nearest_row[column], down[column], np.float32(np.inf)
        for other in range(columns):
            if other != column:
                across_next = min(across_next, gaps[row, other])
                if across_next <= least:
                    break
        if least < min(across_next, down_next[column]) and least < ratio**2 * max(
            across_next, down_next[column]
        ):
            ours[count], theirs[count] = row, column
            count += 1
    return ours[:count], theirs[:count]


@njit(nogil=True, cache=True)
def consistent_matches(
    gaps: np.ndarray,  # [A, B] squared distances between descriptors
    a: np.ndarray,  # [A, 2] x and y, as shares of the side
    b: np.ndarray,  # [B, 2]
    ratio: float,
    max_angle: float,  # radians
    max_length: float,
) -> int:
    """Return the size of the largest group of geometrically consistent matches.

    With the images side by side, each match is a line. A group is the lines whose angle and length are
    close to those of one line.
    """
    ours, theirs = _pairs(gaps, ratio)
    # The image with fewer keypoints goes on the left, so that the order of a pair does not matter.
    sign = 1.0 if (len(a), a.sum()) <= (len(b), b.sum()) else -1.0
    across, down = 1 + sign * (b[theirs, 0] - a[ours, 0]), sign * (b[theirs, 1] - a[ours, 1])
    angle, length, most = np.arctan2(down, across), np.hypot(across, down), 0
    for line in range(len(ours)):
        agreeing = 0
        for other in range(len(ours)):
            agreeing += (
                abs(angle[other] - angle[line]) <= max_angle
                and abs(length[other] - length[line]) <= max_length
            )
        most = max(most, agreeing)
    return most
