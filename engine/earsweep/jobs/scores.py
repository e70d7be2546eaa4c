"""`scores`: every score of one row, for other tools."""

from pathlib import Path

import numpy as np

from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError, suggest
from earsweep.core.progress import Progress
from earsweep.data.protocols import ListedPairs, Protocol, numbered_pairs
from earsweep.settings.evaluation import ScoresSettings
from earsweep.store.atomic import require_absent
from earsweep.store.rows import Row, best_rows
from earsweep.store.run import RunFolder
from earsweep.store.score_files import write_bob_csv, write_matrix
from earsweep.sweeping.rescore import all_scores, reopen

_PAIRS_AT_ONCE = 2**18


def find_row(rows: list[Row], name: str | None, owner: Path) -> int:
    """Return the index of the best row that `name`, which is LAYER or LAYER:NORM, matches."""
    matching = [row for row in rows if name in (None, row.layer, f"{row.layer}:{row.norm}", row.label)]
    if not matching:
        hint = suggest(str(name), [f"{row.layer}:{row.norm}" for row in rows])
        raise EarsweepError(f"{owner}: has no row `{name}`.{hint}")
    return rows.index(best_rows(matching, 1)[0])


def scores(settings: ScoresSettings, progress: Progress) -> Path:
    """Write every score of one row as CSV or Zarr. It is scored again if the run stored only a sample."""
    out = settings.out
    run = RunFolder(settings.run)
    require_absent(out, settings.overwrite, ".csv", ".zarr")
    saved = run.all_rows()
    rows = [row for row, _ in saved]
    number = find_row(rows, settings.row, run.path)
    trials = run.trials()
    out.parent.mkdir(parents=True, exist_ok=True)

    protocol: Protocol
    if len(trials.pairs) == rows[number].genuine + rows[number].impostor and rows[number].exact:
        protocol = ListedPairs(np.unique(trials.columns["subject"], return_inverse=True)[1], trials.pairs)
        values = saved[number][1].trial_scores
    else:
        with use_device(settings.device) as device:
            given = {name: getattr(settings, name) for name in ("data", "model", "memory")}
            spec = reopen(run, given, device)
            protocol, arrays = all_scores(run, spec, [number], out.parent, progress)
        values = arrays[number]

    batches = ((pairs, values[numbers]) for numbers, pairs in numbered_pairs(protocol, _PAIRS_AT_ONCE))
    if out.suffix.lower() == ".csv":
        write_bob_csv(out, trials.columns, batches)
    else:
        write_matrix(out, trials.columns, batches, rows[number].label)
    return out
