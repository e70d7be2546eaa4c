"""The rows of several runs as one pool of candidates for fusion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import inf, prod
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.norms import NORMS
from earsweep.data.protocols import protocol_text
from earsweep.evaluation.fusion import FOLDS, person_folds
from earsweep.evaluation.nested import SearchSpace
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import Record
from earsweep.store.rows import Row
from earsweep.store.run import RunFolder, TrialTable
from earsweep.store.screening import fold_finalists

MAX_COMBINATIONS = 2_000_000


@dataclass(frozen=True)
class Candidate:
    """One row of a run that may take part in a fusion."""

    run: RunFolder
    number: int  # of the row in its run
    row: Row
    scores: np.ndarray  # on the trial list
    network: str  # rows that share it share their learnables
    allowed: np.ndarray  # [FOLDS + 1] bool: whether `--screen` left it to each fold, and to the whole set


def _difference(ours: TrialTable, theirs: TrialTable) -> str | None:
    """Describe how two runs' samples or trial lists differ, or return None if they agree."""
    a, b = (table.columns["path"].tolist() for table in (ours, theirs))
    if a != b:
        odd = sorted(set(a) ^ set(b))
        detail = f"only one has {odd[0]}" if odd else "their order differs"
        return f"{len(a):,} and {len(b):,} samples; {detail}"
    for name in ("subject", "person"):
        for row in np.flatnonzero(ours.columns[name] != theirs.columns[name])[:1]:
            return f"the {name} of {a[row]} is {ours.columns[name][row]} and {theirs.columns[name][row]}"
    if not np.array_equal(ours.pairs, theirs.pairs):
        return f"the trial lists differ, with {len(ours.pairs):,} and {len(theirs.pairs):,} pairs"
    return None


