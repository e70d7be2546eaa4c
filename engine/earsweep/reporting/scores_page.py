"""The report of `evaluate`."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.evaluation.roc import Roc
from earsweep.reporting import plots
from earsweep.reporting.figures import Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.sweep_page import MORE_METRICS, curve_plot
from earsweep.reporting.tables import Table
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.summaries import EvaluationFolder


def left_out_notices(folder: EvaluationFolder, metrics: Mapping[str, Any]) -> list[str]:
    """Say what is in no figure. Skipped templates go to `skipped.csv`, since a report names no sample."""
    notices = TrainingOverlap.of([metrics]).notices()
    if skipped := metrics["skipped"]:
        folder.save_list("skipped", skipped)
        notices.append(
            f"{len(skipped):,} template(s) are in no figure. skipped.csv lists them, with the reasons."
        )
    return notices


def _answer(metrics: Mapping[str, Any]) -> str:
    text = f"The EER is {metrics['eer']:.2%}"
    if metrics["eer_low"] is not None:
        text += f" (95% interval: {metrics['eer_low']:.2%} to {metrics['eer_high']:.2%})"
    text += f", on {metrics['genuine']:,} genuine and {metrics['impostor']:,} impostor comparisons."
    for power, share in ((3, "0.1%"), (2, "1%")):
        if (fnmr := metrics[f"fnmr_at_1e_{power}"]) is not None:
            return f"{text} At an FMR of {share}, {fnmr:.2%} of the genuine pairs are missed."
    return text


def write_scores_report(
    folder: EvaluationFolder, curve: Roc, scores: np.ndarray, genuine: np.ndarray, more: Sequence[Section]
) -> Path:
    """Write the `report.html` of `evaluate`, with its tables and plots, and return its path."""
    record = folder.record()
    metrics = record["figures"]
    keys = ("eer", "eer_low", "eer_high", "auc", "auc_low", "auc_high", *MORE_METRICS)
    note = (
        f"The threshold at the EER is {metrics['threshold_at_eer']:.9g}. "
        "Cllr reads the scores as natural-log likelihood ratios."
    )
    numbers = Section("Metrics", [Table("figures", [metrics], keys), note])
    histograms = Plot("scores", [partial(plots.histograms, scores, genuine, "Score")])
    curves = Section("Curves", [curve_plot({"scores": (curve.fmr, curve.fnmr)}), histograms])
    notices = left_out_notices(folder, metrics)
    if metrics["failed"]:
        notices.append(
            f"{metrics['failed']:,} comparison(s) have no score. They count as non-matches, and are drawn "
            "at the worst score."
        )
    sections = [curves, numbers, *more]
    return Page("Evaluation of scores", _answer(metrics), notices, sections, record_facts(record)).write(
        folder.path
    )


def write_uerc_report(folder: EvaluationFolder) -> Path:
    """Write the `report.html` of `--protocol uerc2023`, and return its path."""
    record = folder.record()
    metrics = record["figures"]
    parts: list[Table | str] = [Table("uerc", metrics["groups"])]
    if metrics["gini"] is not None:
        parts.append(Table("ranking", [metrics], ("gini", "ranking")))
    lead = (
        f"The EER is {metrics['eer']:.2%} and rank-1 is {metrics['rank1']:.2%}, as the challenge's kit "
        "defines them: each image against each subject's best other image, and one ROC per subject. They "
        "look far better than figures of all pairs, and do not compare with those."
    )
    notices, sections = left_out_notices(folder, metrics), [Section("Metrics", parts)]
    return Page("UERC 2023's figures", lead, notices, sections, record_facts(record)).write(folder.path)
