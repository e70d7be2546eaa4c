"""Measure a site's thresholds, per comparison and for whole galleries, with intervals over people."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy import sparse
from scipy.special import stdtrit

from earsweep.core.progress import Advance, Progress
from earsweep.evaluation.intervals import LEVEL
from earsweep.evaluation.rates import MIN_ERRORS, lowest_threshold
from earsweep.evaluation.thresholds import pair_scores
from earsweep.gallery.pooling import pool
from earsweep.pipeline.templates import LabelledTemplates
from earsweep.scoring.gallery_reducers import PairsAccepted, Subjects, SubjectsAccepting
from earsweep.scoring.search import Selection, search
from earsweep.store.calibration import CalibrationFile, GalleryThresholds
from earsweep.store.rows import Threshold

RATES = tuple(float(f"{digit}e-{power}") for power in range(1, 9) for digit in (5, 2, 1))
MAX_IMAGES_PER_SUBJECT = 16  # in a drawn gallery
GRID_IMAGES = 4096  # the candidate thresholds come from all pairs of at most this many
GRID_POINTS = 300
CLUSTERS = 500  # of people, at most; the intervals come from their differences


def candidate_thresholds(templates: LabelledTemplates, rates: Sequence[float]) -> np.ndarray:
    """Return ascending thresholds whose FMRs are evenly spaced in the logarithm, and include `rates`.

    Each lies midway between two scores, so that rounding cannot move a score across it.
    """
    subjects = templates.samples.subjects
    sample = np.random.default_rng(0).permutation(len(subjects))[:GRID_IMAGES]
    values = templates.file.floats(templates.rows[sample])
    scores = np.sort(pair_scores(values, subjects[sample], unit=False)[1])
    top = 1.001 * max(1.0, np.linalg.norm(values, axis=1).max() ** 2)
    if not len(scores):
        return np.linspace(-top, top, GRID_POINTS, dtype=np.float32)
    spread = np.geomspace(1, max(1, 0.6 * len(scores)), GRID_POINTS)
    allowed = (np.r_[0, spread, np.multiply(rates, len(scores))] + 1e-6).astype(int)
    first = scores.searchsorted(lowest_threshold(scores, allowed.clip(max=len(scores) - 1)))
    rejected, above = scores[first - 1], np.r_[scores, top][first]
    # Beyond the sample's best scores lie those of all pairs, and of pooled templates.
    beyond = np.linspace(scores[-min(100, len(scores))], top, GRID_POINTS // 3)
    return np.unique(np.r_[(rejected + above) / 2, beyond].astype(np.float32))


def acceptance_chances(others: int, size: int) -> np.ndarray:
    """Return the share of all galleries of `size` subjects, out of `others`, that accept a stranger.

    Entry c is for a stranger whom c of the others would accept: 1 - C(others - c, size) / C(others, size).
    """
    return 1 - np.r_[1, np.cumprod((1 - size / np.arange(others, 0, -1)).clip(0))]


def _rate_thresholds(
    accepted: np.ndarray,  # [clusters, thresholds] false accepts, with each cluster of people as probes
    trials: np.ndarray,  # [clusters]
    grid: np.ndarray,
    rates: Sequence[float],
    pairs: float,
    for_new_people: bool = False,
) -> list[Threshold]:
    """Find the threshold of each rate that so many independent `pairs` can measure.

    A threshold that is too low by chance adds more errors than one that is too high takes away. With
    `for_new_people`, the observed rate is therefore multiplied by 1 + its relative variance.
    """
    count = len(trials)
    observed = accepted.sum(0) / trials.sum()
    residuals = accepted - trials[:, None] * observed
    # Doubled, since each person is also in the gallery, and adds as much to the error there.
    error = 2 * np.sqrt((residuals**2).sum(0) * count / (count - 1)) / trials.sum()
    relative = error / observed.clip(1e-30)
    factor = np.exp((stdtrit(count - 1, (1 + LEVEL) / 2) * relative).clip(max=50))
    expected = observed * (1 + relative**2) if for_new_people else observed

    def lowest(curve: np.ndarray, rate: float) -> float:
        beyond = np.flatnonzero(curve > rate * (1 + 1e-9))
        return grid[min(len(grid) - 1, beyond[-1] + 1 if len(beyond) else 0)].item()

    curves = expected, observed / factor, observed * factor
    measurable = (rate for rate in rates if rate * pairs >= MIN_ERRORS * (1 - 1e-9))
    kept = (rate for rate in measurable if expected[-1] <= rate)
    return [Threshold(rate, *(lowest(curve, rate) for curve in curves)) for rate in kept]


def _geometric_steps(largest: int) -> list[int]:
    """Return 1, 2, 3, 4, 6, 8, 11, 16 and so on, and `largest`."""
    return sorted({min(largest, round(2 ** (step / 2))) for step in range(2 * largest.bit_length() + 1)})


class _Calibrator:
    """A site's labelled templates, ready to be searched in galleries that are drawn from them."""

    def __init__(self, templates: LabelledTemplates, rates: Sequence[float], device: torch.device) -> None:
        self._templates = templates
        self._rates = rates
        self._device = device
        self._subjects = subjects = templates.samples.subjects
        self._sizes = np.bincount(subjects)
        self._all = Selection(templates.file, templates.rows)
        self._grid = candidate_thresholds(templates, rates)
        names, people = np.unique(templates.samples.persons, return_inverse=True)
        self.people = len(names)
        members = (people % CLUSTERS, np.arange(len(people)))
        self._clusters = sparse.csc_array((np.ones(len(people)), members))  # [clusters, images]
        # A drawn gallery takes each subject's first images in this order.
        self._order = np.lexsort((np.random.default_rng(0).random(len(subjects)), subjects))
        self._places = np.arange(len(subjects)) - np.repeat(self._sizes.cumsum() - self._sizes, self._sizes)

    def _by_cluster(self, parts: Iterator[np.ndarray]) -> Iterator[tuple[sparse.csc_array, np.ndarray]]:
        """Yield each part of the probes with the matrix that sums its rows by cluster."""
        done = 0
        for part in parts:
            yield self._clusters[:, done : done + len(part)], part
            done += len(part)

    def fmr(self, advance: Advance) -> list[Threshold]:
        """Measure the thresholds of single comparisons, over all pairs."""
        reducer = partial(PairsAccepted, self._subjects, self._grid, self._device)
        impostors = np.zeros((self._clusters.shape[0], len(self._grid)))
        genuine = np.zeros(len(self._grid))
        for summing, part in self._by_cluster(search(self._all, self._all, reducer, self._device, advance)):
            impostors += summing @ part[:, 0]
            genuine += part[:, 1].sum(0)
        trials = self._clusters @ (len(self._subjects) - self._sizes[self._subjects])
        found = _rate_thresholds(impostors, trials, self._grid, self._rates, trials.sum() / 2)
        if not (mates := int(self._sizes @ (self._sizes - 1))):
            return found
        accepted = dict(zip(self._grid.tolist(), genuine.tolist(), strict=True))
        return [replace(row, fnmr=1 - accepted[row.threshold] / mates) for row in found]

    def galleries(self) -> list[tuple[np.ndarray, bool]]:
        """List the galleries of all subjects to draw from: their images, and whether those are pooled."""
        depths = _geometric_steps(min(MAX_IMAGES_PER_SUBJECT, int(np.quantile(self._sizes, 0.75))))
        images = [self._order[self._places < depth] for depth in depths]
        return [(each, False) for each in images] + [(each, True) for each in images]

    def fpir(self, images: np.ndarray, pooled: bool, advance: Advance) -> list[GalleryThresholds]:
        """Measure galleries of each size. Each image is a stranger to every gallery without its subject."""
        file, rows = self._templates.file, self._templates.rows[images]
        gallery = Selection(file, rows)
        subjects = Subjects(self._subjects[images], self._subjects)
        if pooled:
            gallery = Selection(
                replace(file, templates=pool(file.floats(rows), subjects.of_entries)[0], about={})
            )
            subjects = Subjects(np.arange(len(gallery)), self._subjects)
        others = len(self._sizes) - 1
        chances = {size: acceptance_chances(others, size) for size in _geometric_steps(others)}
        accepted = {size: np.zeros((self._clusters.shape[0], len(self._grid))) for size in chances}
        reducer = partial(SubjectsAccepting, subjects, self._grid, self._device)
        parts = search(gallery, self._all, reducer, self._device, advance, subjects.edges)
        for summing, part in self._by_cluster(parts):
            for size, chance in chances.items():
                accepted[size] += summing @ chance[part]
        found, trials = [], self._clusters.sum(1)
        for size, counts in accepted.items():
            # Each stranger meets others / size galleries that share no subject, and a pair counts once.
            searches = len(self._subjects) * others / size / 2
            rates = sorted({*self._rates, min(MIN_ERRORS / searches, 0.5)}, reverse=True)
            thresholds = _rate_thresholds(counts, trials, self._grid, rates, searches, for_new_people=True)
            found.append(GalleryThresholds(size, len(images) / len(self._sizes), pooled, thresholds))
        return found


def measure_thresholds(
    templates: LabelledTemplates, asked: Sequence[float], device: torch.device, progress: Progress
) -> CalibrationFile:
    """Calibrate on templates of two people or more, at the usual rates and those that are `asked` for."""
    calibrator = _Calibrator(templates, sorted({*RATES, *asked}, reverse=True), device)
    count = len(templates.samples)
    subjects = int(templates.samples.subjects.max()) + 1
    galleries = calibrator.galleries()
    entries = count + sum(subjects if pooled else len(images) for images, pooled in galleries)
    with progress.task("Calibrating", count * entries) as advance:
        fmr = calibrator.fmr(advance)
        fpir = [each for images, pooled in galleries for each in calibrator.fpir(images, pooled, advance)]
    return CalibrationFile(templates.file.origin, count, subjects, calibrator.people, fmr, fpir)
