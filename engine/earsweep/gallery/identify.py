"""Search labelled probes in a labelled gallery."""

from functools import partial

import numpy as np
import torch

from earsweep.core.progress import Progress
from earsweep.evaluation.identification import Searches
from earsweep.pipeline.templates import LabelledTemplates
from earsweep.scoring.gallery_reducers import BestSubjects, Subjects
from earsweep.scoring.ranks import MAX_RANKS
from earsweep.scoring.search import Selection, search


def shared_images(gallery: LabelledTemplates, probes: LabelledTemplates) -> list[str]:
    """List the probes that are in the gallery themselves, going by their digest or their template."""
    entries = gallery.file
    known = set(entries.column("digests").tolist()) - {""}
    known.update(member for entry in entries.about.get("pooled", ()) for member in entry["members"])
    is_shared = np.isin(probes.file.column("digests")[probes.rows], list(known))
    stored = {hash(row.tobytes()) for row in entries.templates}
    is_shared |= [hash(probes.file.templates[row].tobytes()) in stored for row in probes.rows]
    return [probes.samples.paths[row] for row in np.flatnonzero(is_shared).tolist()]


def identify(
    gallery: LabelledTemplates, probes: LabelledTemplates, device: torch.device, progress: Progress
) -> Searches:
    """Rank each probe's own subject, and find each stranger's best score."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(gallery.samples.columns["subject"]))}
    own = np.array([numbers.get(name, -1) for name in probes.samples.columns["subject"]])
    order = np.argsort(gallery.samples.subjects, kind="stable")
    subjects = Subjects(gallery.samples.subjects[order], own)
    sides = Selection(gallery.file, gallery.rows[order]), Selection(probes.file, probes.rows)
    reducer = partial(BestSubjects, subjects, min(MAX_RANKS, len(numbers)), device)
    with progress.task("Searching", len(order) * len(own)) as advance:
        parts = search(*sides, reducer, device, advance, subjects.edges)
        own_scores, best_others, ranks = map(np.concatenate, zip(*parts, strict=True))
    mated = own >= 0
    return Searches(ranks[mated], own_scores[mated], np.sort(best_others[~mated]))
