"""Templates on the device, and the inner products of some of their rows with others."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.ops import choose_op
from earsweep.scoring.backend import Backend
from earsweep.scoring.grid import aligned
from earsweep_kernels.product import sums_dtype

Rows = slice | Tensor  # consecutive rows, or the indices of rows to gather


@dataclass(frozen=True)
class Templates:
    """A range of columns of the templates of the samples at `positions`."""

    values: Tensor  # [len(positions), columns]; codes have `ALIGN` spare rows
    positions: np.ndarray  # ascending
    lengths: Tensor | None = None  # [len(positions), slices], if the next layer is derived from these
    factors: Tensor | None = None  # [len(positions), 2], if the values are codes: see `Quantiser`

    def rows(self, span: range) -> slice:
        start = int(np.searchsorted(self.positions, span.start))
        return slice(start, start + len(span))

    def product(self, rows: Rows, columns: Rows, out: Tensor, add: bool, backend: Backend) -> None:
        """Write the inner products of two sets of rows to `out`, or add them to it."""
        if self.factors is None:
            return self._multiply(rows, columns, out, add, backend)
        # cuBLAS multiplies int8 only for a multiple of 4 columns, so a few more are computed and ignored.
        height, width = out.shape
        sums = out.new_empty(height, aligned(width), dtype=sums_dtype(self.values.dtype))
        if isinstance(columns, slice):
            more: Rows = slice(columns.start, columns.start + aligned(width))
        else:
            more = torch.nn.functional.pad(columns, (0, aligned(width) - width))
        self._multiply(rows, more, sums, False, backend)
        factors = _take(self.factors, rows), _take(self.factors, columns)
        choose_op("rescale", backend.device)(sums[:, :width], *factors, out, add)

    def _multiply(self, rows: Rows, columns: Rows, out: Tensor, add: bool, backend: Backend) -> None:
        if isinstance(rows, slice) and isinstance(columns, slice):
            return backend.product(self.values[rows], self.values[columns], out, add)
        for number, part in enumerate(self.values.split(tuning.PATCH_VALUES, 1)):
            backend.interleaved_product(_take(part, rows), _take(part, columns), out, add or number > 0)


def _take(values: Tensor, rows: Rows) -> Tensor:
    return values[rows] if isinstance(rows, slice) else values.index_select(0, rows)
