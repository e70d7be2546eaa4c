"""earsweep: the verification accuracy of every layer of a network, for ear and periocular biometrics."""

# fmt: off
from earsweep.api import (  # noqa: I001
    audit, bench, calibrate, compare, demo, doctor, eer, embed, enrol, evaluate, export, extract, fit, fuse,
    inspect, layers, locate, match, report, run, scores, segment, study, submission, sweep, table, train,
    warp,
)
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.version import VERSION as __version__
from earsweep.diagnostics.check import Check
from earsweep.encoder.public import Encoder
from earsweep.jobs.results import (
    Audit, Benchmark, Calibration, Candidate, Comparison, Diagnosis, EmbedResult, EnrolResult,
    Estimate, Evaluation, ExportResult, ExtractResult, FitResult, FusionResult, Identification, Inspection,
    LandmarkResult, LayerInfo, LocateResult, Match, PictureResult, SweepResult, TrainResult, Training,
    UercEvaluation,
)
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import (
    BenchLine, Difference, Fusion, Group, Row, Skipped, SystemMetrics, Threshold, UercGroup,
)

__all__ = [
    "Audit", "BenchLine", "Benchmark", "Calibration", "Candidate", "Check", "Comparison", "Diagnosis",
    "Difference", "EarsweepError", "EmbedResult", "Encoder", "EnrolResult", "Estimate", "Evaluation",
    "ExportResult", "ExtractResult", "FitResult", "Fusion", "FusionResult", "Group", "Identification",
    "Inspection", "LandmarkResult", "LayerInfo", "LocateResult", "Match", "PictureResult", "Progress", "Row",
    "Skipped", "SweepResult", "SystemMetrics", "Threshold", "TrainResult", "Training", "TrainingOverlap",
    "UercEvaluation", "UercGroup", "__version__", "audit", "bench", "calibrate", "compare", "demo", "doctor",
    "eer", "embed", "enrol", "evaluate", "export", "extract", "fit", "fuse", "inspect", "layers", "locate",
    "match", "report", "run", "scores", "segment", "study", "submission", "sweep", "table", "train", "warp",
]
