"""earsweep: the verification accuracy of every layer of a network, for ear and periocular biometrics."""

# fmt: off
from earsweep.api import (  # noqa: I001
    bench, demo, doctor, eer, embed, evaluate, export, extract, fit, fuse, inspect, layers, match, report,
    run, scores, segment, study, sweep, table, train, warp,
)
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.version import VERSION as __version__
from earsweep.encoder.public import Encoder
from earsweep.jobs.results import (
    Benchmark, Candidate, Check, Diagnosis, EmbedResult, Estimate, Evaluation, ExportResult, ExtractResult,
    FitResult, Fusion, FusionResult, Inspection, LayerInfo, Match, PictureResult, Row, Skipped, SweepResult,
    Training, TrainResult,
)

__all__ = [
    "Benchmark", "Candidate", "Check", "Diagnosis", "EarsweepError", "EmbedResult", "Encoder", "Estimate",
    "Evaluation", "ExportResult", "ExtractResult", "FitResult", "Fusion", "FusionResult", "Inspection",
    "LayerInfo", "Match", "PictureResult", "Progress", "Row", "Skipped", "SweepResult", "TrainResult",
    "Training", "__version__", "bench", "demo", "doctor", "eer", "embed", "evaluate", "export", "extract",
    "fit", "fuse", "inspect", "layers", "match", "report", "run", "scores", "segment", "study", "sweep",
    "table", "train", "warp",
]
