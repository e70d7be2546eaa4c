"""earsweep: the verification accuracy of every layer of a network, for ear and periocular biometrics."""

# fmt: off
from earsweep.api import (  # noqa: I001
    bench, calibrate, demo, doctor, eer, embed, enrol, evaluate, export, extract, fit, fuse, inspect, layers,
    match, report, run, scores, segment, study, sweep, table, train, warp,
)
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.version import VERSION as __version__
from earsweep.encoder.public import Encoder
from earsweep.jobs.results import (
    Benchmark, Calibration, Candidate, Check, Diagnosis, EmbedResult, EnrolResult, Estimate, Evaluation,
    ExportResult, ExtractResult, FitResult, Fusion, FusionResult, Identification, Inspection, LayerInfo,
    Match, PictureResult, Row, Skipped, SweepResult, Threshold, Training, TrainResult,
)

__all__ = [
    "Benchmark", "Calibration", "Candidate", "Check", "Diagnosis", "EarsweepError", "EmbedResult", "Encoder",
    "EnrolResult", "Estimate", "Evaluation", "ExportResult", "ExtractResult", "FitResult", "Fusion",
    "FusionResult", "Identification", "Inspection", "LayerInfo", "Match", "PictureResult", "Progress", "Row",
    "Skipped", "SweepResult", "Threshold", "TrainResult", "Training", "__version__", "bench", "calibrate",
    "demo", "doctor", "eer", "embed", "enrol", "evaluate", "export", "extract", "fit", "fuse", "inspect",
    "layers", "match", "report", "run", "scores", "segment", "study", "sweep", "table", "train", "warp",
]
