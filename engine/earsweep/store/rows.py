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
    auc: float  # the area under the ROC
    genuine: int  # the number of genuine pairs
    impostor: int  # the number of impostor pairs
    depth: int  # the layer's position in execution order
    kind: str  # the layer's module class, or its operation
    learnables: int  # the parameters that are needed to compute the layer
    values: int  # the length of a template
    flat: bool  # the scores differ by no more than rounding, so the metrics mean nothing
    random_weights: bool  # whether the model ran on seeded random weights
    align: str  # how the images were aligned, as `--align` names it
    orient: str  # how they were mirrored, as `--orient` names it
    centre: bool  # the templates were centred on the mean of these same images
    exact: bool = True  # whether `genuine` and `impostor` are all the protocol's pairs, or a sample
    eer_rocch: float | None = None  # the EER of the ROC's convex hull
    min_cllr: float | None = None  # the Cllr in bits, after the best monotonic calibration
    d_prime: float | None = None  # the distance between the two classes' mean scores, in deviations
    fnmr_at_1e_2: float | None = None  # the FNMR at an FMR of 1%
    fnmr_at_1e_3: float | None = None  # the FNMR at an FMR of 0.1%
    fnmr_at_1e_4: float | None = None  # the FNMR at an FMR of 0.01%
    fnmr_at_1e_5: float | None = None  # the FNMR at an FMR of 0.001%
    rank1: float | None = None  # the share of images whose own subject ranks first
    rank5: float | None = None  # the share whose own subject is among the first five
    fnmr_at_1e_6: float | None = None  # the FNMR at an FMR of 0.0001%

    @property
    def label(self) -> str:
        return f"{self.model}:{self.layer}:{self.norm}"


def best_rows(rows: Iterable[Row], count: int) -> list[Row]:
    """Return the top rows by EER, then AUC, then depth. Flat rows follow the rest, and estimates are last."""
    return sorted(rows, key=lambda row: (not row.exact, row.flat, row.eer, -row.auc, row.depth))[:count]


@dataclass(frozen=True)
class Fusion:
    """A line of `fusion.csv`."""

    layers: str  # the fused rows, each as MODEL:LAYER:NORM, joined by +
    learnables: int  # the parameters that are needed to compute them
    eer_in_sample: float  # with weights fitted on the same pairs, and so optimistic
    eer: float | None  # with weights fitted on other people
    exact: bool  # False if the EERs come from a sample of the pairs
    fit: str  # how the weights were found: logistic (regression) or fisher (discriminant)


@dataclass(frozen=True)
class Group:
    """A line of `groups.csv`: the pairs whose two images both have the value `group` in `column`.

    `fmr` and `fnmr` are at `threshold`, which all groups share. A rate is None with too few pairs for it.
    """

    column: str
    group: str
    genuine: int  # the number of genuine pairs
    impostor: int  # the number of impostor pairs
    eer: float | None
    fmr: float | None
    fnmr: float | None
    threshold: float | None
    auc: float | None = None  # the area under the ROC
    eer_low: float | None = None  # the lower end of the EER's 95% interval, from resampling people
    eer_high: float | None = None  # its upper end
    auc_low: float | None = None  # the lower end of the AUC's interval
    auc_high: float | None = None  # its upper end
    exact: bool = True  # False if the pairs are those of the trial list, which is a sample
    false_matches: int | None = None  # at `threshold`
    false_non_matches: int | None = None  # at the same threshold


@dataclass(frozen=True)
class UercGroup:
    """UERC 2023's figures for the subjects of one gender and ethnicity, or of `all` and `all`."""

    gender: str
    ethnicity: str
    images: int
    subjects: int
    auc: float  # the area under the ROC
    eer: float
    fnmr_at_1e_2: float  # the FNMR at an FMR of 1%
    rank1: float  # the share of images whose own subject ranks first


@dataclass(frozen=True)
class SystemMetrics:
    """A line of `systems.csv`. A field is None where the system or the pairs do not give it."""

    system: str  # its name
    eer: float
    eer_low: float | None  # the lower end of the EER's 95% interval, from resampling people
    eer_high: float | None  # its upper end
    auc: float  # the area under the ROC
    auc_low: float | None  # the lower end of the AUC's interval
    auc_high: float | None  # its upper end
    eer_nested: float | None  # of a system that was chosen on these pairs: its EER on other people
    fnmr_at_1e_2: float | None  # the FNMR at an FMR of 1%
    fnmr_at_1e_3: float | None  # the FNMR at an FMR of 0.1%
    fnmr_at_1e_4: float | None  # the FNMR at an FMR of 0.01%
    rank1: float | None  # the share of images whose own subject ranks first
    rank5: float | None  # the share whose own subject is among the first five
    learnables: int | None  # the parameters that are needed to compute it
    values: int | None  # the length of a template
    exact: bool  # False if the metrics come from a sample of the pairs
    source: str  # its row, its fused rows or its template file


@dataclass(frozen=True)
class Difference:
    """A line of `differences.csv`: a's EER minus b's, with its 95% interval. Too few people give None.

    If either was chosen on these pairs, it counts with its nested EER, and the other in the same folds.
    """

    a: str  # a system's name
    b: str  # the other's
    difference: float
    low: float | None = None  # the lower end of the interval
    high: float | None = None  # its upper end
    p: float | None = None  # the two-sided p-value of the paired test
    p_holm: float | None = None  # the same after Holm's correction for the number of comparisons


class Skipped(NamedTuple):
    """A file that could not be used, and why."""

    path: str
    reason: str


@dataclass(frozen=True)
class Threshold:
    """The lowest score that keeps to an error rate. `low` and `high` bound its 95% interval over people."""

    rate: float  # an FMR or an FPIR
    threshold: float
    low: float
    high: float
    fnmr: float | None = None  # of single comparisons at this threshold


@dataclass(frozen=True)
class BenchLine:
    """One combination of settings: a line of `bench.csv`. One that did not run has no figures."""

    model: str  # or the encoder's folder
    size: int | str  # in pixels: one side, or HxW
    batch: int
    precision: str
    decoder: str
    images_per_second: float | None = None  # from files to a written template file: the repeats' median
    spread: float | None = None  # the repeats' standard deviation, as a fraction of that
    bottleneck: str | None = None  # `read`, `decode`, `network` or `write`
    network_images_per_second: float | None = None  # on pixels that are already on the device
    plain_images_per_second: float | None = None  # of the unchanged model behind a `DataLoader`
    latency_ms_p50: float | None = None  # of one batch, from pixels on the device to templates on the host
    latency_ms_p99: float | None = None  # of fewer than 100 batches, it is the slowest
    peak_memory: int | None = None  # the bytes that it takes on the device, with the weights
    cosine: float | None = None  # the least between its templates and fp32's
    status: str = "ok"  # or `out of memory`, `unavailable` or `not finite`
    note: str = ""  # why it did not run, or what to know about it
    read_ms: float | None = None  # how long each stage is busy per image; the stages overlap
    decode_ms: float | None = None
    network_ms: float | None = None
    write_ms: float | None = None
    images: int = 0  # in each repeat
    repeats: int = 0
    latency_batches: int = 0  # that the percentiles rest on
    ratio: float | None = None  # with `against`: this rate over the earlier one
    noise: float | None = None  # the fraction by which the two may differ by chance
    beyond_noise: bool | None = None  # whether they differ by more

    @property
    def settings(self) -> tuple[str, int | str, int, str, str]:
        return self.model, self.size, self.batch, self.precision, self.decoder

    @property
    def label(self) -> str:
        return f"batch {self.batch}, {self.precision}, {self.decoder}"
