"""What `bench` stores beside its lines: all that is needed to judge them on another day or machine."""

from collections.abc import Sequence
from datetime import UTC, datetime

import torch

from earsweep.core.device import hardware, peak_memory
from earsweep.core.paths import without_folders
from earsweep.core.version import source_commit, versions
from earsweep.diagnostics.speed import StageSpeeds
from earsweep.diagnostics.workload import Images, Workload
from earsweep.encoder.runner import MIN_COSINE
from earsweep.settings.sweeping import BenchSettings
from earsweep.store.folder import Record


def bench_record(
    settings: BenchSettings,
    workloads: Sequence[Workload],
    images: Images,
    speeds: StageSpeeds,
    earlier: Record | None,
    device: torch.device,
) -> Record:
    """Return the entries of `run.json`. They hold no absolute path, since the folder is handed on."""
    commit = source_commit()
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions() | ({"commit": commit} if commit else {}),
        "hardware": hardware(device),
        "backends": speeds.backends,
        "settings": without_folders(settings.plain()),
        "data": images.facts() | {"is_synthetic": settings.data is None},
        "models": {each.name: each.facts for each in workloads},
        "min_cosine": MIN_COSINE,
        "stages": {
            "settings": without_folders(speeds.settings),
            "images_per_second": speeds.images_per_second,
        },
        "scoring": speeds.scoring,
        "peak_memory": peak_memory(device),
        "against": earlier and {key: earlier.get(key) for key in ("date", "versions", "hardware", "data")},
    }
