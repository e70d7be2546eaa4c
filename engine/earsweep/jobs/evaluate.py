"""`evaluate`: the metrics of another system's scores or templates.

Score files need NumPy and pyarrow alone. torch takes seconds to load, so the rest is imported late.
"""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.scores import Scores, read_score_lists, read_score_table
from earsweep.evaluation.curve import Roc, cllr, closest_threshold
from earsweep.evaluation.intervals import bootstrap, resample_scores, with_intervals
from earsweep.evaluation.sorted_scores import SortedScores
from earsweep.jobs.results import Evaluation
from earsweep.settings.evaluation import EvaluateSettings
from earsweep.store.templates import is_template_file

log = logging.getLogger(__name__)


def _of_scores(settings: EvaluateSettings) -> tuple[Evaluation, Roc, Scores]:
    if unused := settings.template_flags():
        raise EarsweepError(f"{unused[0]} is for templates, and these are scores. Leave it out.")
    if settings.device.startswith("cuda"):
        log.warning("--device %s is for templates. Scores are evaluated on the CPU.", settings.device)
    if settings.scores is None:
        scores = read_score_lists(settings.genuine, settings.impostor)
    else:
        scores = read_score_table(settings.scores)
    values = -scores.values if settings.distance else scores.values
    ordered = SortedScores(values.compress(scores.genuine), values.compress(~scores.genuine))
    curve, found = ordered.measure()
    resampled = None if scores.people is None else resample_scores(values, scores.genuine, scores.people)
    metrics: dict[str, Any] = found | with_intervals(curve.eer, curve.auc, resampled)
    genuine = int(np.count_nonzero(scores.genuine))
    result = Evaluation(
        genuine=genuine,
        impostor=len(values) - genuine,
        threshold_at_eer=ordered.threshold_at_eer() * (-1 if settings.distance else 1),
        failed=scores.failed,
        **metrics,
    )
    return result, curve, scores


def _of_templates(source: Any, settings: EvaluateSettings) -> tuple[Evaluation, Roc, Scores]:
    """Score the protocol's pairs. The scores that are returned are those of the trial list."""
    from earsweep.core.device import use_device
    from earsweep.data.protocols import read_protocol, require_both_classes
    from earsweep.data.trials import trial_list
    from earsweep.pipeline.templates import load_templates
    from earsweep.sweeping.runner import score_templates

    if settings.distance:
        raise EarsweepError("Templates are compared by cosine. Leave out --distance.")
    templates = load_templates(
        source, labels=settings.labels, subjects=settings.subjects, protocol=settings.protocol
    )
    samples = templates.samples
    protocol = read_protocol(settings.protocol, samples)
    require_both_classes(protocol, settings.protocol, samples)
    with use_device(settings.device) as device:
        scored = score_templates(templates.values, protocol, device)
    trials = trial_list(protocol)
    curve, values = scored.roc, scored.trial_scores
    genuine, impostor = values[trials.genuine], values[~trials.genuine]
    if len(values) == protocol.total:
        threshold = SortedScores(genuine, impostor).threshold_at_eer()
    else:  # only the ROC knows all pairs, and it has the two corners around the EER
        threshold = closest_threshold(curve.thresholds[1:-1], curve.fmr[1:-1], curve.fnmr[1:-1])
    numbers: dict[str, int] = {}
    people = np.array([numbers.setdefault(person, len(numbers)) for person in samples.persons])
    resampler = bootstrap(people[trials.pairs], trials.genuine)
    intervals = with_intervals(curve.eer, curve.auc, resampler(values) if resampler else None)
    metrics: dict[str, Any] = {"eer": curve.eer, "auc": curve.auc, **scored.metrics, **intervals}
    result = Evaluation(
        genuine=protocol.count(True),
        impostor=protocol.count(False),
        cllr=cllr(genuine, impostor),
        threshold_at_eer=threshold,
        skipped=list(samples.skipped),
        **metrics,
    )
    return result, curve, Scores(values, trials.genuine)


def _write_report(
    out: Path, settings: EvaluateSettings, result: Evaluation, curve: Roc, scores: Scores
) -> None:
    from earsweep.reporting.scores_page import write_scores_report
    from earsweep.store.fingerprint import fingerprint
    from earsweep.store.summaries import EvaluationFolder

    values = -scores.values if settings.distance else scores.values
    identity = {"scores_fingerprint": fingerprint([values[scores.genuine], values[~scores.genuine]])}
    folder = EvaluationFolder(out)
    with folder.claim(identity, settings.overwrite):
        folder.update(settings=settings.plain(), figures=asdict(result), complete=True)
        write_scores_report(folder, curve, scores.values, scores.genuine)


def evaluate(settings: EvaluateSettings, progress: Progress) -> Evaluation:
    """Compute the verification metrics of scores or of templates, and write a report if asked."""
    source = settings.scores if settings.templates is None else settings.templates
    if isinstance(source, Path):
        source.stat()  # a missing file raises its own error
        has_templates = settings.templates is not None or is_template_file(source)
    else:
        has_templates = source is not None
    result, curve, scores = _of_templates(source, settings) if has_templates else _of_scores(settings)
    if settings.out:
        _write_report(settings.out, settings, result, curve, scores)
    return result
