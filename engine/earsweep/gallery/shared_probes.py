"""Find the probes that are in the gallery themselves, and so would find themselves."""

from functools import partial

import numpy as np
import torch

from earsweep.core.batches import split_rows
from earsweep.data.samples import evenly_spaced
from earsweep.gallery.pooling import pooled_entries, template_digests
from earsweep.pipeline.templates import LabelledTemplates
from earsweep.scoring.gallery_reducers import BestEntries
from earsweep.scoring.search import Selection, search

# How far apart two templates of one image may lie, as a share of the usual distance between templates.
_ROUNDING = 0.005  # after a change of dtype or length
_EMBEDDED_AGAIN = 0.05  # on another device, say. It needs the same path, too
_CLOSE_SCORE = 0.97  # a copy scores at least this, even in int8
_SHORT_CODE = 64  # bits
_AT_ONCE = 2**12


def _by_digest(gallery: LabelledTemplates, probes: LabelledTemplates) -> np.ndarray:
    """Mark the probes whose image file is enrolled, or whose template went into a pooled entry."""
    pooled = {member for entry in pooled_entries(gallery.file) or () for member in entry["members"]}
    known = {*pooled, *gallery.file.column("digests")[gallery.rows].tolist()} - {""}
    found = np.array([digest in known for digest in probes.file.column("digests")[probes.rows].tolist()])
    if pooled:
        found |= [digest in pooled for digest in template_digests(probes.values)]
    return found


def _sample(templates: LabelledTemplates) -> np.ndarray:
    return templates.rows[evenly_spaced(len(templates.rows), _AT_ONCE // 4)]


def _are_short_codes(templates: LabelledTemplates) -> bool:
    """Tell whether the templates have so few bits that two images may well get the same."""
    values = templates.file.templates
    return values.shape[1] <= _SHORT_CODE and len(np.unique(values[_sample(templates)])) <= 3


def _near(
    gallery: LabelledTemplates,
    entries: np.ndarray,
    probes: LabelledTemplates,
    asked: np.ndarray,
    share: float,
) -> np.ndarray:
    """Return those of the probes `asked` that are within a share of the usual distance of their entry."""
    sample = np.vstack([each.file.floats(_sample(each)) for each in (gallery, probes)])
    limit = share * np.sqrt(2 * sample.var(0, dtype=float).sum())
    for file in (gallery.file, probes.file):
        if file.is_from_embed and file.templates.dtype == np.int8:  # each value is off by up to half a step
            limit += np.sqrt(sample.shape[1]) / 2 / file.about.get("scale", 1)
    is_near = np.zeros(len(asked), bool)
    for part in split_rows(range(len(asked)), _AT_ONCE):
        gaps = gallery.file.floats(gallery.rows[entries[part]]) - probes.file.floats(probes.rows[asked[part]])
        is_near[part] = np.linalg.norm(gaps, axis=1) <= limit
    return asked[is_near]


def shared_probes(
    gallery: LabelledTemplates, probes: LabelledTemplates, best_scores: np.ndarray, device: torch.device
) -> np.ndarray:
    """Mark the probes that have an entry's digest or template. `best_scores` is each one's in the gallery.

    A path alone proves nothing, since two folders may both hold `ann/1.jpg`.
    """
    shared = _by_digest(gallery, probes)
    rows = {path: row for row, path in enumerate(gallery.samples.paths)}
    namesakes = np.array([rows.get(path, -1) for path in probes.samples.paths])
    asked = np.flatnonzero(namesakes >= 0)
    share = _EMBEDDED_AGAIN if gallery.file.has_paths and probes.file.has_paths else _ROUNDING
    shared[_near(gallery, namesakes[asked], probes, asked, share)] = True
    asked = np.flatnonzero(~shared & (best_scores >= _CLOSE_SCORE))
    if len(asked) and not (_are_short_codes(gallery) or _are_short_codes(probes)):
        top = min(3, len(gallery.rows))  # rounding may put a copy behind its neighbours
        sides = Selection(gallery.file, gallery.rows), Selection(probes.file, probes.rows[asked])
        best = np.concatenate(
            [found for _, found in search(*sides, partial(BestEntries, top, device), device)]
        )
        shared[_near(gallery, best.ravel(), probes, asked.repeat(top), _ROUNDING)] = True
    return shared
