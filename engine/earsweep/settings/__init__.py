"""Every setting, defined once: the flags, the YAML keys and the Python keywords all come from here.

This package imports nothing heavy, so `--help` is instant.
"""

from earsweep.settings import encoding, evaluation, sweeping, training
from earsweep.settings.base import Settings

# The commands by task, as `--help` groups them. A command's job is `jobs.NAME.NAME`.
TASKS: dict[str, dict[str, type[Settings]]] = {
    "Get started": {
        "demo": sweeping.DemoSettings,
        "inspect": sweeping.InspectSettings,
        "audit": evaluation.AuditSettings,
        "layers": sweeping.LayersSettings,
    },
    "Find the best layers": {
        "sweep": sweeping.SweepSettings,
        "extract": sweeping.ExtractSettings,
        "fuse": evaluation.FuseSettings,
        "study": evaluation.StudySettings,
    },
    "Evaluate and report": {
        "evaluate": evaluation.EvaluateSettings,
        "compare": evaluation.CompareSettings,
        "scores": evaluation.ScoresSettings,
        "report": sweeping.ReportSettings,
    },
    "Make and match templates": {
        "fit": encoding.FitSettings,
        "embed": encoding.EmbedSettings,
        "calibrate": encoding.CalibrateSettings,
        "enrol": encoding.EnrolSettings,
        "match": encoding.MatchSettings,
        "export": encoding.ExportSettings,
        "submission": encoding.SubmissionSettings,
    },
    "Align images": {
        "locate": sweeping.LocateSettings,
        "segment": sweeping.SegmentSettings,
        "warp": sweeping.WarpSettings,
    },
    "Train networks": {"train": training.TrainSettings, "table": training.TableSettings},
    "Check this machine": {"doctor": sweeping.DoctorSettings, "bench": sweeping.BenchSettings},
}
COMMANDS = {name: settings for commands in TASKS.values() for name, settings in commands.items()}
