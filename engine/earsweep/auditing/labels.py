"""Find images that probably have the wrong subject.

An image is compared with each subject's mean template, which is far steadier than a single image.
"""

from typing import NamedTuple

import numpy as np

from earsweep.core.batches import split_rows

SCORES_AT_ONCE = 2**24
# An image is probably mislabelled if it is less like its own subject than this share of all images are ...
MAX_OWN_SHARE = 0.1
MIN_OTHER_SHARE = 0.25  # ... and more like another subject than this share are like their own,
MIN_LEAD = 0.5  # ... which leads its impostors by this share of what an own subject usually does
MAX_SUSPECT_SHARE = 1 / 3  # of the images; beyond it the templates are at fault, and not the labels


class Suspect(NamedTuple):
    row: int
    other: int  # the subject that it looks like
    own_score: float
    other_score: float
    is_probable: bool


def impostor_rank(subjects: int) -> int:
    """Return how many nearest subjects may be one person. The next one counts as an impostor."""
    return min(4, max(2, subjects // 8), (subjects - 1) // 2)


def subject_sums(templates: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    sums = np.zeros((subjects.max() + 1, templates.shape[1]), np.float32)
    np.add.at(sums, subjects, templates)
    return sums


def _unit(values: np.ndarray) -> np.ndarray:
    return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-6)


def can_judge(suspects: int, subjects: np.ndarray) -> bool:
    """Return whether templates that suspect so many images tell the subjects apart well enough."""
    return bool(suspects <= MAX_SUSPECT_SHARE * (np.bincount(subjects)[subjects] > 1).sum())


def find_suspects(templates: np.ndarray, subjects: np.ndarray) -> list[Suspect]:
    """List the images that are more like another subject than like the rest of their own, the clearest first.

    `templates` have unit length. A subject's only image has nothing to disagree with.
    """
    sums, counts = subject_sums(templates, subjects), np.bincount(subjects)
    means = _unit(sums)
    own, other, best = np.zeros(len(subjects)), np.zeros(len(subjects)), np.zeros_like(subjects)
    impostor, rank = np.zeros(len(subjects)), impostor_rank(len(counts))
    for rows in split_rows(np.arange(len(subjects)), max(1, SCORES_AT_ONCE // max(sums.shape))):
        own[rows] = (templates[rows] * _unit(sums[subjects[rows]] - templates[rows])).sum(1)
        scores = np.where(counts > 0, templates[rows] @ means.T, -np.inf)
        scores[np.arange(len(rows)), subjects[rows]] = -np.inf
        other[rows], best[rows] = scores.max(1), scores.argmax(1)
        impostor[rows] = -np.partition(-scores, rank)[:, rank]
    is_mated = counts[subjects] > 1
    if not len(rows := np.flatnonzero(is_mated & (other > own))):
        return []
    low, high = np.quantile(own[is_mated], [MAX_OWN_SHARE, MIN_OTHER_SHARE])
    is_probable = (own <= low) & (other >= high) & can_judge(len(rows), subjects)
    if rank:  # two subjects leave no impostor
        is_probable &= other - impostor >= MIN_LEAD * np.median((own - impostor)[is_mated])
    return [
        Suspect(row, int(best[row]), float(own[row]), float(other[row]), bool(is_probable[row]))
        for row in rows[np.argsort((own - other)[rows], kind="stable")].tolist()
    ]
