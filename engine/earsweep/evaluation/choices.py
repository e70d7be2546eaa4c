"""Repeat a stored run's or fusion's choice for each fold of people, without that fold."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from earsweep.core.errors import EarsweepError
from earsweep.evaluation.fusion import ScoreTable, person_folds
from earsweep.evaluation.nested import Folds, Leader, fold_leaders
from earsweep.store.fingerprint import fingerprint
from earsweep.store.rows import Row
from earsweep.store.run import RunFolder, TrialTable
from earsweep.store.screening import FoldFinalists, fold_finalists
from earsweep.store.summaries import FusionFolder


def _scored_rows(
    run: RunFolder, numbers: Iterable[int], screened: FoldFinalists | None
) -> Iterator[tuple[int, Row, np.ndarray]]:
    """Yield those of these rows that have scores on the trial list, one at a time."""
    extra = screened.extra if screened else {}
    for number in numbers:
        if (found := run.load_row(number)) and len(scores := extra.get(number, found[1].trial_scores)):
            yield number, found[0], scores


def run_leaders(
    run: RunFolder, trials: TrialTable, numbers: Iterable[int] | None = None
) -> dict[int, list[Leader]]:
    """Run `fold_leaders` on these rows, or else on all that `--screen` left to each fold. None is flat."""
    folds = person_folds(trials.columns["person"])
    screened = fold_finalists(run, folds) if numbers is None else None
    found = _scored_rows(run, range(run.record()["rows"]) if numbers is None else numbers, screened)
    rows = ((number, scores) for number, row, scores in found if not row.flat)
    return fold_leaders(rows, folds[trials.pairs], trials.genuine, screened.allowed if screened else None)


def fusion_by_fold(fusion: FusionFolder, trials: TrialTable) -> list[np.ndarray]:
    """Give each fold's fused trial scores, with the rows and the weights that the other folds give."""
    record = fusion.record()
    if record["identity"]["people_fingerprint"] != fingerprint([trials.people]):
        raise EarsweepError(
            f"{fusion.path}: the people of its runs have changed. Run `fuse` with --overwrite."
        )
    folds = person_folds(trials.columns["person"])
    candidates = {Row(**row) for row in record["candidates"]}
    labels = [line["layers"] + "+" for line in record["folds"]]  # what is still to be found of each
    parts: list[list[np.ndarray]] = [[] for _ in labels]
    for count, term in enumerate(fusion.weights()[0]):
        run = RunFolder(term.run)
        if found := run.find_record():
            for _, row, scores in _scored_rows(run, range(found["rows"]), fold_finalists(run, folds)):
                for index, own in enumerate(parts):
                    if len(own) == count and labels[index].startswith(row.label + "+") and row in candidates:
                        labels[index] = labels[index].removeprefix(row.label + "+")
                        own.append(scores)
        if any(len(own) == count for own in parts):
            cause = f"its run {run.path} is gone or has changed"
            raise EarsweepError(f"{fusion.path}: {cause}. Put it back, or run `fuse` with --overwrite.")

    fused = []
    for index, own in enumerate(parts):
        columns = ScoreTable.of(own, trials.genuine, torch.device("cpu"))
        split, combination = Folds(columns, folds[trials.pairs], trials.genuine), np.arange(len(own))
        training, _ = split.tables([*split.masks][index])
        fused.append(columns.fused(combination, training.logistic(combination[None])[0]))
    return fused
