"""Turn a fusion search into its metrics, `fusion.csv` and `weights.json`."""

from dataclasses import asdict

import numpy as np

from earsweep.evaluation.all_pairs import AllPairScores
from earsweep.evaluation.candidates import CandidatePool
from earsweep.evaluation.curve import cllr
from earsweep.evaluation.fold_bootstrap import FoldBootstrap
from earsweep.evaluation.fusion import TOP_ROWS, Ranking, ScoreTable
from earsweep.evaluation.intervals import interval, paired_test
from earsweep.evaluation.metrics import all_metrics
from earsweep.evaluation.nested import Choice, Folds, mean_eer
from earsweep.store.atomic import write_arrays
from earsweep.store.folder import Record
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import Fusion
from earsweep.store.summaries import FusionFolder, WeightedRow

REFITTED = 20  # the best combinations get an `eer` with weights from other people


def summarise_fusion(
    pool: CandidatePool,
    columns: ScoreTable,
    folds: Folds,
    ranking: Ranking,
    winners: list[Choice],
    singles: list[Choice],
    whole: AllPairScores | None,
    folder: FusionFolder,
) -> Record:
    """Write the fusion's tables and return its record.

    The top rows and the folds' `winners` and `singles` are measured on all pairs if `whole` is given, and
    otherwise on the trial list.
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
        winners, singles = (list(map(whole.measured, choices)) for choices in (winners, singles))
        held_out |= {index: list(map(whole.measured, held_out[index])) for index in top}

    learnables = pool.learnables(combinations)
    rows = []
    for index in order.tolist():
        label = pool.label(combinations[index])
        eers = float(ranking.eer[index]), mean_eer(held_out.get(index, ()))  # in sample, and held out
        method = "logistic" if ranking.fitted[index] else "fisher"
        rows.append(Fusion(label, int(learnables[index]), *eers, bool(exact[index]), method))
    folder.save_lines("fusion", Fusion, rows)

    fused = columns.fused(combinations[best], weights[best])
    curve, metrics = measured.get(best) or all_metrics(fused[genuine], [fused[~genuine]])
    searched = {"combinations": combinations, "eer": on_trials, "learnables": learnables}
    of_best = {"scores": fused, "genuine": genuine, "fmr": curve.fmr, "fnmr": curve.fnmr}
    write_arrays(folder.path / "search.npz", **searched, **of_best)
    *factors, offset = columns.raw(combinations[best], weights[best]).tolist()
    parts = [pool.candidates[index] for index in combinations[best]]
    terms = zip(parts, factors, strict=True)
    folder.save_weights([WeightedRow(a.run.path, a.number, a.row.label, w) for a, w in terms], offset)
    return {
        **_nested(pool, columns, folds, winners, singles),
        "eer_in_sample": curve.eer,
        "exact": bool(exact[best]),
        "best": {"layers": pool.label(combinations[best]), "rows": combinations[best].tolist()}
        | {"learnables": int(learnables[best]), "weights": factors, "offset": offset}
        | {"cllr": cllr(fused[genuine], fused[~genuine]), **metrics},
        "top": [asdict(row) for row in rows[:REFITTED]],
        "combinations": len(combinations),
        "candidates": [asdict(candidate.row) for candidate in pool.candidates],
        "trials": len(genuine),
        "training": asdict(TrainingOverlap.of(run.record() for run in pool.runs)),
        **{name: pool.record[name] for name in ("images", "subjects", "genuine", "impostor")},
    }


def _nested(
    pool: CandidatePool, columns: ScoreTable, folds: Folds, winners: list[Choice], singles: list[Choice]
) -> Record:
    """Average the held-out metrics of the folds' winners, and test their gain over the best single rows."""
    record: Record = {
        "eer_nested": mean_eer(winners),
        "eer_nested_interval": None,
        "eer_nested_single": mean_eer(singles),
        "nested_gain": None,
        "cllr_nested": None,
        "folds": [{"layers": pool.label(choice.combination), "eer": choice.eer} for choice in winners],
    }
    for line, single in zip(record["folds"], singles, strict=False):
        line |= {"single": pool.label(single.combination), "single_eer": single.eer}
    if not winners:
        return record
    people, genuine = pool.trials.people, pool.trials.genuine
    masks = [folds.masks[choice.fold][1] for choice in winners]
    fused = [columns.fused(choice.combination, choice.weights) for choice in winners]
    costs = [
        cllr(each[mask & genuine], each[mask & ~genuine]) for mask, each in zip(masks, fused, strict=True)
    ]
    record["cllr_nested"] = float(np.mean(costs))
    resampler = FoldBootstrap(folds.masks, people, genuine)
    if resampler.has_enough_people:
        of_fusion = resampler(fused).deltas
        record["eer_nested_interval"] = interval(record["eer_nested"], of_fusion)
        if singles:
            of_single = resampler(pool.candidates[choice.combination[0]].scores for choice in singles).deltas
            gain = record["eer_nested_single"] - record["eer_nested"]
            record["nested_gain"] = paired_test(gain, of_single - of_fusion)
    return record
