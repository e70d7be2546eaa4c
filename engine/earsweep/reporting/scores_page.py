"""The report of `evaluate`."""

from functools import partial
from pathlib import Path

import numpy as np

from earsweep.evaluation.roc import Roc
from earsweep.reporting import plots
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.sweep_page import MORE_FIGURES, curve_plot
from earsweep.reporting.tables import Table
from earsweep.store.summaries import EvaluationFolder


def write_scores_report(
    folder: EvaluationFolder, curve: Roc, scores: np.ndarray, genuine: np.ndarray
) -> Path:
    record = folder.record()
    figures = record["figures"]
    keys = ("eer", "eer_low", "eer_high", "auc", "auc_low", "auc_high", *MORE_FIGURES)
    histograms = plots.Plot("scores", [partial(plots.histograms, scores, genuine, "Score")])
    sections = [
        Section(
            "Figures",
            [Table("figures", [figures], keys), "Cllr reads the scores as natural-log likelihood ratios."],
        ),
        Section("Curves", [curve_plot({"scores": (curve.fmr, curve.fnmr)}), histograms]),
    ]
    lead = f"{figures['genuine']:,} genuine and {figures['impostor']:,} impostor scores."
    return Page("Evaluation of scores", lead, [], sections, record_facts(record)).write(folder.path)
