"""Measure a system from its templates: on a protocol's pairs, as UERC 2023 does, or against a gallery."""

import logging
from contextlib import suppress
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.allpairs.groups import measure_groups
from earsweep.allpairs.single_row import RowScorer
from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.paths import without_root
from earsweep.core.progress import Progress
from earsweep.data.boxes import PixelBox, with_box
from earsweep.data.member_paths import home_of
from earsweep.data.protocols import usable_protocol
from earsweep.data.reading import read_samples
from earsweep.data.trials import trial_list
from earsweep.evaluation.curve import cllr, closest_threshold
from earsweep.evaluation.discard import error_versus_discard
from earsweep.evaluation.groups import group_codes, within_groups
from earsweep.evaluation.identification import FPIR_POWERS
from earsweep.evaluation.intervals import bootstrap, with_intervals
from earsweep.evaluation.sorted_scores import SortedScores
from earsweep.gallery.identify import identify
from earsweep.pipeline.templates import LabelledTemplates, for_measuring, load_templates
from earsweep.scoring.ranks import MAX_RANKS
from earsweep.settings.evaluation import EvaluateSettings
from earsweep.store.folder import Record
from earsweep.store.measurements import EvaluationFolder
from earsweep.store.run import TrialTable
from earsweep.store.templates import require_same_origin
from earsweep.systems.measured import Measured, verification_curves

log = logging.getLogger(__name__)

WORST_IMAGES = 24  # that the report shows


def _load(settings: EvaluateSettings) -> LabelledTemplates:
    if settings.distance:
        raise EarsweepError("Templates are compared by cosine. Leave out --distance.")
    source = settings.scores if settings.templates is None else settings.templates
    templates = load_templates(
        source, labels=settings.labels, subjects=settings.subjects, protocol=settings.protocol
    )
    return for_measuring(settings, templates)[0]


def _worst_images(
    templates: LabelledTemplates, quality: np.ndarray, settings: EvaluateSettings, folder: EvaluationFolder
) -> list[Record]:
    """List the images of lowest quality, if pictures are wanted and it is known where they are."""
    stored = templates.file.about.get("data")
    data = settings.data or (Path(templates.samples.source).resolve().parent / stored if stored else None)
    if settings.no_pictures or not data:
        return []
    rows = np.argsort(quality, kind="stable")[:WORST_IMAGES]
    paths = [templates.samples.paths[row] for row in rows]
    boxes = _boxes(data)
    files = [with_box(folder.image_path(home_of(data) / path), boxes.get(path)) for path in paths]
    return [
        {"quality": float(quality[row]), "name": name, "file": file}
        for row, file, name in zip(rows, files, without_root(paths), strict=True)
    ]


def _boxes(data: Path) -> dict[str, PixelBox | None]:
    """Return the boxes of a manifest by path, since a template file does not keep them."""
    with suppress(EarsweepError):  # it has changed or gone, and the page says which pictures are missing
        if home_of(data) != data and (samples := read_samples(data, False)).has_boxes:
            return {path: samples.box(row) for row, path in enumerate(samples.paths)}
    return {}


def measure_pairs(settings: EvaluateSettings, progress: Progress) -> Measured:
    """Score the protocol's pairs, for an `Evaluation`. The report's histograms are of the trial list."""
    templates = _load(settings)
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
        curve, values = scored.roc, scored.trial_scores
        groups = measure_groups(
            settings.by, settings.fmr, values, trials, pairs, lambda: (scorer, protocol), progress
        )
    genuine, impostor = values[trials.genuine], values[~trials.genuine]
    if len(values) == protocol.total:
        ordered = SortedScores(values, trials.genuine)
        threshold, cost = ordered.threshold_at_eer(), cllr(ordered.genuine, ordered.impostor)
    else:  # only the ROC knows all pairs, and it has the two corners around the EER
        threshold = closest_threshold(curve.thresholds[1:-1], curve.fmr[1:-1], curve.fnmr[1:-1])
        cost = cllr(genuine, impostor)
    numbers: dict[str, int] = {}
    people = np.array([numbers.setdefault(person, len(numbers)) for person in samples.persons])
    resampler = bootstrap(people[trials.pairs], trials.genuine)
    figures: dict[str, Any] = {"eer": curve.eer, "auc": curve.auc, **scored.metrics, **scored.ranks}
    figures |= with_intervals(curve.eer, curve.auc, resampler(values) if resampler else None)
    figures |= {"genuine": pairs[0], "impostor": pairs[1], "groups": within_groups(groups)}
    figures |= {"cllr": cost, "threshold_at_eer": threshold, **_left_out(templates)}

    def report_data(folder: EvaluationFolder) -> Record:
        data = verification_curves(curve, values, trials.genuine) | {"groups": [*map(asdict, groups)]}
        if np.isfinite(quality := templates.file.column("quality")[templates.rows]).all():
            data["discard"] = error_versus_discard(quality, trials.pairs[trials.genuine], genuine < threshold)
            data["worst"] = _worst_images(templates, quality, settings, folder)
        return data

    return Measured(figures, [genuine, impostor], report_data)


def _left_out(templates: LabelledTemplates) -> dict[str, Any]:
    return {"skipped": list(templates.samples.skipped), "training": templates.training}


def measure_uerc(settings: EvaluateSettings, progress: Progress) -> Measured:
    """Compute the fields of a `UercEvaluation`."""
    from earsweep.evaluation.uerc import gini_and_ranking, uerc_groups  # scikit-learn is slow to load

    templates = _load(settings)
    with use_device(settings.device) as device:
        groups = uerc_groups(templates.file.templates[templates.rows], templates.samples, device, progress)
    gini, ranking = gini_and_ranking(groups)
    figures = {name: getattr(groups[-1], name) for name in ("auc", "eer", "fnmr_at_1e_2", "rank1")}
    figures |= {"gini": gini, "ranking": ranking, "groups": groups, **_left_out(templates)}
    return Measured(figures, [templates.values])


def measure_identification(
    gallery_file: Path, probes_file: Path, settings: EvaluateSettings, progress: Progress
) -> Measured:
    """Search for each probe in the gallery, and compute the fields of an `Identification`."""
    gallery, probes = load_templates(gallery_file), load_templates(probes_file)
    require_same_origin(gallery_file, gallery.file.origin, probes_file, probes.file.origin)
    gallery, probes = for_measuring(settings, gallery, probes)
    with use_device(settings.device) as device:
        searches, shared = identify(gallery, probes, device, progress)
    notices = [f"{len(shared):,} probe(s) are in the gallery themselves, and are left out."] * bool(shared)
    subjects = int(gallery.samples.subjects.max()) + 1
    if not (cmc := searches.cmc(min(MAX_RANKS, subjects))):
        notices.append("No probe's subject is in the gallery. Check that both files name subjects alike.")
    for notice in notices:
        log.warning("%s", notice)
    figures = {
        "rank1": cmc[0] if cmc else None,
        "rank5": cmc[:5][-1] if cmc else None,
        "cmc": cmc,
        **{f"fnir_at_fpir_1e_{power}": searches.fnir_at_fpir(power) for power in FPIR_POWERS},
        "mated": len(searches.ranks),
        "non_mated": len(searches.stranger_scores),
        "subjects": subjects,
        "entries": len(gallery.samples),
        "skipped": [*gallery.samples.skipped, *probes.samples.skipped, *shared],
        "training": gallery.training + probes.training,
    }
    return Measured(figures, astuple(searches), lambda _: {"fnir": searches.curve(), "notices": notices})
