"""What the commands return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from earsweep.core.size import Size
from earsweep.store.overlap import TrainingOverlap as TrainingOverlap
from earsweep.store.rows import Difference as Difference
from earsweep.store.rows import Fusion as Fusion
from earsweep.store.rows import Group as Group
from earsweep.store.rows import Row as Row
from earsweep.store.rows import Skipped as Skipped
from earsweep.store.rows import SystemMetrics as SystemMetrics
from earsweep.store.rows import Threshold as Threshold
from earsweep.store.rows import UercGroup as UercGroup


@dataclass(frozen=True)
class SweepResult:
    """The result of `sweep` and `demo`, with one row of metrics for each layer and norm.

    `rows_reused` counts the rows that an earlier run had finished. `seconds` gives the time of each stage,
    and the `total`. `eer_nested` is that of the best row, when it is chosen on other people than it is
    measured on. `groups` holds the lines of `groups.csv`.
    """

    out: Path
    rows: list[Row]  # in execution order, as in results.csv
    rows_reused: int
    images: int
    skipped: list[Skipped]
    seconds: dict[str, float]
    eer_nested: float | None = None
    groups: list[Group] = field(default_factory=list)
    training: TrainingOverlap = field(default_factory=TrainingOverlap)


@dataclass(frozen=True)
class ExtractResult:
    """The result of `extract`.

    `images_reused` counts the images that an earlier run had stored. `bytes` is the size of all activations.
    """

    out: Path
    layers: list[str]
    images: int
    images_reused: int
    skipped: list[Skipped]
    bytes: int
    seconds: dict[str, float]


@dataclass(frozen=True)
class PictureResult:
    """The result of `segment` and `warp`, which write one picture per image.

    `kind` says in words what the pictures are. `fallbacks` lists the images whose mask or map needed a
    substitute or a repair.
    """

    out: Path
    kind: str
    images: int
    images_reused: int
    skipped: list[Skipped]
    fallbacks: list[tuple[str, str]]  # path, reason
    seconds: dict[str, float]
    held_out_hull_iou: float | None = None  # of a distilled network against its teacher


@dataclass(frozen=True)
class Estimate:
    """The result of `--dry-run`. It assumes that every listed image is usable.

    `passes` counts the passes through the network, and `split_rows` the rows that are too wide to score in
    one piece. `batch` is in images. Memory and disk space are in bytes.
    """

    images: int
    layers: int
    rows: int  # still to compute
    pairs: int
    passes: int
    split_rows: int
    batch: int
    memory_budget: int
    memory_peak: int  # of what the budget covers: activations and scores
    memory_pixels: int
    memory_total: int  # the peak on the compute device, with everything
    disk: int
    seconds: dict[str, float]


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. `genuine` and `impostor` count the protocol's pairs."""

    layout: str
    images: int
    subjects: int
    genuine: int
    impostor: int
    skipped: list[Skipped]
    duplicates: list[list[str]]  # groups of paths whose images have the same pixels
    duplicates_across: list[list[str]]  # those of them that span several subjects
    columns: list[str]
    images_per_subject: dict[str, int]  # the keys are least, median and most, as for the next two
    width: dict[str, int]
    height: dict[str, int]
    sheet: Path | None
    two_sided_subjects: int = 0  # subjects that have both left and right images


