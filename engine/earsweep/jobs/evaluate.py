"""`evaluate`: the metrics of another system's scores or templates.

Score files need NumPy and pyarrow alone. torch takes seconds to load, so the rest is imported late.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.failed_scores import failed_lowest, is_reversed, without_codes
from earsweep.data.pair_lists import UERC_2023
from earsweep.data.scores import Scores, read_score_lists, read_score_table
from earsweep.evaluation.curve import Roc, cllr, closest_threshold
from earsweep.evaluation.discard import error_versus_discard
from earsweep.evaluation.identification import FPIR_POWERS
from earsweep.evaluation.intervals import bootstrap, resample_scores, with_intervals
from earsweep.evaluation.sorted_scores import SortedScores
from earsweep.jobs.results import Evaluation, Group, Identification, UercEvaluation
from earsweep.settings.evaluation import EvaluateSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.summaries import EvaluationFolder
from earsweep.store.templates import is_template_file, require_same_origin

if TYPE_CHECKING:
    from earsweep.pipeline.templates import LabelledTemplates
    from earsweep.reporting.page import Section

log = logging.getLogger(__name__)

Result = Evaluation | Identification | UercEvaluation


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


def _of_scores(settings: EvaluateSettings) -> Evaluation:
    if unused := settings.template_flags():
        raise EarsweepError(f"{unused[0]} is for templates, and these are scores. Leave it out.")
    if settings.device.startswith("cuda"):
        log.warning("--device %s is for templates. Scores are evaluated on the CPU.", settings.device)
    if settings.scores is None:
        scores = read_score_lists(settings.genuine, settings.impostor)
    else:
        scores = read_score_table(settings.scores)
    given = _similarities(scores, settings.distance)
    if failed := int(np.count_nonzero(np.isnan(given))):
        log.warning(
            "%s: %d comparison(s) have no score, %d of them genuine. They count as non-matches.",
            scores.source, failed, np.isnan(given[scores.genuine]).sum(),
        )  # fmt: skip
    values, sign = failed_lowest(given), -1 if settings.distance else 1
    ordered = SortedScores(values.compress(scores.genuine), values.compress(~scores.genuine))
    curve, found = ordered.measure()
    resampled = None if scores.people is None else resample_scores(values, scores.genuine, scores.people)
    metrics: dict[str, Any] = found | with_intervals(curve.eer, curve.auc, resampled)
    genuine = int(np.count_nonzero(scores.genuine))
    result = Evaluation(
        genuine=genuine,
        impostor=len(values) - genuine,
        threshold_at_eer=sign * max(ordered.threshold_at_eer(), float(np.fmin.reduce(given))),
        failed=failed,
        **metrics,
    )
    if settings.out:
        _write_report(settings.out, settings, result, curve, Scores(sign * values, scores.genuine), [])
    return result


def _quality_sections(
    templates: "LabelledTemplates", genuine: np.ndarray, rejected: np.ndarray, settings: EvaluateSettings
) -> "list[Section]":
    """Make the report's section on quality, if every template has one. `genuine` is [G, 2] samples."""
    from earsweep.reporting.quality_section import quality_section

    quality = templates.file.column("quality")[templates.rows]
    if not np.isfinite(quality).all():
        return []
    stored = templates.file.about.get("data")
    data = settings.data or (Path(templates.samples.source).resolve().parent / stored if stored else None)
    curve = error_versus_discard(quality, genuine, rejected)
    return [quality_section(curve, quality, templates.samples.paths, None if settings.no_pictures else data)]


def _of_templates(
    templates: "LabelledTemplates", settings: EvaluateSettings, progress: Progress
) -> Evaluation:
    """Score the protocol's pairs. The report's histograms are those of the trial list."""
    from earsweep.allpairs.groups import measure_groups
    from earsweep.allpairs.single_row import RowScorer
    from earsweep.core.device import use_device
    from earsweep.data.protocols import usable_protocol
    from earsweep.data.trials import trial_list
    from earsweep.evaluation.groups import group_codes, within_groups
    from earsweep.store.run import TrialTable

    samples = templates.samples
    protocol = usable_protocol(settings, samples)
    listed = trial_list(protocol)
    trials = TrialTable.of(listed.pairs, listed.genuine, samples.columns, samples.persons)
    for column in settings.by:
        group_codes(trials, column)  # raises before the long work
    pairs = protocol.count(True), protocol.count(False)
    with use_device(settings.device) as device:
        scorer = RowScorer.of_templates(templates.values, device, settings.memory)
        scored = scorer.measure(protocol, progress=progress)
        groups = measure_groups(
            settings.by,
            settings.fmr,
            scored.trial_scores,
            trials,
            pairs,
            lambda: (scorer, protocol),
            progress,
        )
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
    metrics: dict[str, Any] = {
        "eer": curve.eer,
        "auc": curve.auc,
        **scored.metrics,
        **scored.ranks,
        **intervals,
    }
    result = Evaluation(
        genuine=pairs[0],
        impostor=pairs[1],
        groups=within_groups(groups),
        cllr=cllr(genuine, impostor),
        threshold_at_eer=threshold,
        skipped=list(samples.skipped),
        training=templates.training,
        **metrics,
    )
    if settings.out:
        more = _quality_sections(templates, trials.pairs[trials.genuine], genuine < threshold, settings)
        _write_report(settings.out, settings, result, curve, Scores(values, trials.genuine), more, groups)
    return result


