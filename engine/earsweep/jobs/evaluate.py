"""`evaluate`: the metrics of another system's scores."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.protocols import AllPairs, require_both_classes
from earsweep.data.scores import Scores, read_score_list, read_score_table
from earsweep.data.trials import trial_list
from earsweep.evaluation.intervals import bootstrap, with_intervals
from earsweep.evaluation.metrics import Metrics, all_metrics, cllr
from earsweep.evaluation.roc import Roc
from earsweep.jobs.results import Evaluation
from earsweep.pipeline.templates import labelled_samples
from earsweep.settings.evaluation import EvaluateSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.summaries import EvaluationFolder
from earsweep.store.templates import is_template_file, read_templates
from earsweep.sweeping.runner import score_templates


def _read(settings: EvaluateSettings) -> Scores:
    if settings.scores:
        return read_score_table(settings.scores)
    genuine, impostor = (read_score_list(path) for path in (settings.genuine, settings.impostor) if path)
    return Scores(np.r_[genuine, impostor], np.arange(len(genuine) + len(impostor)) < len(genuine))


def _template_scores(path: Path, device_name: str) -> tuple[Scores, Roc, Metrics, tuple[int, int]]:
    """Score a template file. Returns the trial list's scores, and all pairs' ROC, metrics and counts."""
    file = read_templates(path)
    samples, rows = labelled_samples(file, path)
    require_both_classes(protocol := AllPairs(samples.subjects), "all-pairs", samples)
    with use_device(device_name) as device:
        scored = score_templates(file.floats(rows), protocol, device)
        trials = trial_list(protocol)
    metrics = {"eer": scored.roc.eer, "auc": scored.roc.auc, **scored.metrics}
    scores = Scores(scored.trial_scores, trials.genuine, samples.subjects[trials.pairs])
    return scores, scored.roc, metrics, (protocol.count(True), protocol.count(False))


def evaluate(settings: EvaluateSettings, progress: Progress) -> Evaluation:
    """Compute the verification metrics of score files or of a template file, and write a report if asked."""
    if settings.scores and is_template_file(settings.scores):
        if settings.distance:
            raise EarsweepError(f"{settings.scores}: templates are compared by cosine. Leave out --distance.")
        scores, curve, found, counts = _template_scores(settings.scores, settings.device)
        values = scores.values
    else:
        scores = _read(settings)
        values = -scores.values if settings.distance else scores.values
        curve, found = all_metrics(values[scores.genuine], [values[~scores.genuine]])
        counts = int(scores.genuine.sum()), int((~scores.genuine).sum())
    genuine, impostor = values[scores.genuine], values[~scores.genuine]
    resampler = None if scores.people is None else bootstrap(scores.people, scores.genuine)
    resampled = resampler(values) if resampler else None
    metrics: dict[str, Any] = found | with_intervals(curve.eer, curve.auc, resampled)
    result = Evaluation(genuine=counts[0], impostor=counts[1], cllr=cllr(genuine, impostor), **metrics)

    if settings.out:
        from earsweep.reporting.scores_page import write_scores_report

        folder = EvaluationFolder(settings.out)
        with folder.claim({"scores_fingerprint": fingerprint([genuine, impostor])}, settings.overwrite):
            folder.update(settings=settings.plain(), figures=asdict(result), complete=True)
            write_scores_report(folder, curve, scores.values, scores.genuine)
    return result
