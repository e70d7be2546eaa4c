"""The reports of a training, and of a table of trainings."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from earsweep.reporting import plots
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.tables import Table
from earsweep.store.training import TableFolder, TrainingFolder

_ROWS = {"resize": "None (baseline)", "mask": "Background masking", "fan": "Fan"}


def write_training_report(folder: TrainingFolder) -> Path:
    record = folder.record()
    history, made = record["history"], record["identity"]
    epochs = [entry["epoch"] for entry in history]
    panels = [
        partial(plots.lines, {label: (epochs, [entry[key] for entry in history])}, "Epoch", name)
        for key, name, label in (("loss", "CosFace loss", "training"), ("auc", "AUC", "held-out people"))
        if history[0][key] is not None
    ]
    lead = (
        f"{record['images']:,} images of {record['classes']:,} classes, alignment {made['align']}, "
        f"orientation "
        f"{made['orient']}, seed {made['seed']}. {record['held_out']:,} images of other people validate."
    )
    best = (
        f"model.pt is epoch {record['best']['epoch']}. It was chosen on the held-out people, "
        f"so test it on others."
    )
    sections = [
        Section("Curves", [plots.Plot("curves", panels), best]),
        Section("Epochs", [Table("history", history)], folded=True),
    ]
    return Page(f"Training of {made['arch']}", lead, [], sections, record_facts(record)).write(folder.path)


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """Half the width of Student's 95% interval of the mean; None for one value."""
    count = len(values)
    margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5) if count > 1 else None
    return float(np.mean(values)), margin


def write_table_report(folder: TableFolder) -> Path:
    record, aucs = folder.record(), defaultdict(list)
    for cell in record["cells"]:
        aucs[cell["model"], cell["row"], cell["test"]].append(cell["auc"])
    settings, tests = record["settings"], list(dict.fromkeys(test for _, _, test in aucs))
    lines, means = [], []
    for model, row in product(settings["archs"], settings["rows"]):
        lines.append({"model": model, "map_type": _ROWS.get(row, f"{row.capitalize()} maps")})
        for test in tests:
            mean, margin = mean_and_margin(aucs[model, row, test])
            lines[-1][f"AUC on {test}"] = f"{mean:.4f}" + (
                "" if margin is None else f" \N{PLUS-MINUS SIGN} {margin:.4f}"
            )
            means.append({"model": model, "row": row, "test": test, "auc": mean, "margin": margin})
    note = (
        f"The mean all-pairs AUC of {settings['repeats']} seed(s), with Student's 95% interval of that mean. "
        "It shows the chance in training, not that in the choice of test people."
    )
    sections = [
        Section("Table I", [Table("table-1", lines), note]),
        Section("The same, as numbers", [Table("means", means)], folded=True),
        Section("Every training", [Table("trainings", record["cells"])], folded=True),
    ]
    lead = (
        f"Trained on {record['images']:,} images for {settings['epochs']} epochs. "
        f"Each training has its own report, in runs/."
    )
    return Page("PaW-ViT table", lead, record["notices"], sections, record_facts(record)).write(folder.path)
