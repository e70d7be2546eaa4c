"""`--screen`: score the rows on growing samples, and leave only the finalists to be scored on all pairs.

That choice sees everyone. So for the nested EER, each fold of people also gets finalists of its own, from
the pairs of the other folds alone.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import AllPairs, ListedPairs, Protocol
from earsweep.data.trials import trial_list
from earsweep.evaluation.eer import exact_eer
from earsweep.evaluation.fusion import FOLDS, person_folds
from earsweep.evaluation.intervals import Bootstrap
from earsweep.store.rows import Row
from earsweep.store.run import RowScores
from earsweep.store.screening import FoldFinalists, lacks_fold_finalists
from earsweep.sweeping.resume import SweepRun
from earsweep.sweeping.runner import Save, score_rows
from earsweep.sweeping.spec import LoadedSpec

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


@dataclass
class _Screening:
    """The rounds of one screening."""

    spec: LoadedSpec  # replaced by the one that each round's scoring returns
    keep: int  # finalists per norm
    folds: np.ndarray  # [N] of each sample
    watch: Stopwatch
    progress: Progress

    def _score(self, rows: set[int], pairs: Protocol, save: Save, label: str) -> None:
        self.spec = score_rows(self.spec, self.spec.plan(rows, pairs), save, self.watch, self.progress, label)

    def _best_per_norm(self, alive: list[int], count: int) -> list[int]:
        """Select the first `count` rows of each norm from `alive`, which is sorted best first."""
        norms = [self.spec.rows[number][1] for number in alive]
        return [number for rank, number in enumerate(alive) if norms[:rank].count(norms[rank]) < count]

    def _score_sample(
        self, alive: set[int], sample: AllPairs
    ) -> tuple[dict[int, tuple[Row, RowScores]], dict[int, np.ndarray], np.ndarray]:
        """Score the rows on the sample.

        Returns them, their EERs' bootstrap deltas, and their [folds, rows] EERs without each fold's people.
        """
        trials = trial_list(sample)
        rows, deltas = {}, {}
        without = np.full((FOLDS, len(self.spec.rows)), np.inf)
        others = [(self.folds[trials.pairs] != fold).all(1) for fold in range(FOLDS)]
        classes = trials.genuine, ~trials.genuine
        kept = [[np.flatnonzero(own & kind) for kind in classes] for own in others]
        # Evenly spaced trials are enough to estimate an EER's spread.
        used = np.concatenate([own[:: -(-len(own) // MAX_RESAMPLED)] for own in map(np.flatnonzero, classes)])
        people = np.array(self.spec.samples.persons)[trials.pairs[used]]
        resampler = Bootstrap(people, trials.genuine[used], RESAMPLES)

        def record(number: int, row: Row, scores: RowScores) -> None:
            deltas[number] = resampler(scores.trial_scores[used]).eer
            rows[number] = row, replace(scores, trial_scores=np.empty(0, np.float32))  # those of other pairs
            for fold, both in enumerate(kept):
                if not row.flat and all(map(len, both)):
                    without[fold, number] = exact_eer(*map(scores.trial_scores.take, both))

        self._score(alive, sample, record, f"Screening {len(alive)} rows on {len(sample.order):,} images")
        return rows, deltas, without

    def _fold_finalists(self, by_fold: list[list[int]], finalists: list[int]) -> FoldFinalists:
        """Score those of the folds' finalists on the trial list that will not be scored on all pairs."""
        allowed = np.array([np.isin(range(len(self.spec.rows)), own) for own in by_fold])
        pairs = ListedPairs(self.spec.protocol.subjects, trial_list(self.spec.protocol).pairs)
        scores: dict[int, np.ndarray] = {}

        def record(number: int, _: Row, scored: RowScores) -> None:
            scores[number] = scored.trial_scores

        if extra := set(np.flatnonzero(allowed.any(0)).tolist()) - set(finalists):
            self._score(extra, pairs, record, "Scoring the folds' finalists")
        return FoldFinalists(self.folds, allowed, np.array([*scores], int), np.array([*scores.values()]))

    def finalists(self, run: SweepRun) -> list[int]:
        """Screen the rows and return the finalists. A row that drops out is saved as an estimate."""
        protocol, size = self.spec.protocol, FIRST
        order = sample_order(protocol.subjects)
        alive = list(range(len(self.spec.rows)))
        by_fold = [alive] * FOLDS
        share = 1.0  # of a norm's rows, that a fold keeps
        latest: dict[int, tuple[Row, RowScores]] = {}

        def drop_all_but(staying: list[int]) -> list[int]:
            for number in set(alive) - set(staying) - run.finished.keys():
                run.save(number, *latest[number])
            return staying

        while len(self._best_per_norm(alive, self.keep)) < len(alive) and size <= LAST * len(order):
            assert isinstance(protocol, AllPairs)  # a list has SIFT's one row at most
            sample = replace(protocol, members=np.sort(order[:size]))
            if sample.count(True) >= FIRST // 4 and sample.count(False):
                rows, deltas, without = self._score_sample(set(alive).union(*by_fold), sample)
                latest |= rows
                # Resampling for each fold would be slow. This share shrinks as the pairs grow.
                share /= GROWTH**2
                count = max(self.keep, math.ceil(share * len(self.spec.inputs.layers)))
                ranked = (sorted(own, key=eer.__getitem__) for own, eer in zip(by_fold, without, strict=True))
                by_fold = [self._best_per_norm(own, count) for own in ranked]
                alive = drop_all_but(_survivors({n: latest[n][0] for n in alive}, deltas, self.keep))
                log.info("After %s images, %d rows are left.", f"{size:,}", len(alive))
            size = round(size * GROWTH)
        if not latest:
            log.info("The set is too small to sample, or the rows too few, so all are scored on all pairs.")
            return alive
        finalists = drop_all_but(self._best_per_norm(alive, self.keep))
        by_fold = [self._best_per_norm(own, self.keep) for own in by_fold]
        self._fold_finalists(by_fold, finalists).save(run.folder)
        return finalists


def screen(
    spec: LoadedSpec, keep: int, run: SweepRun, watch: Stopwatch, progress: Progress
) -> tuple[LoadedSpec, set[int]]:
    """Return the spec to go on with, and the rows left for all pairs. A resumed run keeps its finalists."""
    screening = _Screening(spec, keep, person_folds(np.array(spec.samples.persons)), watch, progress)
    is_lacking = lacks_fold_finalists(run.folder, screening.folds)
    if not run.missing and not is_lacking:
        return spec, set()
    finalists = run.folder.record().get("finalists", ())
    if run.missing - set(finalists) or is_lacking:
        finalists = screening.finalists(run)
        run.folder.update(finalists=finalists)
    return screening.spec, {n for n in finalists if n not in run.finished or not run.finished[n].exact}
