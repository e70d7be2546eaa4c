"""Compute a few of a row's scores again in float64, to catch a kernel that is wrong and says nothing."""

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device
from earsweep.data.pairs import Protocol, positions_of_pairs
from earsweep.data.trials import Trials
from earsweep.scoring.backend import Backend
from earsweep.scoring.comparator import Comparator
from earsweep.scoring.quantiser import Quantiser
from earsweep.scoring.templates import Templates

PAIRS = 8
# A score's error is relative to the sum of its terms' magnitudes, and a template's to its length.
# That is several times what fp16 and the tensor cores' rounding can reach, so it raises no false alarm.
MAX_ERROR = 2e-3


def spot_pairs(protocol: Protocol, trials: Trials) -> tuple[np.ndarray, np.ndarray]:
    """Pick evenly spaced trials, and return their numbers and their pairs as [K, 2] positions."""
    numbers = np.unique(np.linspace(0, len(trials.pairs) - 1, PAIRS).astype(int))
    return numbers, positions_of_pairs(protocol, trials.pairs[numbers])


class SpotCheck:
    """Collects one row's reference values on the device, so that the check adds no host wait."""

    def __init__(self, pairs: tuple[np.ndarray, np.ndarray], backend: Backend) -> None:
        self._numbers, self._positions = pairs
        self._backend = backend
        self._sums: list[dict[int, Tensor]] = [{} for _ in self._numbers]  # of a pair, by first column
        self._pack_error = torch.zeros(1, dtype=torch.float64, device=backend.device)

    def add_template(self, found: Tensor, expected: Tensor) -> None:
        """Compare one template from the pack kernel with the same template from plain torch."""
        error = (found - expected).norm() / expected.norm().clamp(min=1)
        self._pack_error = self._pack_error.maximum(error)

    def add_columns(self, templates: Templates, first: int, quantiser: Quantiser | None = None) -> None:
        """Sum the columns from `first` on in float64, for the pairs whose templates are both given."""
        rows = np.searchsorted(templates.positions, self._positions).clip(max=len(templates.positions) - 1)
        given = np.flatnonzero((templates.positions[rows] == self._positions).all(1))
        if not (terms := self._backend.terms) or not len(given):
            return
        sums = []
        for pair in rows[given].tolist():
            values = terms(*(templates.values[row].double() for row in pair))
            sums.append(torch.stack([values.sum(), values.abs_().sum()]))
        stacked = torch.stack(sums)
        if quantiser:  # its rounding is no fault, and its products have the mean's square among their terms
            stacked[:, 0] += quantiser.rounding(rows[given])
            stacked[:, 1].clamp_(min=quantiser.mean.double().square().sum())
        for index, own in zip(given, stacked, strict=True):
            self._sums[index][first] = own

    def errors(self, comparator: Comparator, trial_scores: Tensor) -> Tensor:
        """Return the largest relative errors of the pack and of the product, as a [2] tensor.

        A pair whose tile was not computed here has no sums or a NaN score, and is left out.
        """
        if not (known := [index for index, sums in enumerate(self._sums) if sums]):
            return torch.cat([self._pack_error, torch.zeros_like(self._pack_error)])
        totals = torch.stack([torch.stack([*self._sums[index].values()]).sum(0) for index in known])
        exact, scale = comparator.finish(totals).T
        found = trial_scores[to_device(self._numbers[known], trial_scores.device)]
        errors = ((found - exact).abs() / scale.clamp(min=1e-6)).nan_to_num_(0)
        return torch.cat([self._pack_error, errors.max()[None]])