def _of_uerc(
    templates: "LabelledTemplates", settings: EvaluateSettings, progress: Progress
) -> UercEvaluation:
    from earsweep.core.device import use_device
    from earsweep.evaluation.uerc import gini_and_ranking, uerc_groups
    from earsweep.reporting.scores_page import write_uerc_report

    with use_device(settings.device) as device:
        groups = uerc_groups(templates.file.templates[templates.rows], templates.samples, device, progress)
    everyone = groups[-1]
    figures = everyone.auc, everyone.eer, everyone.fnmr_at_1e_2, everyone.rank1
    result = UercEvaluation(
        *figures, *gini_and_ranking(groups), groups, list(templates.samples.skipped), templates.training
    )
    if settings.out:
        with _report_folder(settings.out, settings, result, [templates.values]) as folder:
            write_uerc_report(folder)
    return result


def _of_gallery(
    gallery_file: Path, probes_file: Path, settings: EvaluateSettings, progress: Progress
) -> Identification:
    from earsweep.core.device import use_device
    from earsweep.gallery.identify import identify
    from earsweep.pipeline.templates import for_measuring, load_templates
    from earsweep.reporting.identification_page import write_identification_report
    from earsweep.scoring.ranks import MAX_RANKS

    gallery, probes = load_templates(gallery_file), load_templates(probes_file)
    require_same_origin(gallery_file, gallery.file.origin, probes_file, probes.file.origin)
    gallery, probes = for_measuring(settings, gallery, probes)
    with use_device(settings.device) as device:
        searches, shared = identify(gallery, probes, device, progress)
    notices = [f"{len(shared):,} probe(s) are in the gallery themselves, and are left out."] * bool(shared)
    subjects = int(gallery.samples.subjects.max()) + 1
    if not (cmc := searches.cmc(min(MAX_RANKS, subjects))):
        notices.append("No probe's subject is in the gallery. Check that both files name subjects alike.")
    result = Identification(
        cmc[0] if cmc else None,
        cmc[:5][-1] if cmc else None,
        cmc,
        **{f"fnir_at_fpir_1e_{power}": searches.fnir_at_fpir(power) for power in FPIR_POWERS},
        mated=len(searches.ranks),
        non_mated=len(searches.stranger_scores),
        subjects=subjects,
        entries=len(gallery.samples),
        skipped=[*gallery.samples.skipped, *probes.samples.skipped, *shared],
        training=gallery.training + probes.training,
    )
    for notice in notices:
        log.warning("%s", notice)
    if settings.out:
        with _report_folder(settings.out, settings, result, astuple(searches)) as folder:
            write_identification_report(folder, searches.curve(), notices)
    return result


@contextmanager
def _report_folder(
    out: Path, settings: EvaluateSettings, result: Result, scores: Sequence[np.ndarray]
) -> Iterator[EvaluationFolder]:
    folder = EvaluationFolder(out)
    with folder.claim({"scores_fingerprint": fingerprint(scores)}, settings.overwrite):
        folder.update(settings=settings.plain(), figures=asdict(result), complete=True)
        yield folder


def _write_report(
    out: Path,
    settings: EvaluateSettings,
    result: Evaluation,
    curve: Roc,
    scores: Scores,
    more: "list[Section]",
    groups: Sequence[Group] = (),
) -> None:
    from earsweep.reporting.groups_section import write_groups
    from earsweep.reporting.scores_page import write_scores_report

    values = -scores.values if settings.distance else scores.values
    with _report_folder(out, settings, result, [values[scores.genuine], values[~scores.genuine]]) as folder:
        by_group = write_groups(folder, groups, settings.fmr, "Error rates")
        write_scores_report(folder, curve, scores.values, scores.genuine, by_group + more)


def evaluate(settings: EvaluateSettings, progress: Progress) -> Result:
    """Compute the metrics of scores, of templates or of probes in a gallery, and write a report if asked."""
    if settings.gallery and settings.probes:
        return _of_gallery(settings.gallery, settings.probes, settings, progress)
    source = settings.scores if settings.templates is None else settings.templates
    if isinstance(source, Path):
        source.stat()  # a missing file raises its own error
        has_templates = settings.templates is not None or is_template_file(source) or source.suffix == ".zarr"
    else:
        has_templates = source is not None
    if not has_templates:
        return _of_scores(settings)
    from earsweep.pipeline.templates import for_measuring, load_templates

    if settings.distance:
        raise EarsweepError("Templates are compared by cosine. Leave out --distance.")
    templates = load_templates(
        source, labels=settings.labels, subjects=settings.subjects, protocol=settings.protocol
    )
    (templates,) = for_measuring(settings, templates)
    return (_of_uerc if settings.protocol == UERC_2023 else _of_templates)(templates, settings, progress)
