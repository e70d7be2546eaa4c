"""Find subjects that are probably one person.

An encoder from another camera scores all of a set's images as alike, so no level of scores means anything.
Two subjects are judged by how much closer they are than the set's own nearest impostors.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from earsweep.auditing.labels import SCORES_AT_ONCE, impostor_rank, subject_sums
from earsweep.core.batches import split_rows
from earsweep.data.samples import evenly_spaced

LISTED, PROBABLE = 0.4, 0.7  # similarities
LISTED_LEAD, PROBABLE_LEAD = 1.0, 2.5  # over the impostors, in standard errors of a distance
# Under weak templates, impostors trail off towards no distance, and strangers reach a lead of 3.8. The
# sign is a second-nearest subject that is usually closer than this share of the fifth-nearest.
TRAILING, TRAILING_LEAD = 0.78, 4.5
MIN_SPREAD = 0.5  # of a subject's images, over the median subject's; less is a sign of another camera
RESIDUALS = 2048  # images that the standard error comes from


class SamePerson(NamedTuple):
    a: int  # subjects
    b: int
    similarity: float
    is_probable: bool


def _noise(templates: np.ndarray, subjects: np.ndarray, means: np.ndarray, counts: np.ndarray) -> float:
    """Estimate the deviation of a score that comes from images' differences from their subjects' means."""
    mated = np.flatnonzero(counts[subjects] > 1)
    rows = mated[evenly_spaced(len(mated), RESIDUALS)]
    own = subjects[rows]
    residuals = (templates[rows] - means[own]) * np.sqrt(counts[own] / (counts[own] - 1))[:, None]
    products = (residuals @ residuals.T)[own[:, None] != own]
    return float(np.sqrt(np.square(products).mean())) if len(products) else 0.0


def find_same_people(templates: np.ndarray, subjects: np.ndarray, own: int | None = None) -> list[SamePerson]:
    """List the subjects that may be one person, the clearest first.

    Subjects from number `own` on are a training set's. It changes no finding within the first set.
    """
    own = subjects.max() + 1 if own is None else own
    is_own = subjects < own
    found = _close_pairs(templates[is_own], subjects[is_own], own)
    if not is_own.all():
        found += [pair for pair in _close_pairs(templates, subjects, own) if pair.a < own <= pair.b]
    return sorted(found, key=_clearest_first)


def _close_pairs(templates: np.ndarray, subjects: np.ndarray, own: int) -> list[SamePerson]:
    """List the pairs of subjects that are far closer than their nearest impostors.

    The distance of two subjects is the sum of their mean genuine scores, minus twice the mean score across
    them, which is 0 for one person. The similarity falls from 1 there to 0 at the impostors' distance.
    """
    counts = np.bincount(subjects)
    is_mated = counts > 1
    if not is_mated.any():
        return []
    means = subject_sums(templates, subjects) / counts[:, None].astype(np.float32)
    within = (counts * np.square(means).sum(1) - 1) / np.maximum(counts - 1, 1)
    # A subject with one image, or with a stranger's among its own, would otherwise be close to everyone.
    typical = np.full(len(counts), np.median(within[is_mated]), np.float32)
    for part in (slice(own), slice(own, None)):
        if is_mated[part].any():
            typical[part] = np.median(within[part][is_mated[part]])
    within = np.where(is_mated, np.maximum(within, typical), typical)

    rank, nearest, distances = impostor_rank(len(counts)), [], []
    for rows in split_rows(np.arange(len(counts)), max(1, SCORES_AT_ONCE // len(counts))):
        apart = within[rows, None] + within - 2 * means[rows] @ means.T
        apart[np.arange(len(rows)), rows] = np.inf
        nearest.append(np.argpartition(apart, rank)[:, : rank + 1].copy())
        distances.append(np.take_along_axis(apart, nearest[-1], 1))
    b, distance = np.concatenate(nearest), np.concatenate(distances)  # [S, rank + 1], with the impostor last
    impostor = distance[:, -1]
    trails = np.median(np.sort(distance)[:, min(1, rank)]) < TRAILING * np.median(impostor)
    a, b, distance = np.repeat(np.arange(len(counts)), rank), b[:, :-1].ravel(), distance[:, :-1].ravel()

    # Two subjects that a camera of their own sets apart have no near impostors, so the median one caps those.
    # Where that camera also squeezes all scores together, the cap shrinks with the subjects' spread.
    spread = (1 - within) / (1 - typical).clip(1e-6)
    cap = np.median(impostor) * np.minimum(1, np.maximum(spread[a], spread[b]) / MIN_SPREAD)
    reference = np.minimum(np.minimum(impostor[a], impostor[b]), cap).clip(1e-6)
    lead = reference - distance.clip(0)
    error = 2**0.5 * _noise(templates, subjects, means, counts) * (1 / counts[a] + 1 / counts[b]) + 1e-5
    similarity = lead / reference
    is_probable = (similarity >= PROBABLE) & (lead >= (TRAILING_LEAD if trails else PROBABLE_LEAD) * error)
    return [
        SamePerson(int(a[k]), int(b[k]), float(similarity[k]), bool(is_probable[k]))
        for k in np.flatnonzero((a < b) & (similarity >= LISTED) & (lead >= LISTED_LEAD * error))
    ]


def _clearest_first(pair: SamePerson) -> tuple[bool, float]:
    return not pair.is_probable, -pair.similarity


def to_join(people: Sequence[SamePerson], persons: Sequence[str]) -> list[SamePerson]:
    """Leave only those pairs probable whose subjects may be joined.

    Subjects are joined only if every two of them are probable, so that no chain leads to a stranger. Two that
    have one person already are that person's two ears, and no finding. `persons` has each subject's person.
    Higher numbers are a training set's subjects, which are never joined.
    """
    probable = {frozenset(pair[:2]) for pair in people if pair.is_probable}
    groups = [[subject] for subject in range(len(persons))]
    kept = []
    for pair in people:
        if pair.b < len(persons) and persons[pair.a] == persons[pair.b]:
            continue
        if pair.b < len(persons) and groups[pair.a] is not groups[pair.b]:
            if probable.issuperset(map(frozenset, product(groups[pair.a], groups[pair.b]))):
                joined = groups[pair.a] + groups[pair.b]
                for subject in joined:
                    groups[subject] = joined
            else:
                pair = pair._replace(is_probable=False)
        kept.append(pair)
    return sorted(kept, key=_clearest_first)
