"""Search labelled probes in a labelled gallery."""

from functools import partial

import numpy as np
import torch

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.labels import require_same_spelling
from earsweep.evaluation.identification import Searches
from earsweep.gallery.shared_probes import shared_probes
from earsweep.pipeline.templates import LabelledTemplates
from earsweep.scoring.gallery_reducers import BestSubjects, Subjects
from earsweep.scoring.ranks import MAX_RANKS
from earsweep.scoring.search import Selection, search
from earsweep.store.rows import Skipped

IN_GALLERY = "is in the gallery itself"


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
    shared = shared_probes(gallery, probes, np.where(own >= 0, own_scores, -1).clip(best_others), device)
    if shared.all():
        raise EarsweepError(
            f"{asked.source}: every probe is in the gallery, {enrolled.source}, and would find itself. "
            "Give other images as --probes, or leave one image out at a time with: earsweep evaluate FILE"
        )
    mated, strangers = (own >= 0) & ~shared, (own < 0) & ~shared
    left_out = [Skipped(asked.paths[row], IN_GALLERY) for row in np.flatnonzero(shared).tolist()]
    return Searches(ranks[mated], own_scores[mated], np.sort(best_others[strangers])), left_out
