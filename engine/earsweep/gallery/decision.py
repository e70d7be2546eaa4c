"""Choose the threshold of `match`, and say what it can and cannot promise."""

import logging

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TEXT_BYTES
from earsweep.data.table import read_text
from earsweep.gallery.lookup import GallerySize, fmr_threshold, fpir_threshold, is_beyond
from earsweep.settings.encoding import MatchSettings
from earsweep.store.calibration import parse_calibration
from earsweep.store.templates import TemplateFile, require_same_origin

log = logging.getLogger(__name__)

DEFAULT_FMR = 1e-3
CHECKED_ENTRIES = 2048  # of the gallery, to test the threshold on
MISFIT = 3  # times the promised rate; sets of a hundred people differ by less
MIN_MISFITS = 6  # subjects, so that a few people who are enrolled twice raise no alarm


def gallery_size(gallery: TemplateFile) -> GallerySize:
    """Count a gallery's subjects and images. An entry without a subject is one of its own."""
    if pooled := gallery.about.get("pooled"):
        return GallerySize(len(gallery.paths), sum(entry["images"] for entry in pooled) / len(pooled), True)
    subjects = len(set(gallery.subjects) - {""}) + gallery.subjects.count("")
    return GallerySize(subjects, len(gallery.paths) / subjects)


def _calibrated(gallery: TemplateFile, settings: MatchSettings) -> float:
    path = settings.calibration
    assert path
    calibration = parse_calibration(read_text(path, MAX_TEXT_BYTES), path)
    require_same_origin(path, calibration.origin, settings.gallery, gallery.origin)
    size = gallery_size(gallery)
    if settings.fpir:
        asked = f"--fpir {settings.fpir:g} in a gallery of {size.subjects:,} subjects"
        found = fpir_threshold(calibration, settings.fpir, size)
    else:
        asked = f"--fmr {settings.fmr or DEFAULT_FMR:g}"
        found = fmr_threshold(calibration, settings.fmr or DEFAULT_FMR, size)
    if found is None:
        cause = f"its {calibration.images:,} images of {calibration.people:,} people are too few for {asked}"
        raise EarsweepError(f"{path}: {cause}. Calibrate on more people, or allow a higher rate.")
    if settings.fpir and is_beyond(calibration, size):
        log.warning("The gallery has more subjects than the calibration, so the threshold is extrapolated.")
    log.info(
        "The threshold for %s is %.6f (95%% interval: %.4f to %.4f).",
        asked,
        found.threshold,
        found.low,
        found.high,
    )
    return found.threshold


def _encoders_own(gallery: TemplateFile, settings: MatchSettings) -> float | None:
    stored = gallery.about.get("thresholds", {})
    known = {float(fmr): value for fmr, value in stored.items() if value is not None}
    if (fmr := settings.fmr or DEFAULT_FMR) in known:
        log.warning(
            "The threshold was measured on other data, the encoder's, and may accept many strangers here. "
            "Measure your own with `earsweep calibrate`, and give it as --calibration."
        )
        return known[fmr]
    advice = f"It has those for {', '.join(map(str, known))}. " if known else ""
    advice += "Give --calibration or --threshold."
    if settings.fmr:
        raise EarsweepError(f"{settings.gallery}: has no threshold for --fmr {fmr}. {advice}")
    text = "No decisions are made: %s has no threshold for an FMR of %s. %s"
    log.warning(text, settings.gallery, fmr, advice)
    return None


def _warn_of_misfit(gallery: TemplateFile, threshold: float, settings: MatchSettings) -> None:
    """Warn if the gallery's own subjects match each other far more often than the threshold promises."""
    count = len(gallery.paths)
    sample = np.random.default_rng(0).choice(count, min(count, CHECKED_ENTRIES), replace=False).tolist()
    if not (rows := [row for row in sample if gallery.subjects[row]]):
        return
    subjects = np.unique([gallery.subjects[row] for row in rows], return_inverse=True)[1]
    values = gallery.floats(rows)
    is_impostor = subjects[:, None] != subjects
    accepted = (values @ values.T >= threshold) & is_impostor
    if len(np.unique(subjects[accepted.any(1)])) < MIN_MISFITS:
        return
    if promised := settings.fpir:
        share, kind = accepted.any(1).mean(), "entries match another subject"
    else:
        promised = settings.fmr or DEFAULT_FMR
        share, kind = accepted.sum() / is_impostor.sum(), "impostor pairs match"
    if share > min(MISFIT * promised, (1 + promised) / 2):
        text = "The threshold does not fit this gallery: %.3g%% of its own %s, and not %.3g%%. %s"
        log.warning(text, 100 * share, kind, 100 * promised, "Calibrate on images like these.")


def choose_threshold(gallery: TemplateFile, settings: MatchSettings) -> float | None:
    """Return `--threshold`, or the calibration's, or the encoder's, or None if there is none."""
    if settings.threshold is not None:
        return settings.threshold
    threshold = _calibrated(gallery, settings) if settings.calibration else _encoders_own(gallery, settings)
    if threshold is None:
        return None
    _warn_of_misfit(gallery, threshold, settings)
    if not settings.fpir and (settings.fmr or DEFAULT_FMR) * len(gallery.paths) > 0.1:
        text = "An FMR holds per comparison, and strangers get %s tries here. --fpir limits their share."
        log.warning(text, f"{len(gallery.paths):,}")
    return threshold
