"""Each probe's best gallery entries, and whether two subjects tie for the first place."""

from functools import partial

import numpy as np
import torch

from earsweep.core.progress import Advance, ignore
from earsweep.scoring.gallery_reducers import BestEntries
from earsweep.scoring.search import Selection, search
from earsweep.store.templates import TemplateFile

TIE = 1e-6  # equal templates in two places of a product may differ by this much in fp32


def top_entries(
    gallery: Selection, probes: Selection, count: int, device: torch.device, advance: Advance = ignore
) -> tuple[np.ndarray, ...]:
    """Return each probe's `count` highest scores and their entries, or all if the gallery has fewer."""
    parts = search(gallery, probes, partial(BestEntries, min(count, len(gallery)), device), device, advance)
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def list_candidates(
    gallery: TemplateFile, probes: TemplateFile, top: int, device: torch.device, advance: Advance
) -> tuple[list[list[float]], list[list[int]], list[bool]]:
    """Return each probe's `top` scores, their entries, and whether it ties. `top` has no say in that."""
    entries = Selection(gallery)
    scores, rows = top_entries(entries, Selection(probes), max(top, 2), device, advance)
    listed = scores[:, :top].tolist(), rows[:, :top].tolist()
    tied = np.zeros(len(scores), bool)
    searched = np.arange(len(scores))
    while True:
        is_top = (scores >= scores[:, :1] - TIE) & (probes.peaks[searched, None] > 0)
        for own in np.flatnonzero(is_top.sum(1) > 1):
            entries_at_top = rows[own, is_top[own]].tolist()
            tied[searched[own]] = len({gallery.subjects[row] or row for row in entries_at_top}) > 1
        # Where one subject's entries fill the list at one score, another's may lie just beyond it.
        searched = searched[is_top[:, -1] & ~tied[searched]]
        if not len(searched) or scores.shape[1] == len(entries):
            return *listed, tied.tolist()
        scores, rows = top_entries(entries, Selection(probes, searched), 8 * scores.shape[1], device)
