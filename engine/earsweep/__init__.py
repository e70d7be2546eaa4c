"""earsweep: the verification accuracy of every layer of a network, for ear and periocular biometrics."""

from earsweep.api import (
    bench,
    demo,
    doctor,
    evaluate,
    extract,
    fuse,
    inspect,
    layers,
    report,
    run,
    scores,
    segment,
    study,
    sweep,
    warp,
)
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.version import VERSION as __version__

__all__ = [
    "EarsweepError",
    "Progress",
    "__version__",
    "bench",
    "demo",
    "doctor",
    "evaluate",
    "extract",
    "fuse",
    "inspect",
    "layers",
    "report",
    "run",
    "scores",
    "segment",
    "study",
    "sweep",
    "warp",
]
