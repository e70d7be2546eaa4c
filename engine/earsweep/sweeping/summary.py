"""What a run's record says beyond its rows: the nested EER, and the groups of its best row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict

from earsweep.core.progress import Progress
from earsweep.data.pairs import Protocol
from earsweep.evaluation.fusion import person_folds
from earsweep.evaluation.groups import DEFAULT_FMR
from earsweep.evaluation.nested import choose_single, mean_eer
from earsweep.store.rows import Group, Row, best_rows
from earsweep.store.run import RunFolder
from earsweep.sweeping.groups import measure_groups
from earsweep.sweeping.single_row import RowScorer
from earsweep.sweeping.spec import SweepSpec


def record_nested(run: RunFolder, rows: Mapping[int, Row]) -> float | None:
    """Measure each fold of people with the row that the other folds choose. Stores and returns the mean EER.

    It is None if screening has dropped rows, since that choice saw everyone.
    """
    trials = run.trials()
    loaded = ((number, run.load_row(number)) for number in sorted(rows) if not rows[number].flat)
    scores = ((number, found[1].trial_scores) for number, found in loaded if found)
    is_screened = run.identity().finalists and not all(row.exact for row in rows.values())
    folds = person_folds(trials.columns["person"])[trials.pairs]
    choices = [] if is_screened else choose_single(scores, folds, trials.genuine)
    chosen = [rows[choice.combination[0]] for choice in choices]
    lines = [
        {"layer": row.layer, "norm": row.norm, "eer": choice.eer}
        for row, choice in zip(chosen, choices, strict=True)
    ]
    run.update(eer_nested=mean_eer(choices), folds=lines)
    return mean_eer(choices)


def record_groups(
    run: RunFolder,
    rows: Mapping[int, Row],
    columns: Sequence[str],
    fmr: float | None,
    loaded_spec: Callable[[], SweepSpec | None],
    progress: Progress,
) -> list[Group]:
    """Measure the best row's groups, unless the record holds them. `loaded_spec` can score it again."""
    (best,) = best_rows(rows.values(), 1)
    number = next(number for number, row in rows.items() if row is best)
    record = run.record()
    asked = {"row": best.label, "fmr": fmr or DEFAULT_FMR, "columns": list(columns)}
    stored = record.get("groups") or {}
    if stored.get("asked") == asked and all(line["exact"] for line in stored["lines"]):
        return [Group(**line) for line in stored["lines"]]
    if not columns or not (found := run.load_row(number)) or not len(found[1].trial_scores):
        return []

    def rescore() -> tuple[RowScorer, Protocol] | None:
        spec = loaded_spec() if best.exact else None
        return (spec.scorer(number), spec.protocol) if spec else None

    pairs = record["genuine"], record["impostor"]
    groups = measure_groups(columns, fmr, found[1].trial_scores, run.trials(), pairs, rescore, progress)
    run.update(groups={"asked": asked, "lines": [*map(asdict, groups)]})
    return groups
