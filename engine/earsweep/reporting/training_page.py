"""The reports of a training, and of a table of trainings."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from earsweep.reporting import plots
from earsweep.reporting.figures import Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.tables import Table
from earsweep.store.training import TableFolder, TrainingFolder

_ROWS = {
    "resize": "None (baseline)",
    "mask": "Background masking",
    "fan": "Fan",
    "axis-fan": "Fan from the long axis",
}


def write_training_report(folder: TrainingFolder) -> Path:
    """Write a training's `report.html`, with its curves by epoch, and return its path."""
    record = folder.record()
    history = record["history"]
    identity = record["identity"]
    epochs = [entry["epoch"] for entry in history]
    panels = [
        partial(plots.lines, {label: (epochs, [entry[key] for entry in history])}, "Epoch", name)
        for key, name, label in (("loss", "Loss", "training"), ("auc", "AUC", "held-out people"))
        if history[0][key] is not None
    ]
    lead = (
        f"{record['images']:,} images of {record['classes']:,} classes, alignment {identity['align']}, "
        f"orientation {identity['orient']}, seed {identity['seed']}. "
        f"{record['held_out']:,} images of other people validate."
    )
    epoch = record["best"]["epoch"]
    best = f"model.pt is epoch {epoch}. It was chosen on the held-out people, so test it on others."
    best = "model.pt is the last epoch." if identity.get("recipe") else best
    curves = Section("Curves", [Plot("curves", panels), best])
    sections = [curves, Section("Epochs", [Table("history", history)], folded=True)]
    title = f"Training of {identity['arch']}"
    return Page(title, lead, [], sections, record_facts(record)).write(folder.path)


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean, and half the width of its 95% Student interval, which is None for one value."""
    count = len(values)
    margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5) if count > 1 else None
    return float(np.mean(values)), margin


def write_table_report(folder: TableFolder) -> Path:
    """Write the `report.html` of `table`, with the mean AUC over seeds, and return its path."""
    record = folder.record()
    aucs = defaultdict(list)
    for cell in record["cells"]:
        aucs[cell["model"], cell["row"], cell["test"]].append(cell["auc"])
    settings = record["settings"]
    tests = list(dict.fromkeys(test for _, _, test in aucs))
    lines, means = [], []
    for model, row in product(settings["archs"], settings["rows"]):
        lines.append({"model": model, "map_type": _ROWS.get(row, f"{row.capitalize()} maps")})
        for test in tests:
            mean, margin = mean_and_margin(aucs[model, row, test])
            interval = "" if margin is None else f" \N{PLUS-MINUS SIGN} {margin:.4f}"
            lines[-1][f"AUC on {test}"] = f"{mean:.4f}{interval}"
            means.append({"model": model, "row": row, "test": test, "auc": mean, "margin": margin})
    note = (
        f"The mean all-pairs AUC of {settings['repeats']} seed(s), with Student's 95% interval of that mean. "
        "It reflects the randomness of training, not that of the choice of test people."
    )
    sections = [
        Section("Table I", [Table("table-1", lines), note]),
        Section("The same, as numbers", [Table("means", means)], folded=True),
        Section("Every training", [Table("trainings", record["cells"])], folded=True),
    ]
    epochs = sorted({cell.get("epochs", settings["epochs"]) for cell in record["cells"]})
    lead = f"Trained on {record['images']:,} images for {' or '.join(map(str, epochs))} epochs. "
    lead += "Each training has its own report, in runs/."
    return Page("PaW-ViT table", lead, record["notices"], sections, record_facts(record)).write(folder.path)
