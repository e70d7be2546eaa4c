"""`study`: the layer-sweep paper's whole experiment, on any set."""

import logging
import re
from itertools import product
from pathlib import Path
from typing import Any

from earsweep.core.progress import Progress
from earsweep.jobs.fuse import fuse
from earsweep.jobs.sweep import sweep
from earsweep.reporting.study_page import write_study_report
from earsweep.settings.evaluation import FuseSettings, StudySettings
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.summaries import StudyFolder

log = logging.getLogger(__name__)


def _folder_name(*models: str) -> str:
    return "+".join(re.sub(r"[^\w.-]+", "-", model).strip(".-") for model in models)


def study(settings: StudySettings, progress: Progress) -> Path:
    """Each step is a command of its own, with its own folder, so the study resumes as they do."""
    folder, handcrafted = StudyFolder(settings.out), [name for name in settings.handcrafted if name != "none"]
    runs = {model: f"runs/{_folder_name(model)}" for model in (*handcrafted, *settings.cnns, *settings.vits)}

    def fused(name: str, models: list[str], **changes: Any) -> str:
        log.info("Fusing %s.", name)
        paths, out = tuple(folder.path / runs[model] for model in models), f"fusions/{name}"
        given = {
            "runs": paths,
            "out": folder.path / out,
            "norms": (settings.fuse_norm,),
            "max_learnables": None,
        }
        fuse(FuseSettings.taken_from(settings, **given | changes), progress)
        return out

    with folder.claim({}, settings.overwrite):
        for model, out in runs.items():
            log.info("Sweeping %s.", model)
            plain = (
                {"centre": False, "precision": None, "mean": None, "std": None}
                if model in handcrafted
                else {}
            )
            sweep(SweepSettings.taken_from(settings, model=model, out=folder.path / out, **plain), progress)

        fusions, joining = [], tuple(folder.path / runs[model] for model in handcrafted)
        for limit, pair in product(
            dict.fromkeys((None, settings.max_learnables)), product(settings.cnns, settings.vits)
        ):
            name = _folder_name(*pair) + ("-small" if limit else "")
            entry = {"models": pair, "limit": limit, "alone": fused(name, [*pair], max_learnables=limit)}
            if joining:
                entry["joined"] = fused(
                    f"{name}+handcrafted", [*pair], max_learnables=limit, with_=joining, join_last=True
                )
            fusions.append(entry)
        together = fused("handcrafted", handcrafted) if len(handcrafted) > 1 else None
        folder.update(
            settings=settings.plain(), runs=runs, fusions=fusions, handcrafted=together, complete=True
        )
        return write_study_report(folder)
