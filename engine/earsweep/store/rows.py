"""The lines of result tables, such as `results.csv`, and of calibrations. They need no NumPy."""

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
    fnmr_at_1e_6: float | None = None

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


@dataclass(frozen=True)
class Group:
    """A line of `groups.csv`: the pairs whose two images both have the value `group` in `column`.

    `fmr` and `fnmr` are at `threshold`, which all groups share. A rate is None with too few pairs for it.
    """

    column: str
    group: str
    genuine: int
    impostor: int
    eer: float | None
    fmr: float | None
    fnmr: float | None
    threshold: float | None
    auc: float | None = None
    eer_low: float | None = None
    eer_high: float | None = None
    auc_low: float | None = None
    auc_high: float | None = None
    exact: bool = True  # False if the pairs are those of the trial list, which is a sample
    false_matches: int | None = None  # at `threshold`
    false_non_matches: int | None = None


@dataclass(frozen=True)
class UercGroup:
    """UERC 2023's figures for the subjects of one gender and ethnicity, or of `all` and `all`."""

    gender: str
    ethnicity: str
    images: int
    subjects: int
    auc: float
    eer: float
    fnmr_at_1e_2: float
    rank1: float


@dataclass(frozen=True)
class SystemMetrics:
    """A line of `systems.csv`. A field is None where the system or the pairs do not give it."""

    system: str
    eer: float
    eer_low: float | None
    eer_high: float | None
    auc: float
    auc_low: float | None
    auc_high: float | None
    eer_nested: float | None  # of a system that was chosen on these pairs: its EER on other people
    fnmr_at_1e_2: float | None
    fnmr_at_1e_3: float | None
    fnmr_at_1e_4: float | None
    rank1: float | None
    rank5: float | None
    learnables: int | None
    values: int | None  # per template
    exact: bool
    source: str


@dataclass(frozen=True)
class Difference:
    """A line of `differences.csv`: a's EER minus b's, with its 95% interval. Too few people give None.

    If either was chosen on these pairs, it counts with its nested EER, and the other in the same folds.
    """

    a: str
    b: str
    difference: float
    low: float | None = None
    high: float | None = None
    p: float | None = None
    p_holm: float | None = None  # corrected for the number of comparisons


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
