"""Choose the threshold of `match`, and refuse one that cannot keep its promise."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TEXT_BYTES
from earsweep.data.table import read_text
from earsweep.gallery.lookup import GallerySize, fmr_threshold, fpir_threshold, is_beyond
from earsweep.gallery.pooling import pooled_entries
from earsweep.settings.encoding import MatchSettings
from earsweep.store.calibration import CalibrationFile, parse_calibration
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import Threshold
from earsweep.store.templates import TemplateFile, require_same_origin

log = logging.getLogger(__name__)

DEFAULT_FPIR = 0.01
CHECKED_ENTRIES = 2048
MAX_EXCESS = 3  # times the promised rate; sets of a hundred people differ by less
MIN_MATCHING = 6  # subjects, so that two people who are enrolled twice raise no alarm
TYPICAL_FMR = 0.1  # a gallery's median impostor score lies below this rate's threshold
MIN_TYPICAL = 5  # subjects, for that to be near certain
_GIVE = "Give --calibration or --threshold."


def gallery_size(gallery: TemplateFile) -> GallerySize:
    """Count a gallery's subjects and images. An entry without a subject is one of its own."""
    if pooled := pooled_entries(gallery):
        images, lengths = np.array([(entry["images"], entry["length"]) for entry in pooled]).T
        pairs = images @ (images - 1)
        likeness = np.clip((lengths**2 - images).sum() / pairs, 0, 1) if pairs else 1
        return GallerySize(len(gallery.paths), float(images.mean()), True, float(likeness))
    subjects = len(set(gallery.subjects) - {""}) + gallery.subjects.count("")
    return GallerySize(subjects, len(gallery.paths) / subjects)


def _calibrated_threshold(
    gallery: TemplateFile, calibration: CalibrationFile, path: Path, fmr: float | None, fpir: float
) -> Threshold:
    size = gallery_size(gallery)
    asked = f"--fmr {fmr:g}" if fmr else f"--fpir {fpir:g} in a gallery of {size.subjects:,} subjects"
    found = fmr_threshold(calibration, fmr, size) if fmr else fpir_threshold(calibration, fpir, size)
    if found is None:
        cause = f"its {calibration.images:,} images of {calibration.people:,} people are too few for {asked}"
        raise EarsweepError(f"{path}: {cause}. Calibrate on more people, or allow a higher rate.")
    if is_beyond(calibration, replace(size, subjects=1) if fmr else size):
        log.warning(
            "The gallery is larger than the calibration's, so the threshold is extrapolated strictly."
        )
    text = "The threshold for %s is %.6f (95%% interval: %.4f to %.4f)."
    log.info(text, asked, found.threshold, found.low, found.high)
    return found


def _encoder_threshold(gallery: TemplateFile, path: Path, fmr: float) -> Threshold:
    stored = gallery.about.get("thresholds", {}) if gallery.is_from_embed else {}
    known = {float(rate): value for rate, value in stored.items() if value is not None}
    if fmr not in known:
        advice = f"It has those for {', '.join(map(str, known))}. " if known else ""
        raise EarsweepError(f"{path}: has no threshold for --fmr {fmr}. {advice}{_GIVE}")
    log.warning(
        "The threshold was measured on other data, the encoder's, and may accept many strangers here. "
        "Measure your own with `earsweep calibrate`, and give it as --calibration."
    )
    threshold = max(known[fmr], known[fmr] * gallery_size(gallery).growth(1))
    return Threshold(fmr, threshold, threshold, threshold)


def _longest(file: TemplateFile) -> float:
    """Return the greatest length of a template. Those of `fit --from` and of int8 may exceed 1."""
    parts = (file.floats(slice(start, start + 4096)) for start in range(0, len(file.paths), 4096))
    return max(float(np.linalg.norm(part, axis=1).max()) for part in parts)


def _require_reachable(threshold: float, gallery: TemplateFile, probes: TemplateFile) -> None:
    """Raise if a threshold lies beyond all scores that these templates can give."""
    if abs(threshold) > 1 and abs(threshold) > _longest(gallery) * _longest(probes):
        raise EarsweepError(
            f"--threshold {threshold:g}: scores are cosines, from -1 to 1, and higher means more alike. "
            "Give a cosine, or --calibration. A Euclidean distance d of unit templates is 1 - d * d / 2."
        )


