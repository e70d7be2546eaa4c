"""The report of a fusion."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.evaluation.curve import bin_scores
from earsweep.reporting import plots
from earsweep.reporting.figures import Draw, Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.sweep_page import MORE_METRICS, counts, row_notices
from earsweep.reporting.tables import Table
from earsweep.store.rows import Row
from earsweep.store.summaries import FusionFolder


def short_names(models: Iterable[str]) -> dict[str, str]:
    """Strip the publisher and the weights' tag from each model's name, unless two would then read alike."""
    short = {model: re.split(r"[/\\]", model)[-1].partition(".")[0].removeprefix("hf:") for model in models}
    counts = Counter(short.values())
    return {model: name if name and counts[name] == 1 else model for model, name in short.items()}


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
        names = short_names(rows[0].model for rows in self.axes)
        return partial(plots.heat_map, self.eer, depths, [names[rows[0].model] for rows in self.axes])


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


def _answer(record: Mapping[str, Any], fused: Sequence[Row]) -> str:
    """Say which fusion is best, what it is worth on new people, and whether it beats one layer."""
    names = short_names(row.model for row in fused)
    *others, last = (
        row.layer if row.layer == row.model else f"{row.layer} of {names[row.model]}" for row in fused
    )
    best = f"The best fusion joins {', '.join(others)} and {last}" if others else f"The best row is {last}"
    if record["eer_nested"] is None:
        return (
            f"{best}, with an EER of {record['eer_in_sample']:.2%} on the pairs that chose and fitted it. "
            "There are too few people to say what it is worth on new ones, so add more before you publish."
        )
    answer = f"{best}. On new people, a fusion chosen in this way has an EER of {record['eer_nested']:.2%}."
    if not (gain := record["nested_gain"]):
        return answer
    single = f"the best single layer's {record['eer_nested_single']:.2%}"
    if gain["p"] >= 0.05:
        return f"{answer} That cannot be told from {single}, so one layer will do."
    if gain["gap"] < 0:
        return f"{answer} That is worse than {single}, so use one layer."
    return f"{answer} That beats {single}, and `fit --from` makes an encoder of it."


def write_fusion_report(folder: FusionFolder) -> Path:
    """Write a fusion's `report.html`, with its tables and plots, and return its path."""
    record, search = folder.record(), folder.search()
    rows = [Row(**row) for row in record["candidates"]]
    best = record["best"]
    low, high = record["eer_nested_interval"] or (None, None)
    headline = {"eer_nested": record["eer_nested"], "eer_low": low, "eer_high": high}
    headline |= {key: record[key] for key in ("eer_nested_single", "cllr_nested", "eer_in_sample")}
    fused = [rows[index] for index in best["rows"]]
    weights = [
        {"row": row.label, "weight": weight, "eer": row.eer, "learnables": row.learnables}
        for row, weight in zip(fused, best["weights"], strict=True)
    ]
    result: list[Any] = [
        counts(record),
        Table("headline", [headline]),
        "The nested EER is the one to publish: each fold of people is measured with the layers and weights "
        "that the other folds chose. Its 95% interval resamples people, and allows for the choice. "
        "The in-sample EER fits, selects and tests on the same pairs, as the layer-sweep paper does.",
    ]
    if gain := record["nested_gain"]:
        gap, low, high = (100 * gain[key] for key in ("gap", "low", "high"))
        result.append(
            f"Against the best single row, chosen in the same folds, the fusion gains {gap:.2f} "
            f"points of EER ({low:.2f} to {high:.2f}), p = {gain['p']:.3f}."
        )
    if record["folds"]:
        folds = [{"fold": number, **fold} for number, fold in enumerate(record["folds"], 1)]
        result.append(Table("folds", folds))
    scores = partial(
        plots.histograms, bin_scores(search["scores"], search["genuine"]), "Log likelihood ratio"
    )
    winner: list[Any] = [
        Table("weights", [*weights, {"row": "offset", "weight": best["offset"]}]),
        Table("best", [best], ("eer", "auc", *MORE_METRICS)),
        plots.roc_and_det({"fusion": (search["fmr"], search["fnmr"])}),
        Plot("scores", [scores]),
    ]
    sections = [Section("Result", result), Section("The best fusion, in-sample", winner)]
    if record["combinations"] > 1:
        sections += _search_sections(folder, search, rows)

    notices = list(row_notices(rows, [record]))
    if not record["exact"]:
        sample = f"a sample of {record['trials']:,} pairs"
        notices.append(f"These metrics are estimates from the trial list, {sample}.")
    names = short_names(row.model for row in rows)
    title = "Fusion of " + ", ".join(names.values())
    page = Page(title, _answer(record, fused), notices, sections, record_facts(record), [*names])
    return page.write(folder.path)
