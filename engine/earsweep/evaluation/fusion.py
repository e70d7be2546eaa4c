"""Search the combinations of score columns for the best linear fusion, on a trial list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from earsweep.core import tuning
from earsweep.core.batches import map_batches, split_rows
from earsweep.core.ops import choose_op
from earsweep.core.progress import Advance, ignore
from earsweep.evaluation.eer import sorted_eer
from earsweep.evaluation.logistic import RIDGE, fit_logistic
from earsweep_kernels.threads import in_threads

FITTED = 200  # combinations per round of logistic fits
TOP_ROWS = 10  # that many of the best are always logistic fits
FOLDS = 5
FLAT = 1e-5  # a column that spans less is rounding noise, and gets no weight


@dataclass(frozen=True)
class ScoreTable:
    """The standardised trial scores of many rows. Weights are for these, with the offset last."""

    genuine: Tensor  # [R, G] fp32
    impostor: Tensor  # [R, I]
    mean: np.ndarray  # [R]
    scale: np.ndarray  # [R]: standardised = (score - mean) * scale

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], genuine: np.ndarray, device: torch.device) -> "ScoreTable":
        mean = np.array([row.mean(dtype=float) for row in rows])
        scale = np.array([1 / row.std(dtype=float) if np.ptp(row) >= FLAT else 0.0 for row in rows])
        classes = [torch.empty(len(rows), int(chosen.sum())) for chosen in (genuine, ~genuine)]
        for number, row in enumerate(rows):
            standard = torch.from_numpy((row - mean[number]) * scale[number])
            classes[0][number], classes[1][number] = standard[genuine], standard[~genuine]
        return cls(classes[0].to(device), classes[1].to(device), mean, scale)

    def only(self, genuine: np.ndarray, impostor: np.ndarray) -> "ScoreTable":
        """Select the genuine and impostor trials that the two masks mark."""
        device = self.genuine.device
        a, b = (torch.as_tensor(np.flatnonzero(mask), device=device) for mask in (genuine, impostor))
        selected = self.genuine.index_select(1, a), self.impostor.index_select(1, b)
        return ScoreTable(*selected, self.mean, self.scale)

    def raw(self, combination: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Convert weights on standardised scores into weights on the raw scores."""
        scaled = weights[:-1] * self.scale[combination]
        return np.r_[scaled, weights[-1] - scaled @ self.mean[combination]]

    def fused(self, combination: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Fuse the trial scores into [G + I] log likelihood ratios."""
        scores = torch.cat([self.genuine[combination], self.impostor[combination]], 1).cpu().numpy()
        return weights[:-1] @ scores + weights[-1]

    @cached_property
    def _statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        """The gap between the classes' means, their midpoint, and the mean of their covariances."""
        means, within = [], self.genuine.new_zeros(len(self.mean), len(self.mean), dtype=torch.float64)
        for scores in (self.genuine, self.impostor):
            means.append(scores.mean(1).double())
            for part in scores.split(8192, 1):
                centred = part - means[-1][:, None]
                within.addmm_(centred, centred.T, alpha=0.5 / scores.shape[1])
        return means[0] - means[1], (means[0] + means[1]) / 2, within

    def _fisher(self, chosen: Tensor) -> Tensor:
        gap, middle, within = self._statistics
        ridge = RIDGE * torch.eye(chosen.shape[1], device=chosen.device)
        covariance = within[chosen[:, :, None], chosen[:, None, :]] + ridge
        weights = torch.linalg.solve(covariance, gap[chosen][..., None])[..., 0]
        return torch.cat([weights, -(weights * middle[chosen]).sum(1, keepdim=True)], 1)

    def _logistic(self, chosen: Tensor) -> np.ndarray:
        scores = torch.cat([self.genuine[chosen], self.impostor[chosen]], 2)
        return fit_logistic(scores, self.genuine.shape[1], self._fisher(chosen)).cpu().numpy()

    def _eer(self, chosen: Tensor, weights: Tensor) -> np.ndarray:
        factors = weights[:, :-1].float().contiguous()
        fuse = partial(embedding_bag, chosen, per_sample_weights=factors, mode="sum")
        fused = fuse(self.genuine), fuse(self.impostor)
        for scores in fused:
            choose_op("sort rows", chosen.device)(scores)
        return sorted_eer(*fused)

    def _batched(
        self, work: Callable[..., np.ndarray], *arrays: np.ndarray, cost: int, advance: Advance = ignore
    ) -> np.ndarray:
        """Run `work` on slices of the arrays. It needs `cost` values per trial and combination."""
        device = self.genuine.device
        trials = self.genuine.shape[1] + self.impostor.shape[1]
        step = max(1, min(4096, tuning.FUSION_SCORES(device) // (trials * cost)))

        def task(rows: range) -> np.ndarray:
            return work(*(torch.tensor(array[rows.start : rows.stop], device=device) for array in arrays))

        def batch(rows: range) -> np.ndarray:
            return np.concatenate(in_threads(task, split_rows(rows, step)))

        size = step * tuning.FUSION_TASKS(device)
        return np.concatenate(list(map_batches(batch, range(len(arrays[0])), size, advance)))

    def fisher(self, combinations: np.ndarray) -> np.ndarray:  # [C, K] -> [C, K + 1]
        """Compute each combination's weights by Fisher's linear discriminant."""
        chosen = torch.tensor(combinations, device=self.genuine.device)
        return torch.cat([self._fisher(part) for part in chosen.split(2**16)]).cpu().numpy()

    def logistic(self, combinations: np.ndarray) -> np.ndarray:
        """Fit each combination's weights by logistic regression."""
        return self._batched(self._logistic, combinations, cost=2 * (combinations.shape[1] + 1))

    def eer(self, combinations: np.ndarray, weights: np.ndarray, advance: Advance = ignore) -> np.ndarray:
        return self._batched(self._eer, combinations, weights, cost=1, advance=advance)

    def best_single(self, rows: np.ndarray) -> int:
        """Find which of these rows has the lowest EER on its own."""
        return int(rows[self.eer(rows[:, None], np.tile([1.0, 0.0], (len(rows), 1))).argmin()])


@dataclass(frozen=True)
class Ranking:
    """The weights and the EER of every combination that a search tried."""

    combinations: np.ndarray  # [C, K] rows
    weights: np.ndarray  # [C, K + 1]
    eer: np.ndarray  # [C]
    fitted: np.ndarray  # [C] bool: logistic weights, or else Fisher's

    @property
    def order(self) -> np.ndarray:
        """The combinations' indices by EER. A tie goes to a logistic fit, then to the earlier one."""
        return np.lexsort((~self.fitted, self.eer))


def search(columns: ScoreTable, combinations: np.ndarray, advance: Advance = ignore) -> Ranking:
    """Rank all combinations with Fisher weights, then fit the best until the top rows are all fitted."""
    weights = columns.fisher(combinations)
    eer = columns.eer(combinations, weights, advance)
    ranking = Ranking(combinations, weights, eer, np.zeros(len(combinations), bool))
    while not ranking.fitted[(order := ranking.order)[:TOP_ROWS]].all():
        chosen = order[~ranking.fitted[order]][:FITTED]
        weights[chosen] = columns.logistic(combinations[chosen])
        eer[chosen] = columns.eer(combinations[chosen], weights[chosen])
        ranking.fitted[chosen] = True
    return ranking


def person_folds(persons: np.ndarray, seed: int = 0) -> np.ndarray:
    """Assign each sample to a fold by its person. A fold has at least two people, so there may be fewer."""
    names, numbers = np.unique(persons, return_inverse=True)
    count = max(1, min(FOLDS, len(names) // 2))
    return np.random.RandomState(seed).permutation(len(names))[numbers] % count
