"""`study`: the layer-sweep paper's whole experiment, on any set."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from earsweep.core.device import use_device
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch, seconds_to_start
from earsweep.evaluation.fusion_cost import FusionCost, SweepEstimate
from earsweep.jobs.fuse import fuse
from earsweep.jobs.results import Estimate
from earsweep.jobs.sweep import sweep
from earsweep.reporting.study_page import write_study_report
from earsweep.reporting.sweep_page import report_seconds
from earsweep.settings.evaluation import FuseSettings, StudySettings
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder, StudyFolder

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


def study(settings: StudySettings, progress: Progress) -> Path | Estimate:
    """Sweep every model, fuse each CNN with each ViT, and write the tables and plots of the paper.

    Each step is a command with its own folder, so the study resumes as those commands do.
    """
    models = (*_handcrafted(settings), *settings.cnns, *settings.vits)
    runs = {model: f"runs/{_folder_name(model)}" for model in models}
    if settings.dry_run or settings.out is None:
        return _estimate(settings, runs, progress)
    folder = StudyFolder(settings.out)
    with folder.claim({}, settings.overwrite):
        for model, out in runs.items():
            log.info("Sweeping %s.", model)
            sweep(_sweep_settings(settings, model, out), progress)
        fusions, together = _fusions(settings, partial(_fuse, settings, folder.path, runs, progress))
        outcome = {"runs": runs, "fusions": fusions, "handcrafted": together}
        folder.update(settings=settings.plain(), **outcome, complete=True)
        return write_study_report(folder)


def _handcrafted(settings: StudySettings) -> list[str]:
    return [name for name in settings.handcrafted if name != "none"]


def _sweep_settings(settings: StudySettings, model: str, out: str) -> SweepSettings:
    unset = _NETWORK_ONLY if model in _handcrafted(settings) else {}
    return SweepSettings.taken_from(settings, model=model, out=settings.out and settings.out / out, **unset)


class _Fusion(NamedTuple):
    out: str  # its folder, within the study's
    models: Sequence[str]
    limit: int | str | None = None  # of learnables, or `shallow`
    joining: Sequence[str] = ()


def _fusions(
    settings: StudySettings, run: Callable[[_Fusion], object]
) -> tuple[list[dict[str, Any]], str | None]:
    """Hand each fusion to `run`. Return those of each CNN with each ViT, and the handcrafted one's folder."""

    def fused(name: str, *given: Any) -> str:
        run(fusion := _Fusion(f"fusions/{name}", *given))
        return fusion.out

    fusions, handcrafted = [], _handcrafted(settings)
    limits = dict.fromkeys((None, settings.max_learnables or ("shallow" if settings.shallow else None)))
    for limit, pair in product(limits, product(settings.cnns, settings.vits)):
        name = _folder_name(*pair) + ("-shallow" if limit == "shallow" else "-small" if limit else "")
        entry = {"models": pair, "limit": limit, "alone": fused(name, pair, limit)}
        if handcrafted:
            entry["joined"] = fused(f"{name}+handcrafted", pair, limit, handcrafted)
        fusions.append(entry)
    return fusions, fused("handcrafted", handcrafted) if len(handcrafted) > 1 else None


def _fuse(
    settings: StudySettings, root: Path, runs: dict[str, str], progress: Progress, fusion: _Fusion
) -> None:
    log.info("Fusing %s.", fusion.out.removeprefix("fusions/"))
    paths, joining = (tuple(root / runs[model] for model in each) for each in (fusion.models, fusion.joining))
    total, per_run = (None, _shallow_limits(paths[1])) if fusion.limit == "shallow" else (fusion.limit, ())
    given = {"runs": paths, "norms": (settings.fuse_norm,), "max_learnables": total, "out": root / fusion.out}
    own = FuseSettings.taken_from(settings, with_=joining, join_last=bool(joining), **given)
    fuse(own, progress, per_run)


def _estimate(settings: StudySettings, runs: dict[str, str], progress: Progress) -> Estimate:
    """Add up the sweeps' own estimates for `--dry-run`, and that of the unfinished fusions."""
    if settings.out:
        StudyFolder(settings.out).resumes({}, settings.overwrite)
    sweeps: dict[str, Estimate] = {}
    seconds = {"start": seconds_to_start(Stopwatch(torch.device("cpu")))}
    for model, out in runs.items():
        before = seconds_to_start(Stopwatch(torch.device("cpu")))  # a command's start counts only once
        sweeps[model] = cast(Estimate, sweep(_sweep_settings(settings, model, out), progress))
        seconds[model] = sweeps[model].seconds["total"] - before
    fusions: list[_Fusion] = []
    _fusions(settings, fusions.append)
    if settings.out and not settings.overwrite:
        records = [FusionFolder(settings.out / each.out).find_record() or {} for each in fusions]
        fusions = [each for each, record in zip(fusions, records, strict=True) if not record.get("complete")]
    with use_device(settings.device) as device:
        cost = FusionCost.timed(device)
    sizes = {name: SweepEstimate(e.layers, e.rows, e.pairs, e.seconds) for name, e in sweeps.items()}
    seconds["fusions"] = sum(
        cost.seconds(sizes, each.models, each.joining, settings.quick) for each in fusions
    )
    seconds["report"] = (len(fusions) / 2 + 2) * report_seconds()  # a fusion has two plots, and a study many
    added = ("layers", "rows", "passes", "split_rows", "disk")
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in sweeps.values()) for name in added}
    largest = max(sweeps.values(), key=lambda each: each.memory_total)
    pairs = max(each.pairs for each in sweeps.values())
    return replace(largest, **sums, pairs=pairs, seconds=seconds | {"total": sum(seconds.values())})
