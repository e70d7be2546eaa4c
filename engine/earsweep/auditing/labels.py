"""Find images that probably have the wrong subject, and subjects that are probably one person.

Both compare with each subject's mean template, which is far steadier than a single image.
"""

from typing import NamedTuple

import numpy as np

from earsweep.core.batches import split_rows

SCORES_AT_ONCE = 2**24
# An image is probably mislabelled if it is less like its own subject than this share of all images are ...
MAX_OWN_SHARE = 0.1
MIN_OTHER_SHARE = 0.25  # ... and more like another subject than this share are like their own
MAX_SUSPECT_SHARE = 1 / 3  # of the images; beyond it the templates are at fault, and not the labels
LISTED_PERSON, PROBABLE_PERSON = 0.7, 0.9  # of the ratio in `find_same_people`


class Suspect(NamedTuple):
    row: int
    other: int  # the subject that it looks like
    own_score: float
    other_score: float
    is_probable: bool


class SamePerson(NamedTuple):
    a: int  # subjects
    b: int
    similarity: float

    @property
    def is_probable(self) -> bool:
        return self.similarity >= PROBABLE_PERSON


def _sums(templates: np.ndarray, subjects: np.ndarray) -> np.ndarray:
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
    sums, counts = _sums(templates, subjects), np.bincount(subjects)
    means = _unit(sums)
    own, other, best = np.zeros(len(subjects)), np.zeros(len(subjects)), np.zeros_like(subjects)
    for rows in split_rows(np.arange(len(subjects)), max(1, SCORES_AT_ONCE // max(sums.shape))):
        own[rows] = (templates[rows] * _unit(sums[subjects[rows]] - templates[rows])).sum(1)
        scores = np.where(counts > 0, templates[rows] @ means.T, -np.inf)
        scores[np.arange(len(rows)), subjects[rows]] = -np.inf
        other[rows], best[rows] = scores.max(1), scores.argmax(1)
    is_mated = counts[subjects] > 1
    if not len(rows := np.flatnonzero(is_mated & (other > own))):
        return []
    low, high = np.quantile(own[is_mated], [MAX_OWN_SHARE, MIN_OTHER_SHARE])
    is_probable = (own <= low) & (other >= high) & can_judge(len(rows), subjects)
    order = rows[np.argsort((own - other)[rows], kind="stable")]
    return [
        Suspect(*each)
        for each in zip(
            *(x.tolist() for x in (order, best[order], own[order], other[order], is_probable[order])),
            strict=True,
        )
    ]


def find_same_people(templates: np.ndarray, subjects: np.ndarray) -> list[SamePerson]:
    """List the pairs of subjects whose images are as alike across the two as within each, the clearest first.

    The similarity is the mean score across them over the mean score within them, which is 1 for one person.
    A subject that is less alike than the median subject, or has one image, counts with that median.
    """
    sums, counts = _sums(templates, subjects), np.bincount(subjects)
    is_mated = counts > 1
    if not is_mated.any():
        return []
    within = (np.square(sums).sum(1) - counts) / np.maximum(counts * (counts - 1), 1)
    within = np.maximum(within, max(np.median(within[is_mated]), 1e-6))
    scaled = sums / (np.maximum(counts, 1) * np.sqrt(within))[:, None]
    found = []
    for rows in split_rows(np.arange(len(sums)), max(1, SCORES_AT_ONCE // len(sums))):
        ratios = scaled[rows] @ scaled.T
        pairs = np.argwhere((ratios >= LISTED_PERSON) & (rows[:, None] < np.arange(len(sums)))).tolist()
        found += [SamePerson(int(rows[a]), b, float(ratios[a, b])) for a, b in pairs]
    return sorted(found, key=lambda each: -each.similarity)
