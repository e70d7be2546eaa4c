"""The report of `evaluate`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from earsweep.evaluation.roc import Roc
from earsweep.reporting import plots
from earsweep.reporting.figures import Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.sweep_page import MORE_METRICS, curve_plot
from earsweep.reporting.tables import Table
from earsweep.store.summaries import EvaluationFolder


def skipped_section(skipped: Sequence[tuple[str, str]]) -> list[Section]:
    """List the skipped templates, if there are any."""
    rows = [{"path": path, "reason": reason} for path, reason in skipped]
    return [Section("Skipped templates", [Table("skipped", rows)])] if rows else []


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
    lead = f"{metrics['genuine']:,} genuine and {metrics['impostor']:,} impostor scores."
    sections = [numbers, curves, *more, *skipped_section(metrics["skipped"])]
    notices = []
    if metrics["failed"]:
        notices.append(f"{metrics['failed']:,} comparison(s) have no score, and are left out of all rates.")
    if skipped := metrics["skipped"]:
        notices.append(f"{len(skipped):,} template(s) were skipped. They are listed below.")
    return Page("Evaluation of scores", lead, notices, sections, record_facts(record)).write(folder.path)


def write_uerc_report(folder: EvaluationFolder) -> Path:
    """Write the `report.html` of `--protocol uerc2023`, and return its path."""
    record = folder.record()
    metrics = record["figures"]
    parts: list[Table | str] = [Table("uerc", metrics["groups"])]
    if metrics["gini"] is not None:
        parts.append(Table("ranking", [metrics], ("gini", "ranking")))
    lead = (
        "As the challenge's kit defines them: each image against each subject's best other image, and one "
        "ROC per subject. They look far better than figures of all pairs, and do not compare with those."
    )
    sections = [Section("Metrics", parts), *skipped_section(metrics["skipped"])]
    return Page("UERC 2023's figures", lead, [], sections, record_facts(record)).write(folder.path)