def _refusal(path: Path, cause: str, more: str = "") -> EarsweepError:
    remedy = "Run `earsweep calibrate` on images like these, and give that as --calibration."
    return EarsweepError(f"{path}: the threshold does not fit this gallery: {cause}. {remedy}{more}")


def _require_promised_rate(
    gallery: TemplateFile, path: Path, found: Threshold, is_fpir: bool, typical: Threshold | None
) -> None:
    """Raise if a gallery's subjects, who are impostors to each other, match far more often than promised.

    Args:
        gallery: The entries. Those without a subject tell nothing.
        path: The gallery's file.
        found: The threshold. The top of its interval is tested, so that its own error is no reason to stop.
        is_fpir: Whether its rate is an FPIR, and not an FMR.
        typical: The threshold for `TYPICAL_FMR`, if it is known. It shows a misfit in far fewer pairs.
    """
    count = len(gallery.paths)
    sample = np.random.default_rng(0).choice(count, min(count, CHECKED_ENTRIES), replace=False).tolist()
    rows = [row for row in sample if gallery.subjects[row]]
    names, subjects = np.unique([gallery.subjects[row] for row in rows], return_inverse=True)
    if len(names) < 3:  # two may be one person
        return
    values = means = gallery.floats(rows)
    if pooled := pooled_entries(gallery):  # a probe is one image, and scores as the mean of an entry's do
        means = values * np.array([[pooled[row]["length"] / pooled[row]["images"]] for row in rows])
    is_impostor = subjects[:, None] != subjects
    scores = np.where(is_impostor, means @ values.T, -np.inf)
    accepted = scores >= found.high
    if is_fpir:  # in the sample, an entry has fewer tries than a stranger has in the gallery
        share, kind = accepted.any(1).mean(), "entries match another subject"
        promised = 1 - (1 - found.rate) ** (len(rows) / count)
    else:
        share, kind, promised = accepted.sum() / is_impostor.sum(), "impostor pairs match", found.rate
    is_widespread = len(np.unique(subjects[accepted.any(1)])) >= min(MIN_MATCHING, len(names))
    if is_widespread and share > min(MAX_EXCESS * promised, (1 + promised) / 2):
        a, b = names[subjects[[*np.unravel_index(scores.argmax(), scores.shape)]]]
        twice = f" If people are enrolled twice, as `{a}` and `{b}` may be, remove one of each."
        raise _refusal(path, f"{100 * share:.3g}% of its own {kind}, and not {100 * promised:.3g}%", twice)
    if typical and len(names) >= MIN_TYPICAL and np.median((means @ means.T)[is_impostor]) > typical.high:
        share = f"only {typical.rate:.0%} of the calibration's do"
        raise _refusal(path, f"half of its own impostor pairs score above {typical.high:.3f}, and {share}")


def choose_threshold(settings: MatchSettings, gallery: TemplateFile, probes: TemplateFile) -> float | None:
    """Return `--threshold`, or the calibration's threshold, or the encoder's for `--fmr`, or else None."""
    if settings.threshold is not None:
        _require_reachable(settings.threshold, gallery, probes)
        return settings.threshold
    fmr = settings.fmr
    typical = None
    if path := settings.calibration:
        calibration = parse_calibration(read_text(path, MAX_TEXT_BYTES), path)
        require_same_origin(path, calibration.origin, settings.gallery, gallery.origin)
        for notice in TrainingOverlap(included=calibration.training_included).notices(path):
            log.warning("%s", notice)
        found = _calibrated_threshold(gallery, calibration, path, fmr, settings.fpir or DEFAULT_FPIR)
        typical = fmr_threshold(calibration, TYPICAL_FMR, GallerySize(1, 1))
    elif fmr:
        found = _encoder_threshold(gallery, settings.gallery, fmr)
    else:
        log.warning("Candidates are listed, and no decisions are made. %s", _GIVE)
        return None
    _require_promised_rate(gallery, settings.gallery, found, not fmr, typical)
    if fmr and fmr * len(gallery.paths) > 0.1:
        text = "An FMR holds per comparison, and strangers get %s tries here. --fpir limits their share."
        log.warning(text, f"{len(gallery.paths):,}")
    return found.threshold
