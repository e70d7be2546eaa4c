"""What the commands return. The API reference shows each field with the comment at the end of its line."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from earsweep.core.size import Size
from earsweep.diagnostics.check import Check
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import (
    BenchLine,
    Difference,
    Fusion,
    Group,
    Row,
    Skipped,
    SystemMetrics,
    Threshold,
    UercGroup,
)


@dataclass(frozen=True)
class SweepResult:
    """The result of `sweep` and `demo`, with one row of metrics for each layer and norm."""

    out: Path  # the output folder
    rows: list[Row]  # in execution order, as in results.csv
    rows_reused: int  # how many of them an earlier command had finished
    images: int  # how many were measured
    skipped: list[Skipped]  # the files that could not be used
    seconds: dict[str, float]  # of each stage, and the `total`
    eer_nested: float | None = None  # the EER of the best row, when it is chosen on other people
    groups: list[Group] = field(default_factory=list)  # the best row's, with `by`
    training: TrainingOverlap = field(default_factory=TrainingOverlap)  # people whom the model learned from


@dataclass(frozen=True)
class ExtractResult:
    """The result of `extract`."""

    out: Path  # the feature store
    layers: list[str]  # the names of the stored layers
    images: int
    images_reused: int  # how many of them an earlier command had stored
    skipped: list[Skipped]  # the files that could not be used
    bytes: int  # the size of all activations
    seconds: dict[str, float]  # of each stage, and the `total`


@dataclass(frozen=True)
class LocateResult:
    """The result of `locate`."""

    out: Path  # the output folder
    manifest: Path  # its manifest.csv, which other commands take as DATA
    find: str  # ears or eyes
    images: int  # the photographs that could be read
    images_reused: int  # how many an earlier command had searched
    found: int  # the manifest's lines
    others: int  # the lines of others.csv: of people who are not the largest in a labelled photograph
    skipped: list[Skipped]  # the files that could not be used, or in which nothing was found
    seconds: dict[str, float]  # the `total`


@dataclass(frozen=True)
class PictureResult:
    """The result of `segment` and `warp`, which write one picture per image."""

    out: Path  # the output folder
    kind: str  # what the pictures are, in words
    images: int
    images_reused: int  # how many of them an earlier command had finished
    skipped: list[Skipped]  # the files that could not be used
    fallbacks: list[tuple[str, str]]  # path and reason, where a mask or map needed a substitute or a repair
    seconds: dict[str, float]  # of each stage, and the `total`
    held_out_hull_iou: float | None = None  # of a distilled network against its teacher


@dataclass(frozen=True)
class Estimate:
    """The result of `--dry-run`, in which memory is in bytes. It assumes that every image is usable."""

    images: int
    layers: int
    rows: int  # still to compute
    pairs: int  # that each row compares
    passes: int  # of the images through the network
    split_rows: int  # the rows that are too wide to score in one piece
    batch: int  # in images
    memory_budget: int  # for activations and scores
    memory_peak: int  # the most of that budget that is used
    memory_pixels: int  # for the decoded images
    memory_total: int  # the peak on the compute device, with everything
    disk: int  # bytes to be written
    seconds: dict[str, float]  # of each stage, and the `total`; for `study` and `table`, of each model
    trainings: int = 0  # that `table` has still to run, with `passes` epochs in all


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`."""

    layout: str  # how DATA was read, such as a manifest
    images: int
    subjects: int
    genuine: int  # the protocol's genuine pairs
    impostor: int  # the protocol's impostor pairs
    skipped: list[Skipped]  # the files that could not be used
    duplicates: list[list[str]]  # groups of paths whose images have the same pixels
    duplicates_across: list[list[str]]  # those of them that span several subjects
    columns: list[str]  # the labels that each image has
    images_per_subject: dict[str, int]  # the `least`, the `median` and the `most`
    width: dict[str, int]  # in pixels, with the same keys
    height: dict[str, int]  # in pixels, with the same keys
    sheet: Path | None  # the contact sheet, if one was written
    two_sided_subjects: int = 0  # subjects that have both left and right images


@dataclass(frozen=True)
class LayerInfo:
    """One layer, as `layers` lists it."""

    name: str  # as `--layers` takes it
    kind: str  # the module's class, or the operation
    shape: tuple[int, ...]  # of one image's activations
    learnables: int  # the parameters that are needed to compute it
    channels: int
    depth: int  # its position in execution order


