"""What the commands return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earsweep.store.rows import Fusion as Fusion
from earsweep.store.rows import Row as Row
from earsweep.store.rows import Skipped as Skipped


@dataclass(frozen=True)
class SweepResult:
    out: Path
    rows: list[Row]  # in execution order, as in results.csv
    rows_reused: int
    images: int
    skipped: list[Skipped]
    seconds: dict[str, float]


@dataclass(frozen=True)
class ExtractResult:
    out: Path
    layers: list[str]
    images: int
    images_reused: int
    skipped: list[Skipped]
    bytes: int
    seconds: dict[str, float]


@dataclass(frozen=True)
class PictureResult:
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
    """The answer of `--dry-run`. It takes every listed image to be usable."""

    images: int
    layers: int
    rows: int  # still to compute
    pairs: int
    passes: int
    split_rows: int
    batch: int
    memory_budget: int
    memory_peak: int  # within the budget's scope: activations and scores
    memory_pixels: int
    memory_total: int  # the peak on the compute device, with everything
    disk: int
    seconds: dict[str, float]


@dataclass(frozen=True)
class Inspection:
    layout: str
    images: int
    subjects: int
    genuine: int
    impostor: int
    skipped: list[Skipped]
    duplicates: list[list[str]]  # groups of paths whose images have the same pixels
    duplicates_across: list[list[str]]  # those of them that span several subjects
    columns: list[str]
    images_per_subject: dict[str, int]  # least, median, most
    width: dict[str, int]
    height: dict[str, int]
    sheet: Path | None


@dataclass(frozen=True)
class LayerInfo:
    name: str
    kind: str
    shape: tuple[int, ...]
    learnables: int
    channels: int
    depth: int


@dataclass(frozen=True)
class Check:
    name: str
    present: bool
    ok: bool | None  # None if it was not run
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    ok: bool
    device: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    checks: list[Check]
    driver: str | None = None  # NVIDIA's
    cuda: str | None = None  # the newest version that the driver runs
    extra: str | None = None  # the one whose CuPy and DALI fit the driver and torch


@dataclass(frozen=True)
class Benchmark:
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
    """A figure is None where the scores are too few for it, or name no people to resample."""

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


@dataclass(frozen=True)
class FusionResult:
    out: Path
    top: list[Fusion]
    combinations: int
    eer_in_sample: float
    eer_nested: float | None
    exact: bool
    timings: dict[str, float]


@dataclass(frozen=True)
class FitResult:
    out: Path
    encoder: str  # its fingerprint
    images: int
    subjects: int
    values: int
    held_out: dict[str, Any] | None  # figures on people that the projection never saw
    thresholds: dict[str, float | None]  # by FMR
    skipped: list[Skipped]
    seconds: dict[str, float]


@dataclass(frozen=True)
class EmbedResult:
    out: Path
    encoder: str
    images: int
    images_reused: int
    values: int
    bytes: int  # per template
    skipped: list[Skipped]
    seconds: dict[str, float]


@dataclass(frozen=True)
class Candidate:
    path: str
    subject: str
    score: float


@dataclass(frozen=True)
class Match:
    probe: str
    matched: bool | None  # None where there is no threshold
    decision: str | None  # the best entry's subject, or else its path; "unknown" below the threshold
    candidates: list[Candidate]  # the best first


@dataclass(frozen=True)
class ExportResult:
    out: Path
    sizes: list[int]  # of its inputs
    bytes: int
    cosine: float  # the least between onnxruntime's templates and ours, on drawn ears


@dataclass(frozen=True)
class Training:
    model: Path
    seed: int
    epoch: int  # the best, which `model` holds
    eer: float | None  # on the held-out people
    auc: float | None


@dataclass(frozen=True)
class TrainResult:
    out: Path
    trainings: list[Training]  # one for each seed
    seconds: dict[str, float]
