"""Choose the threshold of `match`, and refuse one that cannot keep its promise."""

import logging
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TEXT_BYTES
from earsweep.data.table import read_text
from earsweep.gallery.lookup import GallerySize, fmr_threshold, fpir_threshold, is_beyond
from earsweep.settings.encoding import MatchSettings
from earsweep.store.calibration import parse_calibration
from earsweep.store.rows import Threshold
from earsweep.store.templates import TemplateFile, require_same_origin

log = logging.getLogger(__name__)

DEFAULT_FPIR = 0.01
CHECKED_ENTRIES = 2048  # of the gallery, to test the threshold on
MISFIT = 3  # times the promised rate; sets of a hundred people differ by less
MIN_MISFITS = 6  # subjects, so that two people who are enrolled twice raise no alarm
_GIVE = "Give --calibration or --threshold."


def gallery_size(gallery: TemplateFile) -> GallerySize:
    """Count a gallery's subjects and images. An entry without a subject is one of its own."""
    if gallery.is_from_embed and (pooled := gallery.about.get("pooled")):
        images, lengths = np.array([(entry["images"], entry["length"]) for entry in pooled]).T
        pairs = images @ (images - 1)
        likeness = np.clip((lengths**2 - images).sum() / pairs, 0, 1) if pairs else 1
        return GallerySize(len(gallery.paths), float(images.mean()), True, float(likeness))
    subjects = len(set(gallery.subjects) - {""}) + gallery.subjects.count("")
    return GallerySize(subjects, len(gallery.paths) / subjects)


def _calibrated(gallery: TemplateFile, settings: MatchSettings, fpir: float | None) -> Threshold:
    path = settings.calibration
    assert path
    calibration = parse_calibration(read_text(path, MAX_TEXT_BYTES), path)
    require_same_origin(path, calibration.origin, settings.gallery, gallery.origin)
    size = gallery_size(gallery)
    if fpir:
        asked = f"--fpir {fpir:g} in a gallery of {size.subjects:,} subjects"
        found = fpir_threshold(calibration, fpir, size)
    else:
        assert settings.fmr
        asked = f"--fmr {settings.fmr:g}"
        found = fmr_threshold(calibration, settings.fmr, size)
    if found is None:
        cause = f"its {calibration.images:,} images of {calibration.people:,} people are too few for {asked}"
        raise EarsweepError(f"{path}: {cause}. Calibrate on more people, or allow a higher rate.")
    if fpir and is_beyond(calibration, size):
        log.warning("The gallery has more subjects than the calibration, so the threshold is extrapolated.")
    text = "The threshold for %s is %.6f (95%% interval: %.4f to %.4f)."
    log.info(text, asked, found.threshold, found.low, found.high)
    return found


def _encoders_own(gallery: TemplateFile, path: Path, fmr: float) -> Threshold:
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


def _require_fit(gallery: TemplateFile, path: Path, found: Threshold, is_fpir: bool) -> None:
    """Raise if the gallery's own subjects match each other far more often than the threshold promises.

    They are tested at the top of the threshold's interval, so that its own error is no reason to stop.
    """
    count = len(gallery.paths)
    sample = np.random.default_rng(0).choice(count, min(count, CHECKED_ENTRIES), replace=False).tolist()
    names, subjects = np.unique(
        [gallery.subjects[row] for row in sample if gallery.subjects[row]], return_inverse=True
    )
    if len(names) < 3:  # two may be one person
        return
    values = gallery.floats([row for row in sample if gallery.subjects[row]])
    is_impostor = subjects[:, None] != subjects
    scores = np.where(is_impostor, values @ values.T, -np.inf)
    accepted = scores >= found.high
    if len(np.unique(subjects[accepted.any(1)])) < min(MIN_MISFITS, len(names)):
        return
    if is_fpir:  # in the sample, an entry has fewer tries than a stranger has in the gallery
        share, kind = accepted.any(1).mean(), "entries match another subject"
        promised = 1 - (1 - found.rate) ** (len(values) / count)
    else:
        share, kind, promised = accepted.sum() / is_impostor.sum(), "impostor pairs match", found.rate
    if share > min(MISFIT * promised, (1 + promised) / 2):
        a, b = names[subjects[[*np.unravel_index(scores.argmax(), scores.shape)]]]
        raise EarsweepError(
            f"{path}: the threshold does not fit this gallery: {100 * share:.3g}% of its own {kind}, and not "
            f"{100 * promised:.3g}%. Run `earsweep calibrate` on images like these, and give that as "
            f"--calibration. If people are enrolled twice, as `{a}` and `{b}` may be, remove one of each."
        )


def _longest(file: TemplateFile) -> float:
    """Return the greatest length of a template. Those of `fit --from` and of int8 may exceed 1."""
    parts = (file.floats(slice(start, start + 4096)) for start in range(0, len(file.paths), 4096))
    return max(float(np.linalg.norm(part, axis=1).max()) for part in parts)


def _require_reachable(threshold: float, gallery: TemplateFile, probes: TemplateFile) -> None:
    if abs(threshold) > 1 and abs(threshold) > _longest(gallery) * _longest(probes):
        raise EarsweepError(
            f"--threshold {threshold:g}: scores are cosines, from -1 to 1, and higher means more alike. "
            "Give a cosine, or --calibration. A Euclidean distance d of unit templates is 1 - d * d / 2."
        )


def choose_threshold(gallery: TemplateFile, probes: TemplateFile, settings: MatchSettings) -> float | None:
    """Return `--threshold`, or the calibration's, or the encoder's for `--fmr`, or else None."""
    if settings.threshold is not None:
        _require_reachable(settings.threshold, gallery, probes)
        return settings.threshold
    fmr = settings.fmr
    if settings.calibration:
        found = _calibrated(gallery, settings, None if fmr else settings.fpir or DEFAULT_FPIR)
    elif fmr:
        found = _encoders_own(gallery, settings.gallery, fmr)
    else:
        log.warning("Candidates are listed, and no decisions are made. %s", _GIVE)
        return None
    _require_fit(gallery, settings.gallery, found, is_fpir=not fmr)
    if fmr and fmr * len(gallery.paths) > 0.1:
        text = "An FMR holds per comparison, and strangers get %s tries here. --fpir limits their share."
        log.warning(text, f"{len(gallery.paths):,}")
    return found.threshold
