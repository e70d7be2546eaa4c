"""The report of a fusion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.reporting import plots
from earsweep.reporting.figures import Draw, Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.sweep_page import MORE_METRICS, counts, curve_plot, row_notices
from earsweep.reporting.tables import Table
from earsweep.store.rows import Row
from earsweep.store.summaries import FusionFolder


def short_name(model: str) -> str:
    """Strip the publisher and the weights' tag from a model's name."""
    return model.rpartition("/")[2].partition(".")[0].removeprefix("hf:") or model


@dataclass(frozen=True)
class Grid:
    """The EER of each pair of rows under the best fusion's norms, minimised over any further runs."""

    eer: np.ndarray  # [len(axes[0]), len(axes[1])], NaN where not tried
    axes: Sequence[Sequence[Row]]

    @classmethod
    def of(cls, folder: FusionFolder) -> "Grid":
        record, search = folder.record(), folder.search()
        rows = [Row(**row) for row in record["candidates"]]
        pairs = search["combinations"][:, :2]
        eer = search["eer"]
        best = record["best"]["rows"][:2]
        if len(record["settings"]["runs"]) == 1 and record["identity"]["rows_per_run"][0] > 1:
            pairs, eer = np.vstack([pairs, pairs[:, ::-1]]), np.r_[eer, eer]
        norms = np.array([row.norm for row in rows])
        same_norms = (norms[pairs] == norms[best]).all(1)
        (down, row), (across, column) = (np.unique(side, return_inverse=True) for side in pairs[same_norms].T)
        grid = np.full((len(down), len(across)), np.nan)
        np.fmin.at(grid, (row, column), eer[same_norms])
        return cls(grid, [[rows[index] for index in side] for side in (down, across)])

    @property
    def panel(self) -> Draw:
        depths = [[row.depth for row in rows] for rows in self.axes]
        return partial(plots.heat_map, self.eer, depths, [short_name(rows[0].model) for rows in self.axes])


def _search_sections(folder: FusionFolder, search: Mapping[str, Any], rows: list[Row]) -> list[Section]:
    """Make the sections on all combinations that were tried, and on their Pareto front."""
    record = folder.record()
    learnables, eer = search["learnables"], search["eer"]
    front = []
    for index in plots.pareto_front(learnables, eer):
        layers = " + ".join(rows[row].label for row in search["combinations"][index])
        size = int(learnables[index])
        front.append({"layers": layers, "learnables": size, "eer_in_sample": float(eer[index])})
    plot = Plot("search", [Grid.of(folder).panel, partial(plots.eer_against_learnables, learnables, eer)])
    top = [row | {"layers": row["layers"].replace("+", " + ")} for row in record["top"][:10]]
    note = (
        "In the table, EER is with weights fitted on other people. The plots show in-sample EER on the trial "
        "list: of logistic fits for the best combinations, and of Fisher's weights for the rest."
    )
    return [
        Section(f"All {record['combinations']:,} combinations", [plot, Table("top", top), note]),
        Section("The Pareto front of EER against learnables", [Table("front", front)], folded=True),
    ]


def write_fusion_report(folder: FusionFolder) -> Path:
    """Write a fusion's `report.html`, with its tables and plots, and return its path."""
    record, search = folder.record(), folder.search()
    rows = [Row(**row) for row in record["candidates"]]
    best = record["best"]
    low, high = record["eer_nested_interval"] or (None, None)
    headline = {"eer_nested": record["eer_nested"], "eer_low": low, "eer_high": high}
    headline |= {"eer_nested_single": record.get("eer_nested_single")}
    headline |= {"cllr_nested": record["cllr_nested"], "eer_in_sample": record["eer_in_sample"]}
    fused = [rows[index] for index in best["rows"]]
    weights = [
        {"row": row.label, "weight": weight, "eer": row.eer, "learnables": row.learnables}
        for row, weight in zip(fused, best["weights"], strict=True)
    ]
    result: list[Any] = [
        Table("headline", [headline]),
        "The nested EER is the one to publish: each fold of people is measured with the layers and weights "
        "that the other folds chose. Its 95% interval resamples people, with those choices fixed. "
        "The in-sample EER fits, selects and tests on the same pairs, as the layer-sweep paper does.",
    ]
    if gain := record.get("nested_gain"):
        gap, low, high = (100 * gain[key] for key in ("gap", "low", "high"))
        result.append(
            f"Against the best single row, chosen in the same folds, the fusion lowers the EER by {gap:.2f} "
            f"points ({low:.2f} to {high:.2f}), p = {gain['p']:.3f}."
        )
    if record["folds"]:
        folds = [{"fold": number, **fold} for number, fold in enumerate(record["folds"], 1)]
        result.append(Table("folds", folds))
    scores = partial(plots.histograms, search["scores"], search["genuine"], "Log likelihood ratio")
    winner: list[Any] = [
        Table("weights", [*weights, {"row": "offset", "weight": best["offset"]}]),
        Table("best", [best], ("eer", "auc", *MORE_METRICS)),
        curve_plot({"fusion": (search["fmr"], search["fnmr"])}),
        Plot("scores", [scores]),
    ]
    sections = [Section("Result", result), Section("The best fusion, in-sample", winner)]
    if record["combinations"] > 1:
        sections += _search_sections(folder, search, rows)

    notices = list(row_notices(rows))
    if not record["exact"]:
        sample = f"a sample of {record['trials']:,} pairs"
        notices.append(f"These metrics are estimates from the trial list, {sample}.")
    if record["eer_nested"] is None:
        notices.append("There are too few people for folds, so there is no nested EER.")
    title = "Fusion of " + ", ".join(dict.fromkeys(short_name(row.model) for row in rows))
    return Page(title, counts(record), notices, sections, record_facts(record)).write(folder.path)
