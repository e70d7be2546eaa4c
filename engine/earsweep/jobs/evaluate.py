"""`evaluate`: the metrics of another system's scores or templates.

Scores need neither torch nor matplotlib, which take seconds to load, so those are imported late.
"""

from dataclasses import asdict
from pathlib import Path

from earsweep.core.progress import Progress
from earsweep.data.pair_lists import UERC_2023
from earsweep.jobs.results import Evaluation, Identification, UercEvaluation
from earsweep.settings.evaluation import EvaluateSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.measurements import EvaluationFolder
from earsweep.store.templates import is_template_file
from earsweep.systems.measured import Measured
from earsweep.systems.scores import measure_scores

Result = Evaluation | Identification | UercEvaluation


def evaluate(settings: EvaluateSettings, progress: Progress) -> Result:
    """Compute the metrics of scores, of templates or of probes in a gallery, and write a report if asked."""
    kind, measured = _measure(settings, progress)
    result = kind(**measured.figures)
    if settings.out:
        from earsweep.reporting.evaluation_page import write_evaluation_report

        folder = EvaluationFolder(settings.out)
        with folder.claim({"scores_fingerprint": fingerprint(measured.scores)}, settings.overwrite):
            if settings.by:
                folder.save_groups(measured.figures["groups"])
            folder.save_report_data(measured.report_data(folder))
            folder.update(settings=settings.plain(), figures=asdict(result), complete=True)
            write_evaluation_report(folder)
    return result


def _measure(settings: EvaluateSettings, progress: Progress) -> tuple[type[Result], Measured]:
    """Measure in the way that the inputs call for. Also returns the class of the result."""
    if not settings.gallery and not _has_templates(settings):
        return Evaluation, measure_scores(settings)
    from earsweep.systems.templates import measure_identification, measure_pairs, measure_uerc

    if settings.gallery and settings.probes:
        return Identification, measure_identification(settings.gallery, settings.probes, settings, progress)
    if settings.protocol == UERC_2023:
        return UercEvaluation, measure_uerc(settings, progress)
    return Evaluation, measure_pairs(settings, progress)


def _has_templates(settings: EvaluateSettings) -> bool:
    source = settings.scores if settings.templates is None else settings.templates
    if not isinstance(source, Path):
        return source is not None
    source.stat()  # a missing file raises its own error
    return settings.templates is not None or is_template_file(source) or source.suffix == ".zarr"
