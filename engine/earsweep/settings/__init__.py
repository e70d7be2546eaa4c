"""Every setting, defined once: the flags, the YAML keys and the Python keywords all come from here.

This package imports nothing heavy, so `--help` is instant.
"""

from earsweep.settings import encoding, evaluation, sweeping, training
from earsweep.settings.base import Settings

COMMANDS: dict[str, type[Settings]] = {
    "demo": sweeping.DemoSettings,
    "sweep": sweeping.SweepSettings,
    "extract": sweeping.ExtractSettings,
    "fuse": evaluation.FuseSettings,
    "study": evaluation.StudySettings,
    "evaluate": evaluation.EvaluateSettings,
    "scores": evaluation.ScoresSettings,
    "fit": encoding.FitSettings,
    "embed": encoding.EmbedSettings,
    "match": encoding.MatchSettings,
    "export": encoding.ExportSettings,
    "train": training.TrainSettings,
    "table": training.TableSettings,
    "segment": sweeping.SegmentSettings,
    "warp": sweeping.WarpSettings,
    "inspect": sweeping.InspectSettings,
    "layers": sweeping.LayersSettings,
    "report": sweeping.ReportSettings,
    "doctor": sweeping.DoctorSettings,
    "bench": sweeping.BenchSettings,
}
