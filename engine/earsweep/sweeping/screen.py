"""`--screen`: race the rows on growing samples, and leave only the finalists to be scored on all pairs."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.protocols import AllPairs
from earsweep.data.trials import trial_list
from earsweep.evaluation.intervals import Bootstrap
from earsweep.store.rows import Row
from earsweep.store.run import RowScores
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
CONFIDENCE = 0.975  # with which a row must be worse than the leader to be dropped


def sample_order(subjects: np.ndarray) -> np.ndarray:
    """All samples, such that any first part is a fair sample: a few of one subject, then of another."""
    random = np.random.RandomState(0)
    shuffled = random.permutation(len(subjects))
    grouped = shuffled[np.argsort(subjects[shuffled], kind="stable")]
    counts = np.bincount(subjects)
    turn = (np.arange(len(subjects)) - (np.cumsum(counts) - counts)[subjects[grouped]]) // MIN_PER_SUBJECT
    # Subjects with more images come round more often, as they do in the whole set.
    when = (turn + random.random_sample(len(counts))[subjects[grouped]]) / np.ceil(counts / MIN_PER_SUBJECT)[
        subjects[grouped]
    ]
    return grouped[np.argsort(when, kind="stable")]


def _survivors(rows: Mapping[int, Row], deltas: Mapping[int, np.ndarray], keep: int) -> list[int]:
    """Of each norm, the best first: those that the leader is not shown to beat, and `keep` at least."""
    alive = []
    for norm in dict.fromkeys(row.norm for row in rows.values()):
        own = sorted((n for n in rows if rows[n].norm == norm), key=lambda n: (rows[n].flat, rows[n].eer, n))
        for position, number in enumerate(own):
            gaps = rows[number].eer - rows[own[0]].eer + deltas[number] - deltas[own[0]]
            if position < keep or (not rows[number].flat and np.nanquantile(gaps, 1 - CONFIDENCE) <= 0):
                alive.append(number)
    return alive


def _best(alive: list[int], spec: SweepSpec, keep: int) -> list[int]:
    norms = [spec.rows[number][1] for number in alive]
    return [number for position, number in enumerate(alive) if norms[:position].count(norms[position]) < keep]


def _round(
    spec: SweepSpec, alive: list[int], sample: AllPairs, watch: Stopwatch, progress: Progress
) -> tuple[dict[int, tuple[Row, RowScores]], dict[int, np.ndarray]]:
    """Each row on the sample, and how its EER moves when the people are resampled."""
    trials, rows, deltas = trial_list(sample), {}, {}
    # An even part of the trials is enough to say how far an EER moves.
    classes = map(np.flatnonzero, (trials.genuine, ~trials.genuine))
    used = np.concatenate([own[:: -(-len(own) // MAX_RESAMPLED)] for own in classes])
    resampler = Bootstrap(
        np.array(spec.loaded.samples.persons)[trials.pairs[used]], trials.genuine[used], RESAMPLES
    )

    def note(number: int, row: Row, scores: RowScores) -> None:
        deltas[number] = resampler(scores.trial_scores[used]).eer
        rows[number] = row, replace(scores, trial_scores=np.empty(0, np.float32))  # they are of other pairs

    description = f"Screening {len(alive)} rows on {len(sample.order):,} images"
    score_rows(spec, spec.plan(alive, sample), note, watch, progress, description)
    return rows, deltas


def _find_finalists(spec: SweepSpec, run: SweepRun, watch: Stopwatch, progress: Progress) -> list[int]:
    """The finalists. Each other row is saved as an estimate, once it has dropped out."""
    protocol, count = spec.protocol, spec.settings.keep
    order, size = sample_order(protocol.subjects), FIRST
    alive, latest = list(range(len(spec.rows))), dict[int, tuple[Row, RowScores]]()

    def drop_all_but(staying: list[int]) -> list[int]:
        for number in set(alive) - set(staying) - run.finished.keys():
            run.save(number, *latest[number])
        return staying

    while len(_best(alive, spec, count)) < len(alive) and size <= LAST * len(order):
        sample = AllPairs(protocol.subjects, np.sort(order[:size]))
        if sample.count(True) >= FIRST // 4 and sample.count(False):
            rows, deltas = _round(spec, alive, sample, watch, progress)
            latest |= rows
            alive = drop_all_but(_survivors({number: latest[number][0] for number in alive}, deltas, count))
            log.info("After %s images, %d rows are left.", f"{size:,}", len(alive))
        size = round(size * GROWTH)
    if not latest:
        log.info("The set is too small to sample, or the rows too few, so all are scored on all pairs.")
        return alive
    return drop_all_but(_best(alive, spec, count))


def screen(spec: SweepSpec, run: SweepRun, watch: Stopwatch, progress: Progress) -> set[int]:
    """The rows that are still to be scored on all pairs. A resumed run keeps its finalists."""
    if not run.missing:
        return set()
    if run.missing - set(finalists := run.folder.record().get("finalists", ())):
        run.folder.update(finalists=(finalists := _find_finalists(spec, run, watch, progress)))
    return {number for number in finalists if number not in run.finished or not run.finished[number].exact}
