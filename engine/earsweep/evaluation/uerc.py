"""The figures of UERC 2023, as its public kit defines them. They are not figures of all pairs.

Each image is scored against each subject by that subject's best other image. Each subject gets one ROC, and
the curves are averaged point by point, each padded with its last point to the length of the longest.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.metrics import roc_curve

from earsweep.store.rows import UercGroup

ALL = "all"
IGNORED_ETHNICITY = "other"
EER_WEIGHT = 0.8  # in the ranking; the Gini coefficient has the rest


def _measure(best: np.ndarray, subjects: np.ndarray, chosen: np.ndarray, names: tuple[str, str]) -> UercGroup:
    """Measure the `chosen` subjects, and their images alone."""
    images = np.flatnonzero(np.isin(subjects, chosen))
    own = subjects[images]
    curves = []
    highest, first = np.full(len(images), -np.inf, np.float32), np.zeros_like(own)
    for subject in chosen:
        scores = best[subject, images].clip(min=-1)  # a lone image meets only itself, which scores -1
        curves.append(np.stack(roc_curve(own == subject, scores)[:2]))
        first[scores > highest] = subject
        np.maximum(highest, scores, out=highest)
    longest = max(curve.shape[1] for curve in curves)
    padded = (np.pad(each, ((0, 0), (0, longest - each.shape[1])), "edge") for each in curves)
    fmr, hits = sum(padded, np.zeros((2, longest))) / len(curves)
    return UercGroup(
        *names,
        images=len(images),
        subjects=len(chosen),
        auc=float(np.trapezoid(hits, fmr)),
        eer=float(fmr[np.abs(fmr - (1 - hits)).argmin()]),
        fnmr_at_1e_2=float(1 - hits[np.searchsorted(fmr, 0.01)]),
        rank1=float((first == own).mean()),
    )


def uerc_groups(
    best: np.ndarray, subjects: np.ndarray, traits: Mapping[int, tuple[str, str]]
) -> list[UercGroup]:
    """Measure each gender and ethnicity that has two subjects, and last all subjects together.

    Args:
        best: The [subjects, images] best scores.
        subjects: Each image's subject.
        traits: The gender and ethnicity of each subject that takes part. They may be empty.
    """
    numbers = np.array(list(traits))
    members = {
        names: numbers[[own == names for own in traits.values()]] for names in sorted(set(traits.values()))
    }
    members = {names: chosen for names, chosen in members.items() if all(names) and len(chosen) > 1}
    return [
        _measure(best, subjects, chosen, names) for names, chosen in (members | {(ALL, ALL): numbers}).items()
    ]


def gini_and_ranking(groups: Sequence[UercGroup]) -> tuple[float | None, float | None]:
    """Return the Gini coefficient of the EERs, and the challenge's score. The kit counts `all` as a group."""
    eers = np.array([group.eer for group in groups])
    if len(eers) < 2 or not eers.any():
        return None, None
    gini = float(np.abs(eers[:, None] - eers).mean() / (2 * eers.mean()))
    return gini, float(EER_WEIGHT * eers.mean() + (1 - EER_WEIGHT) * gini)