class CandidatePool:
    """The rows of all runs to fuse, in one group per run. The runs must share their trial list."""

    def __init__(
        self,
        runs: Sequence[Path],
        joining: Sequence[Path],  # the best row of each of these runs joins every combination
        norms: Sequence[str] | None,
        max_learnables: int | None,  # of a combination
        run_limits: Sequence[int] = (),  # the most learnables of a row, for each of the first runs
    ) -> None:
        self._searched = len(runs)
        self._max_learnables = max_learnables
        self.candidates: list[Candidate] = []
        self.runs = [RunFolder(path) for path in (*runs, *joining)]
        self.record = self.runs[0].record()  # its counts of images and pairs hold for all runs
        self.pairs = self.record["genuine"] + self.record["impostor"]
        self.trials = self.runs[0].trials()
        for run in self.runs[1:]:
            if difference := _difference(self.trials, run.trials()):
                identities = [each.identity() for each in (self.runs[0], run)]
                protocols = [protocol_text(each.protocol, each.same, each.different) for each in identities]
                note = f" (protocols {' and '.join(protocols)})" if protocols[0] != protocols[1] else ""
                raise EarsweepError(
                    f"{self.runs[0].path} and {run.path} cannot be fused: {difference}{note}. "
                    "Sweep both over the same DATA, with the same filters and --protocol."
                )
        self.folds = person_folds(self.trials.columns["person"])
        self._by_run = [self._add(run, norms, limit) for run, limit in zip_longest(self.runs, run_limits)]
        self.allowed = np.stack([candidate.allowed for candidate in self.candidates], 1)
        self._learnables = np.array([candidate.row.learnables for candidate in self.candidates])
        _, self._networks = np.unique([each.network for each in self.candidates], return_inverse=True)

    def _add(self, run: RunFolder, norms: Sequence[str] | None, limit: int | None) -> np.ndarray:
        """Add a run's rows with the chosen norms and at most `limit` learnables. Returns their indices."""
        first = len(self.candidates)
        identity = run.identity()
        saved = run.all_rows()
        screened = fold_finalists(run, self.folds)
        extra = screened.extra if screened else {}
        for number, (row, stored) in enumerate(saved):
            wanted = row.norm not in NORMS or row.norm in (norms or NORMS)
            scores = extra.get(number, stored.trial_scores)
            if wanted and (limit is None or row.learnables <= limit) and len(scores):
                in_folds = screened.allowed[:, number] if screened else np.ones(FOLDS, bool)
                allowed = np.append(in_folds, len(stored.trial_scores) > 0)
                network = identity.weights_fingerprint or row.model
                self.candidates.append(Candidate(run, number, row, scores, network, allowed))
        if first == len(self.candidates):
            if limit is not None:
                raise EarsweepError(
                    f"{run.path}: has no row of at most {limit:,} learnables. Leave out --shallow."
                )
            known = ", ".join(identity.norms)
            raise EarsweepError(f"{run.path}: has no row with those --norms; it has {known}.")
        return np.arange(first, len(self.candidates))

    def _groups(self, fold: int) -> list[np.ndarray]:
        """List each run's rows that a fold may be given. `FOLDS` stands for the whole set."""
        return [rows[self.allowed[fold, rows]] for rows in self._by_run]

    def identity(self) -> Record:
        """Return what a fusion of these rows depends on."""
        return {
            "scores_fingerprint": fingerprint(candidate.scores for candidate in self.candidates),
            "people_fingerprint": fingerprint([self.trials.people]),
            "rows_per_run": [len(rows) for rows in self._groups(FOLDS)],
            "joining": len(self.runs) - self._searched,
        }

    def learnables(self, combinations: np.ndarray) -> np.ndarray:
        """Count each combination's parameters. Two layers of one network cost as much as the deeper."""
        counts, networks = self._learnables[combinations], self._networks[combinations]
        return np.sum([(counts * (networks == each)).max(1) for each in np.unique(self._networks)], axis=0)

    def singles(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the rows that could stand in a fusion's place, with their scores."""
        for index, candidate in enumerate(self.candidates):
            if not candidate.row.flat and candidate.row.learnables <= (self._max_learnables or inf):
                yield index, candidate.scores

    def label(self, combination: Sequence[int] | np.ndarray) -> str:
        return "+".join(self.candidates[index].row.label for index in combination)

    def space(self, join_last: bool) -> SearchSpace:
        """List the combinations to try: one row from each run, or any two rows of a single run."""
        differing = (self.allowed != self.allowed[FOLDS]).any(1)
        by_fold = {fold: self._space(fold, join_last) for fold in np.flatnonzero(differing).tolist()}
        return replace(self._space(FOLDS, join_last), by_fold=by_fold)

    def _space(self, fold: int, join_last: bool) -> SearchSpace:
        by_run = self._groups(fold)
        groups, joining = by_run[: self._searched], by_run[self._searched :]
        sizes = list(map(len, groups))
        count = prod(sizes) if len(sizes) > 1 else sizes[0] * (sizes[0] - 1) // 2
        if count > MAX_COMBINATIONS:
            raise EarsweepError(
                f"These runs give {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}. "
                "Use --norms, or give some of the runs to --with."
            )
        if len(groups) == 1 and sizes[0] > 1:
            combinations = groups[0][np.stack(np.triu_indices(sizes[0], 1), 1)]
        else:
            combinations = np.stack(np.meshgrid(*groups, indexing="ij"), -1).reshape(-1, len(groups))
        if combinations.shape[1] + len(joining) < 2:
            raise EarsweepError(f"{self.runs[0].path}: has one row, so there is nothing to fuse. Add a run.")
        if (limit := self._max_learnables) is not None:
            # Which row joins depends on the fold, so each group counts with its largest.
            largest = np.array([rows[self._learnables[rows].argmax()] for rows in joining], np.int64)
            learnables = self.learnables(np.hstack([combinations, np.tile(largest, (len(combinations), 1))]))
            if (smallest := learnables.min()) > limit:
                raise EarsweepError(f"--max-learnables {limit}: the smallest combination has {smallest:,}.")
            combinations = combinations[learnables <= limit]
        return SearchSpace(combinations, joining, join_last)
