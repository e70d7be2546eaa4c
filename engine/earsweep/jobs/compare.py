"""`compare`: several systems on the same pairs, with paired tests."""

import logging

from earsweep.core.device import provenance, use_device
from earsweep.core.progress import Progress
from earsweep.evaluation.comparison import compare_systems
from earsweep.evaluation.fusion import person_folds
from earsweep.jobs.results import Comparison
from earsweep.reporting.comparison_page import write_comparison_report
from earsweep.settings.evaluation import CompareSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.measurements import ComparisonFolder
from earsweep.systems.compared import read_systems, save_comparison

log = logging.getLogger(__name__)


def compare(settings: CompareSettings, progress: Progress) -> Comparison:
    """Measure each system, test each two for a difference in EER, and write the tables and the report."""
    folder = ComparisonFolder(settings.out)
    folder.resumes({}, settings.overwrite)  # raises now if the folder holds something else
    with use_device(settings.device) as device:
        systems, trials = read_systems(settings, device, progress)
    for notice in (notice for system in systems for notice in system.notices):
        log.warning("%s", notice)
    identity = {"scores_fingerprint": fingerprint(each.scores for each in systems)}
    with folder.claim(identity, settings.overwrite):
        people = trials.columns["person"]
        folds = person_folds(people)[trials.pairs]
        lines, differences = compare_systems(systems, trials.people, trials.genuine, folds)
        save_comparison(folder, systems, lines, differences)
        sizes = {"images": len(people), "people": len(set(people))}
        folder.update(settings=settings.plain(), **sizes, **provenance(device))
        write_comparison_report(folder)
        folder.update(complete=True)
    return Comparison(folder.path, lines, differences)
