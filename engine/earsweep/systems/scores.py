"""Measure a system from its scores. This needs NumPy and pyarrow alone, and loads no torch."""

import logging

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.failed_scores import failed_lowest, is_reversed, without_codes
from earsweep.data.scores import Scores, read_score_lists, read_score_table
from earsweep.evaluation.intervals import resample_scores, with_intervals
from earsweep.evaluation.sorted_scores import SortedScores
from earsweep.settings.evaluation import EvaluateSettings
from earsweep.systems.measured import Measured, verification_curves

log = logging.getLogger(__name__)


def _read(settings: EvaluateSettings) -> Scores:
    if unused := settings.template_flags():
        raise EarsweepError(f"{unused[0]} is for templates, and these are scores. Leave it out.")
    if settings.device.startswith("cuda"):
        log.warning("--device %s is for templates. Scores are evaluated on the CPU.", settings.device)
    if settings.scores is None:
        return read_score_lists(settings.genuine, settings.impostor)
    return read_score_table(settings.scores)


def _similarities(scores: Scores, distance: bool) -> np.ndarray:
    """Return the scores with the higher more alike, and NaN for each failure. Raise if they are reversed."""
    values = without_codes(scores.values, distance, scores.source)
    values = -values if distance else values
    if is_reversed(values.compress(scores.genuine), values.compress(~scores.genuine)):
        side, kind, change = (
            ("above", "similarities", "Leave out") if distance else ("below", "distances", "Add")
        )
        raise EarsweepError(
            f"{scores.source}: the genuine scores lie clearly {side} the impostor scores, as {kind} do. "
            f"{change} --distance, or check that the two classes are not swapped."
        )
    return values


def measure_scores(settings: EvaluateSettings) -> Measured:
    """Read score files or arrays, and compute the fields of an `Evaluation`."""
    scores = _read(settings)
    given, genuine = _similarities(scores, settings.distance), scores.genuine
    if failed := int(np.count_nonzero(np.isnan(given))):
        text = "%s: %d comparison(s) have no score, %d of them genuine. They count as non-matches."
        log.warning(text, scores.source, failed, np.isnan(given[genuine]).sum())
    values, sign = failed_lowest(given), -1 if settings.distance else 1
    ordered = SortedScores(values, genuine)
    curve, metrics = ordered.measure()
    resampled = None if scores.people is None else resample_scores(values, genuine, scores.people)
    figures = {
        **metrics,
        **with_intervals(curve.eer, curve.auc, resampled),
        "genuine": len(ordered.genuine),
        "impostor": len(ordered.impostor),
        "threshold_at_eer": sign * max(ordered.threshold_at_eer(), float(np.fmin.reduce(given))),
        "failed": failed,
    }
    by_class = (values[genuine == kind] for kind in (True, False))  # copied only if a folder is written
    return Measured(figures, by_class, lambda _: verification_curves(curve, sign * values, genuine))
