"""The whole search of `fuse`, from a pool of rows to its metrics, `fusion.csv` and `weights.json`."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict

import numpy as np
import torch

from earsweep.core.progress import Progress
from earsweep.data.pairs import Protocol
from earsweep.evaluation.all_pairs import AllPairScores
from earsweep.evaluation.candidates import CandidatePool
from earsweep.evaluation.curve import cllr
from earsweep.evaluation.fold_bootstrap import FoldBootstrap
from earsweep.evaluation.fusion import TOP_ROWS, ScoreTable
from earsweep.evaluation.intervals import interval, paired_test
from earsweep.evaluation.metrics import all_metrics
from earsweep.evaluation.nested import Choice, Folds, SearchSpace, fold_leaders, mean_eer, measure_leaders
from earsweep.store.atomic import write_arrays
from earsweep.store.folder import Record
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import Fusion
from earsweep.store.summaries import FusionFolder, WeightedRow

log = logging.getLogger(__name__)

REFITTED = 20  # the best combinations get an `eer` with weights from other people

# Scores some candidates on all pairs, or gives None if it cannot.
Rescore = Callable[[list[int]], tuple[Protocol, Mapping[int, np.ndarray]] | None]


class FusionSearch:
    """Ranks the combinations on the trial list, and repeats that choice for each fold of people."""

    def __init__(
        self, pool: CandidatePool, space: SearchSpace, device: torch.device, progress: Progress
    ) -> None:
        self._pool = pool
        folds, genuine = pool.folds[pool.trials.pairs], pool.trials.genuine
        self._columns = ScoreTable.of([each.scores for each in pool.candidates], genuine, device)
        self._folds = Folds(self._columns, folds, genuine)
        with progress.task("Fusing", len(space.combinations) * (1 + len(self._folds.masks))) as advance:
            self._ranking = space.search(self._columns, advance)
            self._winners = self._folds.choose(space, advance)
        leaders = fold_leaders(pool.singles(), folds, genuine, pool.allowed)
        self._singles = measure_leaders(leaders, folds, genuine)
        if not self._winners:
            log.warning("There are too few people for folds, so only the in-sample EER is given.")

    def _all_pairs(self, top: list[int], rescore: Rescore | None) -> AllPairScores | None:
        if not rescore or len(self._pool.trials.pairs) >= self._pool.pairs:
            return None
        chosen = [choice.combination for choice in (*self._winners, *self._singles)]
        rescored = rescore(np.unique(np.concatenate([*self._ranking.combinations[top], *chosen])).tolist())
        return AllPairScores(*rescored, self._columns, self._pool.folds) if rescored else None

    def save(self, folder: FusionFolder, rescore: Rescore | None) -> Record:
        """Write the fusion's tables and return its record.

        If the trial list is a sample, `rescore` lets the top rows and the folds' choices be measured exactly.
        """
        pool, columns, ranking = self._pool, self._columns, self._ranking
        combinations, weights, genuine = ranking.combinations, ranking.weights, pool.trials.genuine
        top = ranking.order[:TOP_ROWS].tolist()
        rescored = self._all_pairs(top, rescore)
        on_trials = ranking.eer.copy()
        exact = np.full(len(combinations), len(genuine) == pool.pairs)
        measured = {at: rescored.metrics(combinations[at], weights[at]) for at in top} if rescored else {}
        for index, (curve, _) in measured.items():
            ranking.eer[index] = curve.eer
            exact[index] = True
        order = ranking.order
        best = min(top, key=lambda index: ranking.eer[index])

        refitted = sorted({*order[:REFITTED].tolist(), *top})
        held_out = dict(zip(refitted, self._folds.refit(combinations[refitted]), strict=True))
        winners, singles = self._winners, self._singles
        if rescored:
            winners, singles = (list(map(rescored.measured, choices)) for choices in (winners, singles))
            held_out |= {index: list(map(rescored.measured, held_out[index])) for index in top}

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
        parts = zip((pool.candidates[index] for index in combinations[best]), factors, strict=True)
        terms = [WeightedRow(one.run.path, one.number, one.row.label, factor) for one, factor in parts]
        folder.save_weights(terms, offset)
        return {
            **self._nested(winners, singles),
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

    def _nested(self, winners: list[Choice], singles: list[Choice]) -> Record:
        """Average the held-out metrics of the folds' winners, and test their gain over the single rows."""
        pool, masks, genuine = self._pool, self._folds.masks, self._pool.trials.genuine
        fused = [self._columns.fused(choice.combination, choice.weights) for choice in winners]
        by_fold = zip(fused, (held_out for _, held_out in masks.values()), strict=True)
        costs = [cllr(scores[own & genuine], scores[own & ~genuine]) for scores, own in by_fold]
        record: Record = {
            "eer_nested": mean_eer(winners),
            "eer_nested_interval": None,
            "eer_nested_single": mean_eer(singles),
            "nested_gain": None,
            "cllr_nested": float(np.mean(costs)) if winners else None,
            "folds": [{"layers": pool.label(choice.combination), "eer": choice.eer} for choice in winners],
        }
        for line, single in zip(record["folds"], singles, strict=False):
            line |= {"single": pool.label(single.combination), "single_eer": single.eer}
        if winners and (resampler := FoldBootstrap(masks, pool.trials.people, genuine)).has_enough_people:
            of_fusion = resampler(fused).deltas
            record["eer_nested_interval"] = interval(record["eer_nested"], of_fusion)
            if singles:
                of_single = resampler(pool.candidates[each.combination[0]].scores for each in singles).deltas
                gain = record["eer_nested_single"] - record["eer_nested"]
                record["nested_gain"] = paired_test(gain, of_single - of_fusion)
        return record