@dataclass(frozen=True)
class LayerInfo:
    """One layer, as `layers` lists it.

    `shape` is that of one image's activations. `learnables` counts the parameters needed to compute the
    layer, and `depth` is its position in execution order.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    learnables: int
    channels: int
    depth: int


@dataclass(frozen=True)
class Check:
    """One back end in the result of `doctor`. `present` says whether it is installed."""

    name: str
    present: bool
    ok: bool | None  # None if it was not run
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    """The result of `doctor`. `ok` is False if any check that ran has failed."""

    ok: bool
    device: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    checks: list[Check]
    driver: str | None = None  # the version of NVIDIA's driver
    cuda: str | None = None  # the newest CUDA version that the driver runs
    extra: str | None = None  # the pip extra whose CuPy and DALI fit the driver and torch


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`. `images_per_second` is keyed by stage, and `peak_memory` is in bytes."""

    hardware: dict[str, Any]
    versions: dict[str, str]
    backends: dict[str, str]
    settings: dict[str, Any]
    images_per_second: dict[str, float]
    pairs_per_second: float
    scoring_tflops: float  # the upper triangle's operations over the time of products and tallies
    product_tflops: float  # the same over the time of the products alone
    dense_tflops: float  # one large plain product, in the same run
    peak_memory: dict[str, int]


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Rates are fractions, and `genuine` and `impostor` count scores.

    `eer_rocch` is the EER of the ROC's convex hull, and `fnmr_at_1e_3` the FNMR at an FMR of 0.001. The
    `_low` and `_high` fields bound 95% bootstrap intervals. A metric is None where the scores are too few for
    it, or name no people to resample.

    At `threshold_at_eer` the FMR and FNMR are closest. A pair matches when its score is at least that, or its
    distance at most that. `failed` counts the comparisons with no score, which are non-matches among
    those, and `skipped` lists the templates that could not be used.
    """

    eer: float
    auc: float
    eer_rocch: float
    cllr: float
    min_cllr: float
    d_prime: float | None
    fnmr_at_1e_2: float | None
    fnmr_at_1e_3: float | None
    fnmr_at_1e_4: float | None
    fnmr_at_1e_5: float | None
    eer_low: float | None
    eer_high: float | None
    auc_low: float | None
    auc_high: float | None
    genuine: int
    impostor: int
    threshold_at_eer: float | None = None
    failed: int = 0
    skipped: list[Skipped] = field(default_factory=list, hash=False)
    fnmr_at_1e_6: float | None = None
    rank1: float | None = None
    rank5: float | None = None
    groups: list[Group] = field(default_factory=list, hash=False)
    training: TrainingOverlap = field(default_factory=TrainingOverlap)


@dataclass(frozen=True)
class UercEvaluation:
    """The result of `evaluate` with the protocol `uerc2023`. All figures are fractions.

    The first four are those of all subjects together, as is the last of `groups`. `gini` is the Gini
    coefficient of the groups' EERs, and `ranking` the challenge's score, where lower is better. Those two
    are None without annotations.
    """

    auc: float
    eer: float
    fnmr_at_1e_2: float
    rank1: float
    gini: float | None
    ranking: float | None
    groups: list[UercGroup] = field(hash=False)
    skipped: list[Skipped] = field(hash=False)
    training: TrainingOverlap = field(default_factory=TrainingOverlap)


@dataclass(frozen=True)
class Identification:
    """The result of `evaluate` with a gallery. A probe is `mated` if its subject is among the `subjects`.

    `cmc` is the share of mated probes within rank 1, 2 and so on, up to 100. `fnir_at_fpir_1e_2` is the share
    that are not found first when 1% of the strangers are accepted. A metric is None for too few probes.
    `skipped` lists the templates that could not be used, and the probes that are in the gallery themselves.
    """

    rank1: float | None
    rank5: float | None
    cmc: list[float] = field(hash=False)
    fnir_at_fpir_1e_1: float | None
    fnir_at_fpir_1e_2: float | None
    fnir_at_fpir_1e_3: float | None
    mated: int
    non_mated: int
    subjects: int
    entries: int
    skipped: list[Skipped] = field(hash=False)
    training: TrainingOverlap = field(default_factory=TrainingOverlap)


@dataclass(frozen=True)
class FusionResult:
    """The result of `fuse`. `top` holds the best of the `combinations` that were tried.

    `eer_in_sample` is fitted, selected and measured on the same pairs, so it is optimistic. `eer_nested` is
    measured on people that the choice never saw, and is None if they are too few for folds. `exact` is False
    if the EERs come from a sample of the pairs.
    """

    out: Path
    top: list[Fusion]
    combinations: int
    eer_in_sample: float
    eer_nested: float | None
    exact: bool
    timings: dict[str, float]
    eer_nested_single: float | None = None  # the same for one row, in the same folds


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`: the lines of `systems.csv` and `differences.csv`.

    A run, a layer without its norm, or a fusion is tested by its nested EER.
    """

    out: Path
    systems: list[SystemMetrics]
    differences: list[Difference]


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. `counts` has the probable findings of each kind, which its CSV files list.

    `eer` is that of the audit's own templates on `all` images, `without_duplicates`, and on the `cleaned`
    manifest, which has `kept` images.
    """

    out: Path
    images: int
    subjects: int
    counts: dict[str, int]
    kept: int
    eer: dict[str, float | None]
    skipped: list[Skipped]


@dataclass(frozen=True)
class FitResult:
    """The result of `fit`. `values` is the length of a template. A threshold is None for too few pairs."""

    out: Path
    encoder: str  # the encoder's fingerprint
    images: int
    subjects: int
    values: int
    held_out: dict[str, Any] | None  # metrics; `on` says whose scores they come from
    thresholds: dict[str, float | None]  # by FMR
    skipped: list[Skipped]
    seconds: dict[str, float]
    card: dict[str, Any] | None = None  # parameters, and one image's operations and latency_ms


@dataclass(frozen=True)
class EmbedResult:
    """The result of `embed`.

    `encoder` is the encoder's fingerprint, and `values` the length of a template. `images_reused` counts the
    images that an earlier run had embedded, and `images_dropped` those of its file that DATA no longer has.
    `precision` names what the network computed in, with commas between if the templates differ in that.
    """

    out: Path
    encoder: str
    images: int
    images_reused: int
    values: int
    bytes: int  # per template
    skipped: list[Skipped]
    seconds: dict[str, float]
    precision: str = "fp32"
    decoder: str = "auto"
    images_dropped: int = 0


@dataclass(frozen=True)
class Candidate:
    """A gallery entry, with its score against a probe."""

    path: str
    subject: str
    score: float


@dataclass(frozen=True)
class Match:
    """The result of `match` for one probe.

    `decision` is the best entry's subject, or else its path. It is "unknown" below the threshold and for a
    tie, and "unknown (enrolled)" for a member of that name.
    """

    probe: str
    matched: bool | None  # None without a threshold, and for a zero template, which has no candidates
    decision: str | None
    candidates: list[Candidate]  # the best first
    threshold: float | None = field(default=None, compare=False)  # that the decision was made at
    tied: bool = False  # whether two subjects share the best score


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`: some of its file's thresholds, by rate. None means too few people.

    Those of `fpir` are for a gallery of `gallery_size` subjects with one image each.
    """

    out: Path
    encoder: str  # the encoder's fingerprint
    images: int
    subjects: int
    people: int
    fmr: dict[str, Threshold | None]
    fpir: dict[str, Threshold | None]
    gallery_size: int
    training: TrainingOverlap = field(default_factory=TrainingOverlap)


@dataclass(frozen=True)
class EnrolResult:
    """The result of `enrol`. `added` counts templates, and `removed` entries. The rest is the gallery now."""

    gallery: Path
    added: int
    removed: int
    entries: int
    subjects: int
    skipped: list[Skipped]  # already enrolled, or unusable


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`. `bytes` is the size of the ONNX file."""

    out: Path
    sizes: list[Size]  # of each input, in pixels: one side, or height and width
    bytes: int
    cosine: float  # the minimum between onnxruntime's templates and ours, on synthetic ears


@dataclass(frozen=True)
class Training:
    """One seed's training. `model` is the path of its best checkpoint."""

    model: Path
    seed: int
    epoch: int  # the best epoch, which `model` holds
    eer: float | None  # on the held-out people
    auc: float | None
    encoder: FitResult | None = None  # with `fit`


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`."""

    out: Path
    trainings: list[Training]  # one for each seed
    seconds: dict[str, float]
