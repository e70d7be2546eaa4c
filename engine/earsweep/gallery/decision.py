"""Choose the threshold of `match`, and refuse one that cannot keep its promise."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TEXT_BYTES
from earsweep.data.table import read_text
from earsweep.gallery.lookup import GallerySize, fmr_threshold, fpir_threshold, is_beyond
from earsweep.gallery.misfit import TYPICAL_FMR, require_fit
from earsweep.gallery.pooling import pooled_entries
from earsweep.store.calibration import CalibrationFile, parse_calibration
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import Threshold
from earsweep.store.templates import TemplateFile, require_same_origin

log = logging.getLogger(__name__)

DEFAULT_FPIR = 0.01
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


def _calibrated(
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


def _longest(file: TemplateFile) -> float:
    """Return the greatest length of a template. Those of `fit --from` and of int8 may exceed 1."""
    parts = (file.floats(slice(start, start + 4096)) for start in range(0, len(file.paths), 4096))
    return max(float(np.linalg.norm(part, axis=1).max()) for part in parts)


def require_reachable(threshold: float, gallery: TemplateFile, probes: TemplateFile) -> None:
    """Raise if a threshold lies beyond all scores that these templates can give."""
    if abs(threshold) > 1 and abs(threshold) > _longest(gallery) * _longest(probes):
        raise EarsweepError(
            f"--threshold {threshold:g}: scores are cosines, from -1 to 1, and higher means more alike. "
            "Give a cosine, or --calibration. A Euclidean distance d of unit templates is 1 - d * d / 2."
        )


def choose_threshold(
    gallery: TemplateFile, gallery_path: Path, path: Path | None, fmr: float | None, fpir: float | None
) -> float | None:
    """Return the threshold of the calibration at `path`, or the encoder's for `--fmr`, or else None."""
    typical = None
    if path:
        calibration = parse_calibration(read_text(path, MAX_TEXT_BYTES), path)
        require_same_origin(path, calibration.origin, gallery_path, gallery.origin)
        for notice in TrainingOverlap(included=calibration.training_included).notices(path):
            log.warning("%s", notice)
        found = _calibrated(gallery, calibration, path, fmr, fpir or DEFAULT_FPIR)
        typical = fmr_threshold(calibration, TYPICAL_FMR, GallerySize(1, 1))
    elif fmr:
        found = _encoders_own(gallery, gallery_path, fmr)
    else:
        log.warning("Candidates are listed, and no decisions are made. %s", _GIVE)
        return None
    require_fit(gallery, gallery_path, found, not fmr, typical)
    if fmr and fmr * len(gallery.paths) > 0.1:
        text = "An FMR holds per comparison, and strangers get %s tries here. --fpir limits their share."
        log.warning(text, f"{len(gallery.paths):,}")
    return found.threshold
