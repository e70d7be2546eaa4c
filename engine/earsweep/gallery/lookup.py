"""Look a threshold up in a calibration, for a rate and a gallery that lie between those it measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from earsweep.store.calibration import CalibrationFile
from earsweep.store.rows import Threshold


@dataclass(frozen=True)
class GallerySize:
    subjects: int  # of a pooled gallery: its entries
    images: float  # per subject, on average
    pooled: bool = False
    likeness: float = 1  # of a pooled gallery: the mean score of two images in one entry

    def growth(self, measured: float) -> float:
        """Return the most that pooling raises a score by, against entries of only `measured` images.

        A pooled score is the images' mean score over the length of their mean, which is sqrt(r + (1 - r) / n)
        for n images of likeness r. A mean of more scores varies less, so this errs on the strict side.
        """
        before, now = (self.likeness + (1 - self.likeness) / count for count in (measured, self.images))
        return max(1.0, before / now) ** 0.5


def _interpolate(
    at: float, places: Sequence[float], rows: Sequence[Threshold | None], rate: float
) -> Threshold | None:
    """Interpolate in the logarithm of the rows' ascending places. It gives None beside a missing row."""
    at = min(max(at, places[0]), places[-1])
    upper = int(np.searchsorted(places, at * (1 - 1e-9)))
    lower = upper if np.isclose(places[upper], at, rtol=1e-8, atol=0) else upper - 1
    a, b = rows[lower], rows[upper]
    if a is None or b is None:
        return None
    start, end = places[lower], places[upper]
    share = 0.0 if lower == upper else float(np.log(at / start) / np.log(end / start))

    def mixed(first: float, second: float) -> float:
        return first + share * (second - first)

    fnmr = None if a.fnmr is None or b.fnmr is None else mixed(a.fnmr, b.fnmr)
    return Threshold(rate, mixed(a.threshold, b.threshold), mixed(a.low, b.low), mixed(a.high, b.high), fnmr)


def _at_rate(rows: Sequence[Threshold], rate: float) -> Threshold | None:
    if not rows or rate < rows[-1].rate * (1 - 1e-9):
        return None
    return _interpolate(rate, [row.rate for row in rows[::-1]], rows[::-1], rate)


def is_beyond(calibration: CalibrationFile, gallery: GallerySize) -> bool:
    """Tell whether a gallery has more subjects, or pools more images, than the calibration could draw."""
    deepest = max((each.images for each in calibration.fpir), default=1)
    return gallery.subjects >= calibration.subjects or (gallery.pooled and gallery.images > deepest)


def fpir_threshold(calibration: CalibrationFile, rate: float, gallery: GallerySize) -> Threshold | None:
    """Find the threshold at which such galleries accept that share of strangers. None means too few people.

    Subjects and images beyond those of the largest drawn gallery count as independent chances. That errs on
    the strict side, since a stranger who resembles one entry is likelier to resemble the next.
    """
    drawn = [each for each in calibration.fpir if each.pooled == gallery.pooled]
    if not (depths := sorted({each.images for each in drawn})):
        return None
    size = gallery.subjects * (1 if gallery.pooled else max(1, gallery.images / depths[-1]))
    excess = max(1, size / max(each.subjects for each in drawn))
    rate_of_drawn = 1 - (1 - rate) ** (1 / excess) if excess > 1 else rate
    by_depth = []
    for depth in depths:
        sizes = {
            each.subjects: _at_rate(each.thresholds, rate_of_drawn) for each in drawn if each.images == depth
        }
        by_depth.append(_interpolate(size, sorted(sizes), [sizes[key] for key in sorted(sizes)], rate))
    if (found := _interpolate(gallery.images, depths, by_depth, rate)) is None:
        return None
    growth = gallery.growth(depths[-1])
    low, threshold, high = (max(each, each * growth) for each in (found.low, found.threshold, found.high))
    return replace(found, threshold=threshold, low=low, high=high)


def fmr_threshold(calibration: CalibrationFile, rate: float, gallery: GallerySize) -> Threshold | None:
    """Return the threshold of one comparison with an entry of the gallery, or None for too few pairs."""
    if gallery.pooled and gallery.images > 1:
        return fpir_threshold(calibration, rate, replace(gallery, subjects=1))
    return _at_rate(calibration.fmr, rate)
