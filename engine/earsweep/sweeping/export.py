"""Every score of one row of a finished run, in the form that other tools read."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from earsweep.core.device import use_device
from earsweep.core.progress import Progress
from earsweep.data.pairs import ListedPairs, Protocol, numbered_pairs
from earsweep.data.table import clean_label
from earsweep.settings.evaluation import ScoresSettings
from earsweep.store.atomic import escape_formula
from earsweep.store.rows import Row
from earsweep.store.run import RunFolder, find_row
from earsweep.store.score_files import Batches, write_bob_csv
from earsweep.sweeping.rescore import all_scores, reopen

log = logging.getLogger(__name__)

_PAIRS_AT_ONCE = 2**18


def _distinct_ids(names: Iterable[str]) -> list[str]:
    """Write each name as a cell that no spreadsheet runs, and that `evaluate` tells from all the others."""
    ids, taken = [], {""}
    for name in names:
        cell, repeat = str(escape_formula(name)), 1
        while clean_label(cell) in taken:
            repeat += 1
            cell = f"{escape_formula(name)} ({repeat})"
        taken.add(clean_label(cell))
        ids.append(cell)
    return ids


def write_score_csv(
    out: Path, columns: Mapping[str, np.ndarray], batches: Batches, both_directions: bool
) -> None:
    names, numbers = np.unique(columns["subject"], return_inverse=True)
    ids = _distinct_ids(names.tolist())
    paths = columns["path"].tolist()
    # bob tells probes apart by their template id, and the two eyes of one photo share a path.
    samples = zip((ids[number] for number in numbers), _distinct_ids(paths), paths, strict=True)
    write_bob_csv(out, samples, batches, both_directions)
    if both_directions:
        log.info("Each pair is written in both directions, as bob's rank-1 and CMC need.")
    else:
        log.info("Each pair is written once, as an EER needs. bob's rank-1 and CMC need --both-directions.")


def row_scores(run: RunFolder, settings: ScoresSettings, progress: Progress) -> tuple[Row, Batches]:
    """Return the chosen row and all of its scores. It is scored again if the run stored only a sample."""
    saved = run.all_rows()
    rows = [row for row, _ in saved]
    number = find_row(rows, settings.row, run.path)
    trials = run.trials()

    protocol: Protocol
    if len(trials.pairs) == rows[number].genuine + rows[number].impostor and rows[number].exact:
        protocol = ListedPairs(np.unique(trials.columns["subject"], return_inverse=True)[1], trials.pairs)
        values = saved[number][1].trial_scores
    else:
        with use_device(settings.device) as device:
            given = {name: getattr(settings, name) for name in ("data", "model", "memory")}
            spec = reopen(run, given, device)
            protocol, arrays = all_scores(run, spec, [number], settings.out.parent, progress)
        values = arrays[number]

    batches = ((pairs, values[numbers]) for numbers, pairs in numbered_pairs(protocol, _PAIRS_AT_ONCE))
    return rows[number], batches
