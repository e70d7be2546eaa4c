"""Each group's error rates at one shared threshold, as ISO/IEC 19795-10 asks, and their intervals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.protocols import column_values
from earsweep.evaluation.curve import Roc
from earsweep.evaluation.intervals import WITH_INTERVALS, bootstrap, with_intervals
from earsweep.evaluation.metrics import count_scores
from earsweep.evaluation.rates import MIN_ERRORS, allowed_false_matches, lowest_threshold
from earsweep.evaluation.roc import roc
from earsweep.store.rows import Group
from earsweep.store.run import TrialTable

DEFAULT_FMR = 1e-3
MAX_RESAMPLED = 50  # groups; more get no intervals
MIN_PAIRS = 30  # of a class; with fewer, even no error at all leaves a rate of 10% open
ACROSS = "(across values)"  # stands for the pairs whose two images are in different groups


class GroupCounts(NamedTuple):
    genuine: int
    impostor: int
    false_non_matches: int
    false_matches: int
    curve: Roc | None  # None without both classes


def within_groups(lines: Sequence[Group]) -> list[Group]:
    """Leave out the pairs across groups, and those of images whose group is unknown."""
    return [line for line in lines if line.group not in (ACROSS, "")]


def group_codes(trials: TrialTable, column: str) -> tuple[list[str], np.ndarray]:
    """Return the groups' names, and each sample's group."""
    if column not in trials.columns:
        cause = f"there is no such column, only {', '.join(trials.columns)}"
        raise EarsweepError(f"--by {column}: {cause}. A manifest, or --labels for templates, can add it.")
    return column_values(trials.columns[column], column)


def trials_by_group(trials: TrialTable, codes: np.ndarray) -> list[np.ndarray]:
    """List the trials within each group, and then those across groups."""
    a, b = codes[trials.pairs].T
    group = np.where(a == b, a, codes.max() + 1)
    order = np.argsort(group, kind="stable")
    return np.split(order, np.searchsorted(group[order], np.arange(1, codes.max() + 2)))


def count_trials(
    scores: np.ndarray, trials: TrialTable, codes: np.ndarray, fmr: float
) -> tuple[float, list[GroupCounts]]:
    """Return the threshold at an FMR, and the counts of each of `trials_by_group`."""
    impostor = np.sort(scores[~trials.genuine])
    threshold = lowest_threshold(impostor, allowed_false_matches(fmr, len(impostor)))
    counts = []
    for chosen in trials_by_group(trials, codes):
        own, others = scores[chosen][trials.genuine[chosen]], scores[chosen][~trials.genuine[chosen]]
        curve = roc(count_scores(own, [others])) if len(own) and len(others) else None
        errors = int((own < threshold).sum()), int((others >= threshold).sum())
        counts.append(GroupCounts(len(own), len(others), *errors, curve))
    return float(threshold), counts


def group_lines(
    column: str, threshold: float, counts: Sequence[GroupCounts], scores: np.ndarray, trials: TrialTable
) -> list[Group]:
    """Turn the counts into rates, with intervals from the trial list. The last line may be `ACROSS`."""
    names, codes = group_codes(trials, column)
    people = trials.people
    lines = []
    for name, own, chosen in zip([*names, ACROSS], counts, trials_by_group(trials, codes), strict=True):
        fmr = own.false_matches / own.impostor if own.impostor else None
        fnmr = own.false_non_matches / own.genuine if own.genuine else None
        line = Group(column, name, own.genuine, own.impostor, None, fmr, fnmr, threshold)
        line = replace(line, false_matches=own.false_matches, false_non_matches=own.false_non_matches)
        if own.curve:
            genuine = trials.genuine[chosen]
            can_resample = len(names) <= MAX_RESAMPLED and 0 < genuine.sum() < len(genuine)
            resampler = bootstrap(people[chosen], genuine) if can_resample else None
            resampled = resampler(scores[chosen]) if resampler else None
            ends: dict[str, Any] = with_intervals(own.curve.eer, own.curve.auc, resampled)
            line = replace(line, eer=own.curve.eer, auc=own.curve.auc, **ends)
        lines += [line] if own.genuine or own.impostor else []
    return lines


def without_rough_rates(lines: Sequence[Group], fmr: float) -> list[Group]:
    """Blank each figure that rests on too few pairs. The lines of a column must cover all its pairs."""
    impostors: Counter[str] = Counter()
    for line in lines:
        impostors[line.column] += line.impostor
    kept = []
    for line in lines:
        blank = []
        if allowed_false_matches(fmr, impostors[line.column]) < MIN_ERRORS:
            blank += ["threshold", "fmr", "fnmr", "false_matches", "false_non_matches"]
        errors = max(allowed_false_matches(fmr, line.impostor), round((line.fmr or 0) * line.impostor))
        if errors < MIN_ERRORS or line.impostor < MIN_PAIRS:
            blank.append("fmr")
        if line.genuine < MIN_PAIRS:
            blank.append("fnmr")
        if min(line.genuine, line.impostor) < MIN_PAIRS:
            blank += WITH_INTERVALS
        changes: dict[str, Any] = dict.fromkeys(blank)
        kept.append(replace(line, **changes))
    return kept
