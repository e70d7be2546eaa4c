"""The reports of a training, and of a table of trainings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit

from earsweep.reporting import plots
from earsweep.reporting.figures import Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.tables import Table
from earsweep.store.folder import Record
from earsweep.store.training import FINE_TUNE, TableFolder, TrainingFolder

_ROWS = {
    "resize": "None (baseline)",
    "mask": "Background masking",
    "fan": "Fan",
    "axis-fan": "Fan from the long axis",
}


def _training_answer(record: Record) -> str:
    """Say which epoch was kept, what it is worth on other people, and what to do next."""
    best, epochs = record["best"], len(record["history"])
    kept = f"model.pt is epoch {best['epoch']} of {epochs}"
    step = "run `embed` and `evaluate` on other people"
    if best["eer"] is None:
        return f"{kept}. No people were held out, so nothing here says how good it is. To find out, {step}."
    worth = f"On the held-out people its EER is {best['eer']:.2%}, and its AUC {best['auc']:.4f}"
    if record["identity"]["recipe"] == FINE_TUNE or epochs == 1:
        return f"{kept}. {worth}. For a figure on another set, {step}."
    return f"{kept}. {worth}, but they also chose that epoch. For a figure to publish, {step}."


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
    about = (
        f"{record['images']:,} images of {record['classes']:,} classes, alignment {identity['align']}, "
        f"orientation {identity['orient']}, seed {identity['seed']}. "
        f"{record['held_out']:,} images of other people validate."
    )
    curves = Section("Curves", [Plot("curves", panels), about])
    sections = [curves, Section("Epochs", [Table("history", history)], folded=True)]
    title = f"Training of {identity['arch']}"
    return Page(title, _training_answer(record), [], sections, record_facts(record)).write(folder.path)


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean, and half the width of its 95% Student interval, which is None for one value."""
    count = len(values)
    margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5) if count > 1 else None
    return float(np.mean(values)), margin


def _table_answer(means: Sequence[Mapping[str, Any]], tests: Sequence[str]) -> str:
    """Name the best cell of each test set, and say how far the seeds alone move it."""
    best = [max((line for line in means if line["test"] == test), key=itemgetter("auc")) for test in tests]
    cells = (f"{line['model']} with {line['row']} on {line['test']} ({line['auc']:.4f})" for line in best)
    answer = f"The highest mean AUC is that of {', and of '.join(cells)}. "
    if best[0]["margin"] is None:
        return (
            answer
            + "One seed cannot tell a real gap from chance, so raise --repeats before you compare cells."
        )
    margin = max(line["margin"] for line in best)
    return answer + f"The seeds leave that uncertain by up to {margin:.4f}, so smaller gaps may be chance."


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
    epochs = sorted({cell["epochs"] for cell in record["cells"]})
    about = f"Trained on {record['images']:,} images for {' or '.join(map(str, epochs))} epochs. "
    about += "Each training has its own report, in runs/."
    sections = [
        Section("Table I", [Table("table-1", lines), note, about]),
        Section("The same, as numbers", [Table("means", means)], folded=True),
        Section("Every training", [Table("trainings", record["cells"])], folded=True),
    ]
    lead = _table_answer(means, tests)
    return Page("PaW-ViT table", lead, record["notices"], sections, record_facts(record)).write(folder.path)
