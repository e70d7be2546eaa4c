"""The figures of UERC 2023, as its public kit defines them. They are not figures of all pairs.

Each image is scored against each subject by that subject's best other image. Each subject gets one ROC, and
the curves are averaged point by point, each padded with its last point to the length of the longest.

One tie among the scores adds points to a curve, and shifts the rest of it. fp32 has enough ties to move the
EER by two points, so these scores are float64, as the kit's are for features from a file.
"""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.metrics import roc_curve
from torch import Tensor
from torch.nn.functional import normalize

from earsweep.core.device import to_device, to_host
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Advance, Progress
from earsweep.data.samples import Samples
from earsweep.data.uerc import ANNOTATED, ANNOTATIONS
from earsweep.store.rows import UercGroup

log = logging.getLogger(__name__)

ALL = "all"
IGNORED_ETHNICITY = "other"
EER_WEIGHT = 0.8  # in the ranking; the Gini coefficient has the rest


def _best_scores(units: Tensor, is_own: np.ndarray) -> np.ndarray:
    """Return each image's best score against the images that are marked. Against itself it scores -1."""
    own = to_device(np.flatnonzero(is_own), units.device)
    scores = units[own] @ units.T
    within = scores[:, own]
    scores[:, own] = within.maximum(within.T).fill_diagonal_(-1)  # a pair has one score, to the last bit
    return to_host(scores.amax(0))[0]


def _measure(
    units: Tensor, subjects: np.ndarray, chosen: np.ndarray, names: tuple[str, str], advance: Advance
) -> UercGroup:
    """Measure the `chosen` subjects, and their images alone."""
    images = np.flatnonzero(np.isin(subjects, chosen))
    own, units = subjects[images], units[to_device(images, units.device)]
    curves = []
    highest, first = np.full(len(images), -np.inf), np.zeros_like(own)
    for subject in chosen:
        scores = _best_scores(units, own == subject)
        curves.append(np.stack(roc_curve(own == subject, scores)[:2]))
        first[scores > highest] = subject
        np.maximum(highest, scores, out=highest)
        advance(1)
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


def _traits(samples: Samples) -> dict[int, tuple[str, str]]:
    """Return the gender and ethnicity of each subject that takes part. They are empty where unknown."""
    if not all(name in samples.columns for name in ANNOTATED):
        log.warning("There are no groups, and so no ranking. Add --labels with %s.", ANNOTATIONS)
    genders, ethnicities = (
        samples.values(name) if name in samples.columns else [""] * len(samples) for name in ANNOTATED
    )
    traits: dict[int, tuple[str, str]] = {}
    for row, subject in enumerate(samples.subjects.tolist()):
        if traits.setdefault(subject, own := (genders[row], ethnicities[row])) != own:
            name = samples.columns["subject"][row]
            raise EarsweepError(
                f"{samples.source}: subject `{name}` has two genders or ethnicities. Keep one."
            )
    kept = {subject: own for subject, own in traits.items() if own[1].lower() != IGNORED_ETHNICITY}
    if left_out := len(traits) - len(kept):
        log.info("As in the kit, %d subject(s) of ethnicity `%s` are left out.", left_out, IGNORED_ETHNICITY)
    if len(kept) < 2:
        raise EarsweepError(f"{samples.source}: UERC 2023's figures need two subjects at least.")
    return kept


def uerc_groups(
    templates: np.ndarray, samples: Samples, device: torch.device, progress: Progress
) -> list[UercGroup]:
    """Measure each gender and ethnicity that has two subjects, and last all subjects together."""
    traits = _traits(samples)
    numbers = np.array(list(traits))
    members = {
        names: numbers[[own == names for own in traits.values()]] for names in sorted(set(traits.values()))
    }
    members = {names: chosen for names, chosen in members.items() if all(names) and len(chosen) > 1}
    members[ALL, ALL] = numbers
    values = to_device(templates.astype(float), device)
    units = normalize(values.div_(values.abs().amax(1, keepdim=True)))  # so that no square overflows
    with progress.task("Scoring subjects", sum(map(len, members.values()))) as advance:
        return [
            _measure(units, samples.subjects, chosen, names, advance) for names, chosen in members.items()
        ]


def gini_and_ranking(groups: Sequence[UercGroup]) -> tuple[float | None, float | None]:
    """Return the Gini coefficient of the EERs, and the challenge's score. The kit counts `all` as a group."""
    eers = np.array([group.eer for group in groups])
    if len(eers) < 2 or not eers.any():
        return None, None
    gini = float(np.abs(eers[:, None] - eers).mean() / (2 * eers.mean()))
    return gini, float(EER_WEIGHT * eers.mean() + (1 - EER_WEIGHT) * gini)
