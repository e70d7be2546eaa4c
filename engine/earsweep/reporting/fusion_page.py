"""The report of a fusion."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.reporting import plots
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.plots import Plot
from earsweep.reporting.sweep_page import MORE_METRICS, counts, curve_plot, row_notices
from earsweep.reporting.tables import Table
from earsweep.store.rows import Row
from earsweep.store.summaries import FusionFolder


def short_name(model: str) -> str:
    """Without the publisher and the weights' tag."""
    return model.rpartition("/")[2].partition(".")[0].removeprefix("hf:") or model


@dataclass(frozen=True)
class Grid:
    """The EER of each pair of rows under the winner's two norms. With more runs, the best over the others."""

    eer: np.ndarray  # [len(axes[0]), len(axes[1])], NaN where not tried
    axes: Sequence[Sequence[Row]]

    @classmethod
    def of(cls, folder: FusionFolder) -> "Grid":
        record, search = folder.record(), folder.search()
        rows = [Row(**row) for row in record["candidates"]]
        pairs, eer, best = search["combinations"][:, :2], search["eer"], record["best"]["rows"][:2]
        if len(record["settings"]["runs"]) == 1 and record["identity"]["rows_per_run"][0] > 1:
            pairs, eer = np.vstack([pairs, pairs[:, ::-1]]), np.r_[eer, eer]
        norms = np.array([row.norm for row in rows])
        kept = (norms[pairs] == norms[best]).all(1)
        (down, row), (across, column) = (np.unique(side, return_inverse=True) for side in pairs[kept].T)
        grid = np.full((len(down), len(across)), np.nan)
        np.fmin.at(grid, (row, column), eer[kept])
        return cls(grid, [[rows[index] for index in side] for side in (down, across)])

    @property
    def panel(self) -> plots.Draw:
        depths = [[row.depth for row in rows] for rows in self.axes]
        return partial(plots.heat_map, self.eer, depths, [short_name(rows[0].model) for rows in self.axes])


def write_fusion_report(folder: FusionFolder) -> Path:
    record, search = folder.record(), folder.search()
    rows, best = [Row(**row) for row in record["candidates"]], record["best"]
    low, high = record["eer_nested_interval"] or (None, None)
    headline = {"eer_nested": record["eer_nested"], "eer_low": low, "eer_high": high}
    headline |= {"cllr_nested": record["cllr_nested"], "eer_in_sample": record["eer_in_sample"]}
    parts = [
        {
            "row": rows[index].label,
            "weight": weight,
            "eer": rows[index].eer,
            "learnables": rows[index].learnables,
        }
        for index, weight in zip(best["rows"], best["weights"], strict=True)
    ]
    result: list[Any] = [
        Table("headline", [headline]),
        "The nested EER is the one to publish: "
        "each fold of people is measured with the layers and weights that the "
        "other folds chose. Its 95% interval resamples people, with those choices fixed. "
        "The in-sample EER fits, "
        "selects and tests on the same pairs, as the layer-sweep paper does.",
    ]
    if record["folds"]:
        result.append(
            Table("folds", [{"fold": number, **fold} for number, fold in enumerate(record["folds"], 1)])
        )
    scores = partial(plots.histograms, search["scores"], search["genuine"], "Log likelihood ratio")
    winner: list[Any] = [
        Table("weights", [*parts, {"row": "offset", "weight": best["offset"]}]),
        Table("best", [best], ("eer", "auc", *MORE_METRICS)),
        curve_plot({"fusion": (search["fmr"], search["fnmr"])}),
        Plot("scores", [scores], height=2.8),
    ]
    sections = [Section("Result", result), Section("The best fusion, in-sample", winner)]
    if record["combinations"] > 1:
        learnables, eer = search["learnables"], search["eer"]
        on_front = [
            {
                "layers": " + ".join(rows[row].label for row in search["combinations"][index]),
                "learnables": int(learnables[index]),
                "eer_in_sample": float(eer[index]),
            }
            for index in plots.front(learnables, eer)
        ]
        panels: list[plots.Draw] = [
            Grid.of(folder).panel,
            partial(plots.eer_against_learnables, learnables, eer),
        ]
        top = [row | {"layers": row["layers"].replace("+", " + ")} for row in record["top"][:10]]
        note = (
            "In the table, EER is with weights fitted on other people. "
            "The plots show in-sample EER on the trial "
            "list: of logistic fits for the best combinations, and of Fisher's weights for the rest."
        )
        sections.append(
            Section(
                f"All {record['combinations']:,} combinations",
                [Plot("search", panels), Table("top", top), note],
            )
        )
        sections.append(
            Section("The front of EER against learnables", [Table("front", on_front)], folded=True)
        )

    notices = list(row_notices(rows))
    if not record["exact"]:
        notices.append(
            f"These figures are estimates from the trial list, a sample of {record['trials']:,} pairs."
        )
    if record["eer_nested"] is None:
        notices.append("There are too few people for folds, so there is no nested figure.")
    title = "Fusion of " + ", ".join(dict.fromkeys(short_name(row.model) for row in rows))
    return Page(title, counts(record), notices, sections, record_facts(record)).write(folder.path)
