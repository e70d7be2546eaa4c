"""`study`: the layer-sweep paper's whole experiment, on any set."""

import logging
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from earsweep.core.progress import Progress
from earsweep.jobs.fuse import fuse
from earsweep.jobs.sweep import sweep
from earsweep.reporting.study_page import write_study_report
from earsweep.settings.evaluation import FuseSettings, StudySettings
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.run import RunFolder
from earsweep.store.summaries import StudyFolder

log = logging.getLogger(__name__)

_NETWORK_ONLY: dict[str, Any] = {"centre": False, "precision": None, "mean": None, "std": None}

# The lower half of the paper's Table III fuses CNN layers of 0.10 to 0.16 million learnables with layers of
# a ViT's blocks 3 to 6 of 12. Its ViT counts fit the MLPs alone; in full, six blocks are just over half.
SHALLOW_CNN = 200_000
SHALLOW_VIT = 0.51


def _folder_name(*models: str) -> str:
    return "+".join(re.sub(r"[^\w.-]+", "-", model).strip(".-") for model in models)


def _shallow_limits(vit: Path) -> tuple[int, int]:
    """Return the most learnables that `--shallow` allows a CNN's layer, and a layer of this ViT's run."""
    return SHALLOW_CNN, int(SHALLOW_VIT * max(row.learnables for row, _ in RunFolder(vit).all_rows()))


def study(settings: StudySettings, progress: Progress) -> Path:
    """Sweep every model, fuse each CNN with each ViT, and write the tables and plots of the paper.

    Each step is a command with its own folder, so the study resumes as those commands do.
    """
    folder = StudyFolder(settings.out)
    handcrafted = [name for name in settings.handcrafted if name != "none"]
    runs = {model: f"runs/{_folder_name(model)}" for model in (*handcrafted, *settings.cnns, *settings.vits)}
    with folder.claim({}, settings.overwrite):
        for model, out in runs.items():
            log.info("Sweeping %s.", model)
            unset = _NETWORK_ONLY if model in handcrafted else {}
            sweep(SweepSettings.taken_from(settings, model=model, out=folder.path / out, **unset), progress)
        fusions, together = _fuse_runs(settings, runs, handcrafted, progress)
        outcome = {"runs": runs, "fusions": fusions, "handcrafted": together}
        folder.update(settings=settings.plain(), **outcome, complete=True)
        return write_study_report(folder)


def _fuse_runs(
    settings: StudySettings, runs: dict[str, str], handcrafted: list[str], progress: Progress
) -> tuple[list[dict[str, Any]], str | None]:
    """Return the fusions of each CNN with each ViT, and the folder of the handcrafted features' fusion."""

    def fused(name: str, models: Sequence[str], limit: int | str | None = None, **more: Any) -> str:
        log.info("Fusing %s.", name)
        out = f"fusions/{name}"
        paths = tuple(settings.out / runs[model] for model in models)
        total, per_run = (None, _shallow_limits(paths[1])) if limit == "shallow" else (limit, ())
        given = {"runs": paths, "norms": (settings.fuse_norm,), "max_learnables": total, **more}
        fuse(FuseSettings.taken_from(settings, out=settings.out / out, **given), progress, per_run)
        return out

    fusions = []
    joining = tuple(settings.out / runs[model] for model in handcrafted)
    limits = dict.fromkeys((None, settings.max_learnables or ("shallow" if settings.shallow else None)))
    for limit, pair in product(limits, product(settings.cnns, settings.vits)):
        name = _folder_name(*pair) + ("-shallow" if limit == "shallow" else "-small" if limit else "")
        entry = {"models": pair, "limit": limit, "alone": fused(name, pair, limit)}
        if joining:
            entry["joined"] = fused(f"{name}+handcrafted", pair, limit, with_=joining, join_last=True)
        fusions.append(entry)
    return fusions, fused("handcrafted", handcrafted) if len(handcrafted) > 1 else None
