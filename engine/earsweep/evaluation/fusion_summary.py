"""Turn a fusion search into its metrics, `fusion.csv` and `weights.json`."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, fields

import numpy as np

from earsweep.evaluation.all_pairs import AllPairScores
from earsweep.evaluation.candidates import CandidatePool
from earsweep.evaluation.curve import cllr
from earsweep.evaluation.fusion import TOP_ROWS, Ranking, ScoreTable
from earsweep.evaluation.intervals import bootstrap, interval
from earsweep.evaluation.metrics import all_metrics
from earsweep.evaluation.nested import Choice, Folds
from earsweep.store.atomic import write_arrays, write_csv, write_json
from earsweep.store.folder import Record
from earsweep.store.rows import Fusion
from earsweep.store.summaries import FusionFolder

REFITTED = 20  # the best combinations get an `eer` with weights from other people


def _mean_eer(choices: Sequence[Choice]) -> float | None:
    return float(np.mean([choice.eer for choice in choices])) if choices else None


def summarise_fusion(
    pool: CandidatePool,
    columns: ScoreTable,
    folds: Folds,
    ranking: Ranking,
    winners: list[Choice],
    whole: AllPairScores | None,
    folder: FusionFolder,
) -> Record:
    """Write the fusion's tables and return its record.

    The top rows and the folds' winners are measured on all pairs if `whole` is given, and otherwise on the
    trial list.
    """
    combinations, weights = ranking.combinations, ranking.weights
    genuine = pool.trials.genuine
    top = ranking.order[:TOP_ROWS].tolist()
    on_trials = ranking.eer.copy()
    exact = np.full(len(combinations), len(genuine) == pool.pairs)
    measured = {index: whole.metrics(combinations[index], weights[index]) for index in top} if whole else {}
    for index, (curve, _) in measured.items():
        ranking.eer[index] = curve.eer
        exact[index] = True
    order = ranking.order
    best = min(top, key=lambda index: ranking.eer[index])

    refitted = sorted({*order[:REFITTED].tolist(), *top})
    held_out = dict(zip(refitted, folds.refit(combinations[refitted]), strict=True))
    if whole:
        winners = list(map(whole.measured, winners))
        held_out |= {index: list(map(whole.measured, held_out[index])) for index in top}

    learnables = pool.learnables(combinations)
    rows = []
    for index in order.tolist():
        label = pool.label(combinations[index])
        eers = float(ranking.eer[index]), _mean_eer(held_out.get(index, ()))  # in sample, and held out
        method = "logistic" if ranking.fitted[index] else "fisher"
        rows.append(Fusion(label, int(learnables[index]), *eers, bool(exact[index]), method))
    write_csv(folder.path / "fusion.csv", [entry.name for entry in fields(Fusion)], map(astuple, rows))

    fused = columns.fused(combinations[best], weights[best])
    curve, metrics = measured.get(best) or all_metrics(fused[genuine], [fused[~genuine]])
    searched = {"combinations": combinations, "eer": on_trials, "learnables": learnables}
    of_best = {"scores": fused, "genuine": genuine, "fmr": curve.fmr, "fnmr": curve.fnmr}
    write_arrays(folder.path / "search.npz", **searched, **of_best)
    *factors, offset = columns.raw(combinations[best], weights[best]).tolist()
    parts = [pool.candidates[index] for index in combinations[best]]
    terms = [
        {"run": folder.relative(one.run.path), "number": one.number, "row": one.row.label, "weight": factor}
        for one, factor in zip(parts, factors, strict=True)
    ]
    header = {"format": "earsweep fusion weights", "format_version": 1}
    write_json(folder.path / "weights.json", header | {"offset": offset, "rows": terms})
    return {
        **_nested(pool, columns, folds, winners),
        "eer_in_sample": curve.eer,
        "exact": bool(exact[best]),
        "best": {"layers": pool.label(combinations[best]), "rows": combinations[best].tolist()}
        | {"learnables": int(learnables[best]), "weights": factors, "offset": offset}
        | {"cllr": cllr(fused[genuine], fused[~genuine]), **metrics},
        "top": [asdict(row) for row in rows[:REFITTED]],
        "combinations": len(combinations),
        "candidates": [asdict(candidate.row) for candidate in pool.candidates],
        "trials": len(genuine),
        **{name: pool.record[name] for name in ("images", "subjects", "genuine", "impostor")},
    }


def _nested(pool: CandidatePool, columns: ScoreTable, folds: Folds, winners: list[Choice]) -> Record:
    """Average the held-out metrics of the folds' winners, and give the EER a confidence interval."""
    record: Record = {
        "eer_nested": _mean_eer(winners),
        "eer_nested_interval": None,
        "cllr_nested": None,
        "folds": [{"layers": pool.label(choice.combination), "eer": choice.eer} for choice in winners],
    }
    if winners:
        people, genuine = pool.trials.people, pool.trials.genuine
        parts = [(folds.within == w.fold, columns.fused(w.combination, w.weights)) for w in winners]
        costs = [cllr(scores[mask & genuine], scores[mask & ~genuine]) for mask, scores in parts]
        record["cllr_nested"] = float(np.mean(costs))
        resamplers = [bootstrap(people[mask], genuine[mask]) for mask, _ in parts]
        if all(resamplers):
            deltas = [each(s[mask]).eer for each, (mask, s) in zip(resamplers, parts, strict=True) if each]
            record["eer_nested_interval"] = interval(record["eer_nested"], np.mean(deltas, axis=0))
    return record
