"""Test a threshold on the gallery itself, whose subjects are impostors to each other."""

from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.gallery.pooling import pooled_entries
from earsweep.store.rows import Threshold
from earsweep.store.templates import TemplateFile

CHECKED_ENTRIES = 2048
MISFIT = 3  # times the promised rate; sets of a hundred people differ by less
MIN_MISFITS = 6  # subjects, so that two people who are enrolled twice raise no alarm
TYPICAL_FMR = 0.1  # a gallery's median impostor score lies below this rate's threshold
MIN_TYPICAL = 5  # subjects, for that to be near certain


def _refusal(path: Path, cause: str, more: str = "") -> EarsweepError:
    remedy = "Run `earsweep calibrate` on images like these, and give that as --calibration."
    return EarsweepError(f"{path}: the threshold does not fit this gallery: {cause}. {remedy}{more}")


def require_fit(
    gallery: TemplateFile, path: Path, found: Threshold, is_fpir: bool, typical: Threshold | None
) -> None:
    """Raise if a gallery's own subjects match each other far more often than a threshold promises.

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
    is_widespread = len(np.unique(subjects[accepted.any(1)])) >= min(MIN_MISFITS, len(names))
    if is_widespread and share > min(MISFIT * promised, (1 + promised) / 2):
        a, b = names[subjects[[*np.unravel_index(scores.argmax(), scores.shape)]]]
        twice = f" If people are enrolled twice, as `{a}` and `{b}` may be, remove one of each."
        raise _refusal(path, f"{100 * share:.3g}% of its own {kind}, and not {100 * promised:.3g}%", twice)
    if typical and len(names) >= MIN_TYPICAL and np.median((means @ means.T)[is_impostor]) > typical.high:
        share = f"only {typical.rate:.0%} of the calibration's do"
        raise _refusal(path, f"half of its own impostor pairs score above {typical.high:.3f}, and {share}")
