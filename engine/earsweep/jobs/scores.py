"""`scores`: every score of one row, for other tools."""

from pathlib import Path

from earsweep.core.progress import Progress
from earsweep.settings.evaluation import ScoresSettings
from earsweep.store.atomic import claim_output
from earsweep.store.run import RunFolder
from earsweep.store.score_files import write_matrix
from earsweep.sweeping.export import row_scores, write_score_csv


def scores(settings: ScoresSettings, progress: Progress) -> Path:
    """Write every score of one row as CSV or Zarr."""
    out = settings.out
    run = RunFolder(settings.run)
    with claim_output(out, settings.overwrite, ".csv", ".zarr"):
        row, batches = row_scores(run, settings, progress)
        if out.suffix.lower() == ".csv":
            write_score_csv(out, run.trials().columns, batches, settings.both_directions)
        else:
            write_matrix(out, run.trials().columns, batches, row.label)
    return out