@dataclass(frozen=True)
class Diagnosis:
    """The result of `doctor`."""

    ok: bool  # False if any check that ran has failed
    device: str  # the one that was checked
    hardware: dict[str, Any]  # the CPU, its threads and the GPU
    versions: dict[str, str]  # of earsweep and its libraries
    checks: list[Check]
    driver: str | None = None  # the version of NVIDIA's driver
    cuda: str | None = None  # the newest CUDA version that the driver runs
    extra: str | None = None  # the pip extra whose CuPy and DALI fit the driver and torch


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`: `embed` under each combination of settings, and a sweep's stages."""

    hardware: dict[str, Any]  # the CPU, its threads and the GPU
    versions: dict[str, str]  # of earsweep and its libraries
    backends: dict[str, str]  # the device, the decoder, and the kernel that ran each operation
    settings: dict[str, Any]  # the model, the data and the sizes with which a sweep's stages were timed
    images_per_second: dict[str, float]  # of those stages
    pairs_per_second: float  # scored and tallied
    scoring_tflops: float  # the upper triangle's operations over the time of products and tallies
    product_tflops: float  # the same over the time of the products alone
    dense_tflops: float  # one large plain product, in the same run
    peak_memory: dict[str, int]  # bytes on the `host` and on the `gpu`
    lines: list[BenchLine] = field(default_factory=list)  # one for each combination, as in bench.csv
    answer: list[str] = field(default_factory=list)  # each model's fastest settings, their limit and a remedy
    notices: list[str] = field(default_factory=list)  # what to know before trusting the figures
    out: Path | None = None  # the output folder


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate` for scores or templates. Rates are fractions.

    A metric is None where the scores are too few for it, or name no people to resample. A pair matches when
    its score is at least the threshold, or its distance at most that.
    """

    eer: float
    auc: float  # the area under the ROC
    eer_rocch: float  # the EER of the ROC's convex hull
    cllr: float  # the cost in bits of reading the scores as natural-log likelihood ratios
    min_cllr: float  # the same after the best monotonic calibration
    d_prime: float | None  # the distance between the two classes' mean scores, in deviations
    fnmr_at_1e_2: float | None  # the FNMR at an FMR of 1%
    fnmr_at_1e_3: float | None  # the FNMR at an FMR of 0.1%
    fnmr_at_1e_4: float | None  # the FNMR at an FMR of 0.01%
    fnmr_at_1e_5: float | None  # the FNMR at an FMR of 0.001%
    eer_low: float | None  # the lower end of the EER's 95% interval, from resampling people
    eer_high: float | None  # its upper end
    auc_low: float | None  # the lower end of the AUC's interval
    auc_high: float | None  # its upper end
    genuine: int  # the number of genuine comparisons
    impostor: int  # the number of impostor comparisons
    threshold_at_eer: float | None = None  # where the FMR and the FNMR are closest
    failed: int = 0  # how many of those comparisons have no score, and count as non-matches
    skipped: list[Skipped] = field(default_factory=list, hash=False)  # the unusable templates
    fnmr_at_1e_6: float | None = None  # the FNMR at an FMR of 0.0001%
    rank1: float | None = None  # of templates: the share whose own subject ranks first
    rank5: float | None = None  # the share whose own subject is among the first five
    groups: list[Group] = field(default_factory=list, hash=False)  # with `by`
    training: TrainingOverlap = field(default_factory=TrainingOverlap)  # people whom the model learned from


@dataclass(frozen=True)
class UercEvaluation:
    """The result of `evaluate` with the protocol `uerc2023`, as fractions that follow the challenge's kit."""

    auc: float  # of all subjects together, as are the next three
    eer: float
    fnmr_at_1e_2: float  # the FNMR at an FMR of 1%
    rank1: float  # the share of images whose own subject ranks first
    gini: float | None  # the Gini coefficient of the groups' EERs; None without annotations
    ranking: float | None  # the challenge's score, where lower is better; None without annotations
    groups: list[UercGroup] = field(hash=False)  # the last is that of all subjects
    skipped: list[Skipped] = field(hash=False)  # the unusable templates
    training: TrainingOverlap = field(default_factory=TrainingOverlap)  # people whom the model learned from


@dataclass(frozen=True)
class Identification:
    """The result of `evaluate` with a gallery. Rates are fractions, and None where the probes are too few."""

    rank1: float | None  # the share of mated probes whose own subject ranks first
    rank5: float | None  # the share whose own subject is among the first five
    cmc: list[float] = field(hash=False)  # the same for rank 1, 2 and so on, up to 100
    fnir_at_fpir_1e_1: float | None  # the share not found first, when 10% of non-mated probes are accepted
    fnir_at_fpir_1e_2: float | None  # the same at 1%
    fnir_at_fpir_1e_3: float | None  # the same at 0.1%
    mated: int  # the number of probes whose subject is in the gallery
    non_mated: int  # the number of other probes
    subjects: int  # in the gallery
    entries: int  # the gallery's templates
    skipped: list[Skipped] = field(hash=False)  # unusable templates, and probes that are in the gallery
    training: TrainingOverlap = field(default_factory=TrainingOverlap)  # people whom the model learned from


