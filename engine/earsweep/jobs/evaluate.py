"""`evaluate`: the figures of another system's scores."""

from dataclasses import asdict
from typing import Any

import numpy as np

from earsweep.core.progress import Progress
from earsweep.data.scores import Scores, read_score_list, read_score_table
from earsweep.evaluation.figures import all_figures, cllr
from earsweep.evaluation.intervals import bootstrap, with_intervals
from earsweep.jobs.results import Evaluation
from earsweep.jobs.settings.judging import EvaluateSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.summaries import EvaluationFolder


def _read(settings: EvaluateSettings) -> Scores:
    if settings.scores:
        return read_score_table(settings.scores)
    genuine, impostor = (read_score_list(path) for path in (settings.genuine, settings.impostor) if path)
    return Scores(np.r_[genuine, impostor], np.arange(len(genuine) + len(impostor)) < len(genuine))


def evaluate(settings: EvaluateSettings, progress: Progress) -> Evaluation:
    scores = _read(settings)
    values = -scores.values if settings.distance else scores.values
    genuine, impostor = values[scores.genuine], values[~scores.genuine]
    curve, found = all_figures(genuine, [impostor])
    resampler = None if scores.people is None else bootstrap(scores.people, scores.genuine)
    figures: dict[str, Any] = found | with_intervals(
        curve.eer, curve.auc, resampler(values) if resampler else None
    )
    result = Evaluation(genuine=len(genuine), impostor=len(impostor), cllr=cllr(genuine, impostor), **figures)

    if settings.out:
        from earsweep.reporting.scores_page import write_scores_report

        folder = EvaluationFolder(settings.out)
        with folder.claim({"scores_fingerprint": fingerprint([genuine, impostor])}, settings.overwrite):
            folder.update(settings=settings.plain(), figures=asdict(result), complete=True)
            write_scores_report(folder, curve, scores.values, scores.genuine)
    return result
