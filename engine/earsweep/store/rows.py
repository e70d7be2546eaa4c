"""The lines of `results.csv`, `fusion.csv`, `skipped.csv` and calibrations. They need no NumPy."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Row:
    """The metrics of one layer under one norm: a line of `results.csv`."""

    model: str
    layer: str
    norm: str
    eer: float
    auc: float
    genuine: int
    impostor: int
    depth: int
    kind: str
    learnables: int
    values: int  # per template
    flat: bool  # the scores differ by no more than rounding, so the metrics mean nothing
    random_weights: bool
    align: str
    orient: str
    centre: bool  # the templates were centred on the mean of these same images
    exact: bool = True  # whether `genuine` and `impostor` are all the protocol's pairs, or a sample
    eer_rocch: float | None = None
    min_cllr: float | None = None
    d_prime: float | None = None
    fnmr_at_1e_2: float | None = None
    fnmr_at_1e_3: float | None = None
    fnmr_at_1e_4: float | None = None
    fnmr_at_1e_5: float | None = None
    rank1: float | None = None
    rank5: float | None = None

    @property
    def label(self) -> str:
        return f"{self.model}:{self.layer}:{self.norm}"


def best_rows(rows: Iterable[Row], count: int) -> list[Row]:
    """Return the top rows by EER, then AUC, then depth. Flat rows follow the rest, and estimates are last."""
    return sorted(rows, key=lambda row: (not row.exact, row.flat, row.eer, -row.auc, row.depth))[:count]


@dataclass(frozen=True)
class Fusion:
    """A line of `fusion.csv`."""

    layers: str
    learnables: int
    eer_in_sample: float
    eer: float | None  # with weights fitted on other people
    exact: bool
    fit: str  # logistic or fisher


class Skipped(NamedTuple):
    """A file that could not be used, and why."""

    path: str
    reason: str


@dataclass(frozen=True)
class Threshold:
    """The lowest score that keeps to an error rate. `low` and `high` bound its 95% interval over people."""

    rate: float
    threshold: float
    low: float
    high: float
    fnmr: float | None = None  # of single comparisons at this threshold
