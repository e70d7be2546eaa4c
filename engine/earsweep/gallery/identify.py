"""Search labelled probes in a labelled gallery, without those that are in it and would find themselves."""

from functools import partial

import numpy as np
import torch

from earsweep.core.batches import split_rows
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.labels import require_same_spelling
from earsweep.data.samples import evenly_spaced
from earsweep.evaluation.identification import Searches
from earsweep.gallery.candidates import top_entries
from earsweep.gallery.pooling import pooled_entries, template_digests
from earsweep.pipeline.templates import LabelledTemplates
from earsweep.scoring.gallery_reducers import BestSubjects, Subjects
from earsweep.scoring.ranks import MAX_RANKS
from earsweep.scoring.search import Selection, search
from earsweep.store.rows import Skipped

IN_GALLERY = "is in the gallery itself"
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


def _shared_probes(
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
        sides = Selection(gallery.file, gallery.rows), Selection(probes.file, probes.rows[asked])
        _, best = top_entries(*sides, 3, device)  # rounding may put a copy behind its neighbours
        shared[_near(gallery, best.ravel(), probes, asked.repeat(best.shape[1]), _ROUNDING)] = True
    return shared


def identify(
    gallery: LabelledTemplates, probes: LabelledTemplates, device: torch.device, progress: Progress
) -> tuple[Searches, list[Skipped]]:
    """Rank each probe's own subject, and find each stranger's best score.

    Probes that are in the gallery themselves are left out, and listed.
    """
    enrolled, asked = gallery.samples, probes.samples
    require_same_spelling(
        enrolled.source, enrolled.columns["subject"], asked.source, asked.columns["subject"]
    )
    numbers = {name: number for number, name in enumerate(dict.fromkeys(enrolled.columns["subject"]))}
    own = np.array([numbers.get(name, -1) for name in asked.columns["subject"]])
    order = np.argsort(enrolled.subjects, kind="stable")
    subjects = Subjects(enrolled.subjects[order], own)
    sides = Selection(gallery.file, gallery.rows[order]), Selection(probes.file, probes.rows)
    reducer = partial(BestSubjects, subjects, min(MAX_RANKS, len(numbers)), device)
    with progress.task("Searching", len(order) * len(own)) as advance:
        parts = search(*sides, reducer, device, advance, subjects.edges)
        own_scores, best_others, ranks = map(np.concatenate, zip(*parts, strict=True))
    shared = _shared_probes(gallery, probes, np.where(own >= 0, own_scores, -1).clip(best_others), device)
    if shared.all():
        raise EarsweepError(
            f"{asked.source}: every probe is in the gallery, {enrolled.source}, and would find itself. "
            "Give other images as --probes, or leave one image out at a time with: earsweep evaluate FILE"
        )
    mated, strangers = (own >= 0) & ~shared, (own < 0) & ~shared
    left_out = [Skipped(asked.paths[row], IN_GALLERY) for row in np.flatnonzero(shared).tolist()]
    return Searches(ranks[mated], own_scores[mated], np.sort(best_others[strangers])), left_out
