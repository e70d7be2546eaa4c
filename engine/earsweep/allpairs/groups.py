"""`--by` on all pairs: each group's counts at the threshold that gives an FMR on the whole protocol.

That threshold lies just above one impostor score, and the impostor scores are never stored. So they are
counted against candidate values: every fp32 value of the range that the trial list suggests, or else a
coarser grid that the next round refines. Each pair is scored once per round, in its group or across
groups, so the threshold and the groups' rates rest on the very same scores.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earsweep.allpairs.executor import Executor
from earsweep.allpairs.single_row import RowScorer
from earsweep.core.device import to_device, to_host
from earsweep.core.progress import Progress
from earsweep.data.pairs import FirstSecond, Protocol, listed
from earsweep.evaluation.curve import Roc
from earsweep.evaluation.groups import (
    DEFAULT_FMR,
    GroupCounts,
    count_trials,
    group_codes,
    group_lines,
    without_rough_rates,
)
from earsweep.evaluation.rates import MIN_ERRORS, allowed_false_matches, lowest_threshold
from earsweep.scoring.backend import Backend
from earsweep.scoring.tally import ScoreCounter
from earsweep.scoring.tiles import Tile
from earsweep.store.rows import Group
from earsweep.store.run import TrialTable

log = logging.getLogger(__name__)

MAX_CANDIDATES = 2**23  # in one round, for all groups together
MIN_CANDIDATES = 64
DEVIATIONS = 5  # of the trial list's estimate, to either side
_HIGHEST = 0x7F7FFFFF  # the ordinal of the largest fp32


def _ordinal(value: np.floating) -> int:
    """Number the fp32 values in ascending order, with zero at 0."""
    return int(np.sign(value)) * int(np.abs(np.float32(value)).view(np.int32))


def _values(ordinals: np.ndarray) -> np.ndarray:
    return np.copysign(np.abs(ordinals).astype(np.int32).view(np.float32), ordinals, dtype=np.float32)


class _Counted(NamedTuple):
    """How many scores of one group lie below or up to each candidate value."""

    genuine: int
    impostor: int
    genuine_up_to: np.ndarray
    impostor_below: np.ndarray
    impostor_up_to: np.ndarray
    curve: Roc | None

    def just_above(self, index: int, curve: Roc | None) -> GroupCounts:
        errors = int(self.genuine_up_to[index]), self.impostor - int(self.impostor_up_to[index])
        return GroupCounts(self.genuine, self.impostor, *errors, curve)


class _CandidateCounter:
    """A reducer that counts both classes against the candidate values, and leaves the scores as they are."""

    def __init__(self, candidates: Tensor, backend: Backend) -> None:
        self.genuine, self.impostor = ScoreCounter(candidates, backend), ScoreCounter(candidates, backend)

    def add(self, tile: Tile, scores: Tensor) -> None:
        self.genuine.add(scores.index_select(0, tile.genuine))
        tile.blank(impostor := scores.index_fill(0, tile.genuine, -torch.inf), -torch.inf)
        self.impostor.add(impostor)


def _count_part(scorer: RowScorer, part: Protocol, candidates: np.ndarray, with_curve: bool) -> _Counted:
    sizes = part.count(True), part.count(False)

    def count(executor: Executor) -> _Counted:
        counter = _CandidateCounter(to_device(candidates, scorer.backend.device), executor.backend)
        curve = None
        if with_curve and all(sizes):
            curve = executor.measure_with(counter).roc
        else:
            executor.reduce_into({scorer.item: counter})
        genuine, below, up_to = to_host(counter.genuine.totals()[1], *counter.impostor.totals()[:2])
        return _Counted(*sizes, genuine, below, up_to, curve)

    none = np.zeros(len(candidates), np.int64)
    return scorer.run(part, count) if part.total else _Counted(0, 0, none, none, none, None)


def _likely_range(impostor: np.ndarray, fmr: float) -> tuple[int, int]:
    """Bracket the threshold by a sample of the impostor scores, as ordinals."""
    falling = np.sort(impostor)[::-1]
    expected = fmr * len(falling)
    margin = DEVIATIONS * (expected**0.5 + 1)
    low = falling[min(int(expected + margin), len(falling) - 1)]
    return _ordinal(low), _ordinal(falling[int(expected - margin)]) if expected >= margin else _HIGHEST


def _count_all(
    scorer: RowScorer,
    protocol: Protocol,
    codes: np.ndarray,
    fmr: float,
    sample: np.ndarray,
    progress: Progress,
) -> tuple[float, list[GroupCounts]]:
    """As `count_trials`, on all pairs. `sample` holds some of the impostor scores."""
    protocol = listed(protocol) if isinstance(protocol, FirstSecond) else protocol
    groups = range(codes.max() + 2)

    def part(group: int) -> Protocol:
        if group == groups[-1]:
            return protocol.masked(None, [codes])
        return protocol.masked(np.where(codes == group, 0, -1))

    must_reject = protocol.count(False) - allowed_false_matches(fmr, protocol.count(False))
    low, high = _likely_range(sample, fmr)
    curves: list[Roc | None] = []  # from the first round
    while True:
        size = min(high - low + 1, max(MIN_CANDIDATES, MAX_CANDIDATES // max(len(groups), 4)))
        ordinals = np.linspace(low, high, size).round().astype(np.int64)
        candidates, found = _values(ordinals), []
        with progress.task("Counting groups", protocol.total) as advance:
            for pairs in map(part, groups):
                found.append(_count_part(scorer, pairs, candidates, with_curve=not curves))
                advance(pairs.total)
        curves = curves or [each.curve for each in found]
        index = int(np.searchsorted(sum(each.impostor_up_to for each in found), must_reject))
        if index == size and high == _HIGHEST:
            raise FloatingPointError("a score is NaN")
        if index < size and sum(each.impostor_below[index] for each in found) < must_reject:
            break
        low = ordinals[index - 1] + 1 if index else -_HIGHEST
        high = ordinals[index] if index < size else _HIGHEST
    threshold = float(lowest_threshold(candidates[: index + 1], 0))  # the last of these is an impostor score
    return threshold, [each.just_above(index, curve) for each, curve in zip(found, curves, strict=True)]


def measure_groups(
    columns: Sequence[str],
    fmr: float | None,
    scores: np.ndarray,
    trials: TrialTable,
    pairs: tuple[int, int],
    rescore: Callable[[], tuple[RowScorer, Protocol] | None],
    progress: Progress,
) -> list[Group]:
    """Measure one row's groups of each column.

    Args:
        scores: The row's, on the trial list.
        pairs: The protocol's numbers of genuine and impostor pairs.
        rescore: Called if the trial list is a sample. If it gives None, the lines are estimates.
    """
    fmr = fmr or DEFAULT_FMR
    codes = {column: group_codes(trials, column)[1] for column in columns}
    is_sample = len(scores) < sum(pairs)
    whole = rescore() if columns and is_sample else None
    impostors = pairs[1] if whole else int((~trials.genuine).sum())
    if columns and allowed_false_matches(fmr, impostors) < MIN_ERRORS:
        cause = f"An FMR of {fmr:g} needs {MIN_ERRORS / fmr:,.0f} impostor pairs, and there are {impostors:,}"
        log.warning("%s, so the groups get no FMR and no FNMR. Raise --fmr.", cause)
    lines = []
    for column, own in codes.items():
        if whole:
            counted = _count_all(*whole, own, fmr, scores[~trials.genuine], progress)
        else:
            counted = count_trials(scores, trials, own, fmr)
        lines += group_lines(column, *counted, scores, trials)
    return [replace(line, exact=bool(whole) or not is_sample) for line in without_rough_rates(lines, fmr)]
