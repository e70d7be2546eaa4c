"""Score templates as UERC 2023 does."""

import logging

import numpy as np
import torch

from earsweep.core.device import to_host
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.pair_lists import UERC_2023
from earsweep.data.pairs import AllPairs
from earsweep.data.protocols import require_both_classes
from earsweep.data.samples import Samples
from earsweep.data.uerc import ANNOTATED, ANNOTATIONS
from earsweep.evaluation.uerc import IGNORED_ETHNICITY, uerc_groups
from earsweep.scoring.ranks import SubjectScores
from earsweep.store.rows import UercGroup
from earsweep.sweeping.single_row import RowScorer

log = logging.getLogger(__name__)


def _traits(samples: Samples) -> dict[int, tuple[str, str]]:
    """Return the gender and ethnicity of each subject that UERC 2023 measures."""
    if not all(name in samples.columns for name in ANNOTATED):
        log.warning("There are no groups, and so no ranking. Add --labels with %s.", ANNOTATIONS)
    genders, ethnicities = (samples.columns.get(name, [""] * len(samples)) for name in ANNOTATED)
    traits: dict[int, tuple[str, str]] = {}
    for row, (subject, *own) in enumerate(zip(samples.subjects.tolist(), genders, ethnicities, strict=True)):
        if list(traits.setdefault(subject, (own[0], own[1]))) != own:
            name = samples.columns["subject"][row]
            raise EarsweepError(
                f"{samples.source}: subject `{name}` has two genders or ethnicities. Keep one."
            )
    kept = {subject: own for subject, own in traits.items() if own[1].lower() != IGNORED_ETHNICITY}
    if len(kept) < len(traits):
        log.info(
            "As in the kit, %d subject(s) of ethnicity `%s` are left out.",
            len(traits) - len(kept),
            IGNORED_ETHNICITY,
        )
    if len(kept) < 2:
        raise EarsweepError(f"{samples.source}: --protocol {UERC_2023} needs two subjects at least.")
    return kept


def measure_uerc(
    templates: np.ndarray, samples: Samples, device: torch.device, budget: int | None, progress: Progress
) -> list[UercGroup]:
    """Compute UERC 2023's figures. They need a score for each image and subject in memory."""
    traits = _traits(samples)
    protocol = AllPairs(samples.subjects)
    require_both_classes(protocol, UERC_2023, samples)
    table = SubjectScores(protocol, device)
    units = templates / np.linalg.norm(templates, axis=1, keepdims=True)  # stored ones are rounded
    scorer = RowScorer.of_templates(units, device, budget)
    scorer.run(protocol, lambda executor: executor.reduce_into({scorer.item: table}), progress=progress)
    return uerc_groups(to_host(table.best)[0], samples.subjects[protocol.order], traits)
