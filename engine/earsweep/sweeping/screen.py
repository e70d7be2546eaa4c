"""`--screen`: score the rows on growing samples, and leave only the finalists to be scored on all pairs.

That choice sees everyone. So for the nested EER, each fold of people also gets finalists of its own, from
the pairs of the other folds alone.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import AllPairs, ListedPairs
from earsweep.data.trials import trial_list
from earsweep.evaluation.eer import exact_eer
from earsweep.evaluation.fusion import FOLDS, person_folds
from earsweep.evaluation.intervals import Bootstrap
from earsweep.store.rows import Row
from earsweep.store.run import RowScores
from earsweep.store.screening import FoldFinalists, lacks_fold_finalists
from earsweep.sweeping.resume import SweepRun
from earsweep.sweeping.runner import score_rows
from earsweep.sweeping.spec import SweepSpec

log = logging.getLogger(__name__)

FIRST = 480  # images of the first round
GROWTH = 2.5
LAST = 0.55  # no round takes a larger share of the images
MIN_PER_SUBJECT = 4  # images of a subject; more people tell more than more images do
RESAMPLES = 200
MAX_RESAMPLED = 20_000  # trials of each class
CONFIDENCE = 0.975  # with which a row must be worse than the top row to be dropped


def sample_order(subjects: np.ndarray) -> np.ndarray:
    """Order the samples so that any prefix is a fair sample: a few of one subject, then of another."""
    random = np.random.RandomState(0)
    shuffled = random.permutation(len(subjects))
    grouped = shuffled[np.argsort(subjects[shuffled], kind="stable")]
    counts = np.bincount(subjects)
    owner = subjects[grouped]
    turn = (np.arange(len(subjects)) - (np.cumsum(counts) - counts)[owner]) // MIN_PER_SUBJECT
    # Subjects with more images come round more often, as they do in the whole set.
    when = (turn + random.random_sample(len(counts))[owner]) / np.ceil(counts / MIN_PER_SUBJECT)[owner]
    return grouped[np.argsort(when, kind="stable")]


def _survivors(rows: Mapping[int, Row], deltas: Mapping[int, np.ndarray], keep: int) -> list[int]:
    """List each norm's rows, best first, that its top row is not shown to beat, and at least `keep`."""
    alive = []
    for norm in dict.fromkeys(row.norm for row in rows.values()):
        own = sorted((n for n in rows if rows[n].norm == norm), key=lambda n: (rows[n].flat, rows[n].eer, n))
        for rank, number in enumerate(own):
            gaps = rows[number].eer - rows[own[0]].eer + deltas[number] - deltas[own[0]]
            if rank < keep or (not rows[number].flat and np.nanquantile(gaps, 1 - CONFIDENCE) <= 0):
                alive.append(number)
    return alive


def _best(alive: list[int], spec: SweepSpec, keep: int) -> list[int]:
    """Select the first `keep` rows of each norm."""
    norms = [spec.rows[number][1] for number in alive]
    return [number for rank, number in enumerate(alive) if norms[:rank].count(norms[rank]) < keep]


