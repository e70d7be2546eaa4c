"""The reports of a training, and of a table of trainings."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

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


def _table_answer(means: Sequence[Mapping[str, Any]], tests: Sequence[str]) -> str:
    """Name the best cell of each test set, and say how far the seeds alone move it."""
    best = [max((line for line in means if line["test"] == test), key=itemgetter("auc")) for test in tests]
    cells = (f"{line['model']} with {line['row']} on {line['test']} ({line['auc']:.4f})" for line in best)
    answer = f"The highest mean AUC is that of {', and of '.join(cells)}. "
    if best[0]["margin"] is None:
        remedy = "raise --repeats before you compare cells"
        return answer + f"One seed cannot tell a real gap from chance, so {remedy}."
    margin = max(line["margin"] for line in best)
    return answer + f"The seeds leave that uncertain by up to {margin:.4f}, so smaller gaps may be chance."


def write_table_report(folder: TableFolder) -> Path:
    """Write the `report.html` of `table`, with the mean AUC over seeds, and return its path."""
    record = folder.record()
    settings, means = record["settings"], folder.means()
    tests = list(dict.fromkeys(line["test"] for line in means))
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for mean in means:
        model, row = mean["model"], mean["row"]
        label = _ROWS.get(row, f"{row.capitalize()} maps")
        line = lines.setdefault((model, row), {"model": model, "map_type": label})
        interval = "" if mean["margin"] is None else f" \N{PLUS-MINUS SIGN} {mean['margin']:.4f}"
        line[f"AUC on {mean['test']}"] = f"{mean['auc']:.4f}{interval}"
    note = (
        f"The mean all-pairs AUC of {settings['repeats']} seed(s), with Student's 95% interval of that mean. "
        "It reflects the randomness of training, not that of the choice of test people."
    )
    epochs = sorted({cell["epochs"] for cell in record["cells"]})
    about = f"Trained on {record['images']:,} images for {' or '.join(map(str, epochs))} epochs. "
    about += "Each training has its own report, in runs/."
    sections = [
        Section("Table I", [Table("table-1", [*lines.values()]), note, about]),
        Section("The same, as numbers", [Table("means", means)], folded=True),
        Section("Every training", [Table("trainings", record["cells"])], folded=True),
    ]
    lead = _table_answer(means, tests)
    return Page("PaW-ViT table", lead, record["notices"], sections, record_facts(record)).write(folder.path)