@dataclass(frozen=True)
class FusionResult:
    """The result of `fuse`."""

    out: Path  # the output folder
    top: list[Fusion]  # the best combinations
    combinations: int  # how many were tried
    eer_in_sample: float  # fitted, chosen and measured on the same pairs, and so optimistic
    eer_nested: float | None  # on people that the choice never saw; None if they are too few for folds
    exact: bool  # False if the EERs come from a sample of the pairs
    timings: dict[str, float]  # seconds of each stage
    eer_nested_single: float | None = None  # the nested EER of the best single row, in the same folds


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. A run, a layer without its norm, or a fusion is tested by its nested EER."""

    out: Path  # the output folder
    systems: list[SystemMetrics]  # the lines of systems.csv
    differences: list[Difference]  # the lines of differences.csv, one for each two systems


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. Its EERs are those of the audit's own templates."""

    out: Path  # the output folder
    images: int
    subjects: int
    counts: dict[str, int]  # the probable findings of each kind, which the CSV files list
    kept: int  # the number of images in cleaned.csv
    eer: dict[str, float | None]  # on `all` images, `without_duplicates`, and on the `cleaned` set
    skipped: list[Skipped]  # the files that could not be used


@dataclass(frozen=True)
class FitResult:
    """The result of `fit`."""

    out: Path  # the encoder's folder
    encoder: str  # the encoder's fingerprint
    images: int
    subjects: int
    values: int  # the length of a template
    held_out: dict[str, Any] | None  # `eer`, `auc`, `accept_rates` and counts of pairs; `on` says whose
    thresholds: dict[str, float | None]  # by FMR; None where the pairs are too few
    skipped: list[Skipped]  # the files that could not be used
    seconds: dict[str, float]  # of each stage, and the `total`
    card: dict[str, Any] | None = None  # `parameters`, and one image's `operations` and `latency_ms`
    fine_tuning: dict[str, Any] | None = None  # of `train`: `auc`, `untrained_auc`, and whether it was `kept`


@dataclass(frozen=True)
class EmbedResult:
    """The result of `embed`."""

    out: Path  # the template file
    encoder: str  # the encoder's fingerprint
    images: int
    images_reused: int  # how many of them an earlier command had embedded
    values: int  # the length of a template
    bytes: int  # per template
    skipped: list[Skipped]  # the files that could not be used
    seconds: dict[str, float]  # of each stage, and the `total`
    precision: str = "fp32"  # what the network computed in; several, with commas, if templates differ
    decoder: str = "auto"  # the one that read the images
    images_dropped: int = 0  # those of the earlier file that DATA no longer has
    images_per_second: float | None = None  # without loading the model; None if all templates were reused
    bottleneck: str | None = None  # `read`, `decode`, `network` or `write`; None with workers, too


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

    probe: str  # its path
    matched: bool | None  # None without a threshold, and for a zero template, which has no candidates
    decision: str | None
    candidates: list[Candidate]  # the best first
    threshold: float | None = field(default=None, compare=False)  # that the decision was made at
    tied: bool = False  # whether two subjects share the best score


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`: some of its file's thresholds. None means too few people."""

    out: Path  # the calibration file
    encoder: str  # the encoder's fingerprint
    images: int
    subjects: int
    people: int  # fewer than the subjects where a person has several, such as two ears
    fmr: dict[str, Threshold | None]  # by the FMR of one comparison
    fpir: dict[str, Threshold | None]  # by the FPIR of one search
    gallery_size: int  # the subjects, with one image each, of the gallery that `fpir` is for
    training: TrainingOverlap = field(default_factory=TrainingOverlap)  # people whom the model learned from


@dataclass(frozen=True)
class EnrolResult:
    """The result of `enrol`."""

    gallery: Path
    added: int  # templates
    removed: int  # entries
    entries: int  # in the gallery afterwards
    subjects: int  # in the gallery afterwards
    skipped: list[Skipped]  # already enrolled, or unusable


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`."""

    out: Path  # the ONNX file
    sizes: list[Size]  # of each input, in pixels: one side, or height and width
    bytes: int  # its size
    cosine: float  # the minimum between onnxruntime's templates and ours, on synthetic ears


@dataclass(frozen=True)
class Training:
    """One seed's training."""

    model: Path  # its model.pt
    seed: int
    epoch: int  # the one that `model` holds: the last, or for paw-vit the best
    eer: float | None  # on the held-out people
    auc: float | None  # on the same people
    encoder: FitResult | None = None  # the encoder that `fit=True` made of it


@dataclass(frozen=True)
class LandmarkResult:
    """The result of `train` with `task="landmarks"`."""

    out: Path  # the output folder
    model: Path  # its model.pt, which `landmarks` takes
    points: int  # per image
    images: int  # that it learned from
    held_out: int  # the images that measure it
    error: float | None  # their mean distance from the given points, over the diagonal of those points' box
    iou: float | None  # of its maps with those of the given points
    seconds: dict[str, float]  # the `total`


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`."""

    out: Path  # the output folder
    trainings: list[Training]  # one for each seed
    seconds: dict[str, float]  # of each stage, and the `total`