def _round(
    spec: SweepSpec,
    alive: set[int],
    sample: AllPairs,
    folds: np.ndarray,
    watch: Stopwatch,
    progress: Progress,
) -> tuple[dict[int, tuple[Row, RowScores]], dict[int, np.ndarray], np.ndarray]:
    """Score the rows on the sample.

    Returns them, their EERs' bootstrap deltas, and their [folds, rows] EERs without each fold's people.
    """
    trials = trial_list(sample)
    rows, deltas = {}, {}
    without = np.full((FOLDS, len(spec.rows)), np.inf)
    others = [(folds[trials.pairs] != fold).all(1) for fold in range(FOLDS)]
    kept = [(np.flatnonzero(own & trials.genuine), np.flatnonzero(own & ~trials.genuine)) for own in others]
    # Evenly spaced trials are enough to estimate an EER's spread.
    classes = map(np.flatnonzero, (trials.genuine, ~trials.genuine))
    used = np.concatenate([own[:: -(-len(own) // MAX_RESAMPLED)] for own in classes])
    people = np.array(spec.loaded.samples.persons)[trials.pairs[used]]
    resampler = Bootstrap(people, trials.genuine[used], RESAMPLES)

    def note(number: int, row: Row, scores: RowScores) -> None:
        deltas[number] = resampler(scores.trial_scores[used]).eer
        rows[number] = row, replace(scores, trial_scores=np.empty(0, np.float32))  # they are of other pairs
        for fold, both in enumerate(kept):
            if not row.flat and all(map(len, both)):
                without[fold, number] = exact_eer(*map(scores.trial_scores.take, both))

    description = f"Screening {len(alive)} rows on {len(sample.order):,} images"
    score_rows(spec, spec.plan(alive, sample), note, watch, progress, description)
    return rows, deltas, without


def _fold_finalists(
    spec: SweepSpec,
    by_fold: list[list[int]],
    finalists: list[int],
    folds: np.ndarray,
    watch: Stopwatch,
    progress: Progress,
) -> FoldFinalists:
    """Score those of the folds' finalists on the trial list that will not be scored on all pairs."""
    allowed = np.array([np.isin(range(len(spec.rows)), own) for own in by_fold])
    pairs = ListedPairs(spec.protocol.subjects, trial_list(spec.protocol).pairs)
    scores: dict[int, np.ndarray] = {}

    def note(number: int, _: Row, scored: RowScores) -> None:
        scores[number] = scored.trial_scores

    if extra := set(np.flatnonzero(allowed.any(0)).tolist()) - set(finalists):
        score_rows(spec, spec.plan(extra, pairs), note, watch, progress, "Scoring the folds' finalists")
    return FoldFinalists(folds, allowed, np.array([*scores], int), np.array([*scores.values()]))


def _find_finalists(
    spec: SweepSpec, run: SweepRun, folds: np.ndarray, watch: Stopwatch, progress: Progress
) -> list[int]:
    """Screen the rows and return the finalists. A row that drops out is saved as an estimate."""
    count = spec.settings.keep
    order = sample_order(spec.protocol.subjects)
    size = FIRST
    alive = list(range(len(spec.rows)))
    by_fold = [alive] * FOLDS
    share = 1.0  # of a norm's rows, that a fold keeps
    latest: dict[int, tuple[Row, RowScores]] = {}

    def drop_all_but(staying: list[int]) -> list[int]:
        for number in set(alive) - set(staying) - run.finished.keys():
            run.save(number, *latest[number])
        return staying

    while len(_best(alive, spec, count)) < len(alive) and size <= LAST * len(order):
        assert isinstance(spec.protocol, AllPairs)  # a list has SIFT's one row at most
        sample = replace(spec.protocol, members=np.sort(order[:size]))
        if sample.count(True) >= FIRST // 4 and sample.count(False):
            rows, deltas, without = _round(spec, set(alive).union(*by_fold), sample, folds, watch, progress)
            latest |= rows
            # Resampling for each fold would be slow. This share shrinks as the pairs grow.
            share /= GROWTH**2
            keep = max(count, math.ceil(share * len(spec.inputs.layers)))
            ranked = (sorted(own, key=eer.__getitem__) for own, eer in zip(by_fold, without, strict=True))
            by_fold = [_best(own, spec, keep) for own in ranked]
            alive = drop_all_but(_survivors({number: latest[number][0] for number in alive}, deltas, count))
            log.info("After %s images, %d rows are left.", f"{size:,}", len(alive))
        size = round(size * GROWTH)
    if not latest:
        log.info("The set is too small to sample, or the rows too few, so all are scored on all pairs.")
        return alive
    finalists = drop_all_but(_best(alive, spec, count))
    by_fold = [_best(own, spec, count) for own in by_fold]
    _fold_finalists(spec, by_fold, finalists, folds, watch, progress).save(run.folder)
    return finalists


def screen(spec: SweepSpec, run: SweepRun, watch: Stopwatch, progress: Progress) -> set[int]:
    """Return the rows that are still to be scored on all pairs. A resumed run keeps its finalists."""
    folds = person_folds(np.array(spec.loaded.samples.persons))
    is_lacking = lacks_fold_finalists(run.folder, folds)
    if not run.missing and not is_lacking:
        return set()
    finalists = run.folder.record().get("finalists", ())
    if run.missing - set(finalists) or is_lacking:
        finalists = _find_finalists(spec, run, folds, watch, progress)
        run.folder.update(finalists=finalists)
    return {number for number in finalists if number not in run.finished or not run.finished[number].exact}
