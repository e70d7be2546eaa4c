"""Every setting, defined once: the flags, the YAML keys and the Python keywords all come from here.

This package imports nothing heavy, so `--help` is instant.
"""

from earsweep.jobs.settings import encoding, judging, learning, sweeping
from earsweep.jobs.settings.base import Settings

COMMANDS: dict[str, type[Settings]] = {
    "demo": sweeping.DemoSettings,
    "sweep": sweeping.SweepSettings,
    "extract": sweeping.ExtractSettings,
    "fuse": judging.FuseSettings,
    "study": judging.StudySettings,
    "evaluate": judging.EvaluateSettings,
    "scores": judging.ScoresSettings,
    "fit": encoding.FitSettings,
    "embed": encoding.EmbedSettings,
    "match": encoding.MatchSettings,
    "export": encoding.ExportSettings,
    "train": learning.TrainSettings,
    "table": learning.TableSettings,
    "segment": sweeping.SegmentSettings,
    "warp": sweeping.WarpSettings,
    "inspect": sweeping.InspectSettings,
    "layers": sweeping.LayersSettings,
    "report": sweeping.ReportSettings,
    "doctor": sweeping.DoctorSettings,
    "bench": sweeping.BenchSettings,
}
