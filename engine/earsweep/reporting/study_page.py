"""The report of a study: the layer-sweep paper's Tables II and III, and its Figures 3 to 6."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from earsweep.reporting import plots
from earsweep.reporting.fusion_page import Grid, short_name
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.plots import Plot
from earsweep.reporting.sweep_page import counts, row_notices
from earsweep.reporting.tables import Table
from earsweep.scoring.norms import NORMS
from earsweep.store.folder import Record
from earsweep.store.rows import Row, best_rows
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder, StudyFolder


def _fusion_line(home: Path, entry: Record) -> dict[str, Any]:
    alone = FusionFolder(home / entry["alone"]).record()
    cnn, vit = (Row(**alone["candidates"][index]) for index in alone["best"]["rows"])
    line: dict[str, Any] = {
        "cnn": short_name(cnn.model),
        "vit": short_name(vit.model),
        "cnn_layer": cnn.layer,
        "vit_layer": vit.layer,
    }
    line |= {"learnables": alone["best"]["learnables"], "cnn_eer": cnn.eer, "vit_eer": vit.eer}
    line |= {
        "fused_eer": alone["eer_in_sample"],
        "fused_eer_nested": alone["eer_nested"],
        "exact": alone["exact"],
    }
    if "joined" in entry:
        joined = FusionFolder(home / entry["joined"]).record()
        line |= {
            "with_handcrafted_eer": joined["eer_in_sample"],
            "with_handcrafted_eer_nested": joined["eer_nested"],
        }
        line["exact"] = line.pop("exact") and joined["exact"]
    return line


def _slices(
    grids: Mapping[tuple[str, str], Grid], best: Mapping[str, Row], vits: Sequence[str]
) -> list[plots.Draw]:
    """Each CNN's best layer, fused with every layer of each ViT."""
    panels: list[plots.Draw] = []
    for vit in vits:
        series = {}
        for (cnn, other), grid in grids.items():
            if other == vit:
                eer = 100 * grid.eer[grid.axes[0].index(best[cnn])]
                series[f"{short_name(cnn)} {best[cnn].layer}"] = ([row.depth for row in grid.axes[1]], eer)
        panels.append(partial(plots.lines, series, f"Depth in {short_name(vit)}", "EER (%)"))
    return panels


def write_study_report(folder: StudyFolder) -> Path:
    record, home = folder.record(), folder.path
    settings, runs = (
        record["settings"],
        {model: RunFolder(home / out) for model, out in record["runs"].items()},
    )
    rows = {model: [row for row, _ in run.all_rows()] for model, run in runs.items()}
    networks = {model: rows[model] for model in (*settings["cnns"], *settings["vits"])}
    best = {
        model: best_rows(
            [row for row in found if row.norm == settings["fuse_norm"] or row.norm not in NORMS], 1
        )[0]
        for model, found in rows.items()
    }
    singles: list[dict[str, Any]] = [
        {"system": short_name(model), "eer": row.eer, "exact": row.exact}
        | (
            {"layer": row.layer, "depth": row.depth, "learnables": row.learnables}
            if model in networks
            else {}
        )
        for model, row in best.items()
    ]
    if record["handcrafted"]:
        together = FusionFolder(home / record["handcrafted"]).record()
        line = {"system": "handcrafted, fused", "eer": together["eer_in_sample"], "exact": together["exact"]}
        singles.insert(len(rows) - len(networks), line | {"eer_nested": together["eer_nested"]})

    keys = ("system", "eer", "eer_nested", "layer", "depth", "learnables", "exact")
    sections = [
        Section(
            f"Table II: each system's best layer under {settings['fuse_norm']}",
            [Table("table-2", singles, keys)],
        )
    ]
    for limit in dict.fromkeys(entry["limit"] for entry in record["fusions"]):
        lines = [_fusion_line(home, entry) for entry in record["fusions"] if entry["limit"] == limit]
        title = (
            f"Table III: the best fusions of at most {limit:,} learnables"
            if limit
            else "Table III: the best fusions"
        )
        note = (
            "Nested figures are on people that the choice never saw. The others are in-sample, "
            "as in the paper."
        )
        sections.append(Section(title, [Table("table-3-small" if limit else "table-3", lines), note]))

    grids = {
        tuple(e["models"]): Grid.of(FusionFolder(home / e["alone"]))
        for e in record["fusions"]
        if not e["limit"]
    }
    depth = [
        partial(plots.eer_against_depth, found, title=short_name(model)) for model, found in networks.items()
    ]
    sizes = [
        partial(
            plots.learnables_against_depth, {short_name(model): rows[model] for model in settings[family]}
        )
        for family in ("cnns", "vits")
    ]
    maps = Plot("figure-5", [grid.panel for grid in grids.values()], len(settings["vits"]), 3)
    sections += [
        Section("Figure 3: EER against depth", [Plot("figure-3", depth)]),
        Section("Figure 4: learnables against depth", [Plot("figure-4", sizes)]),
        Section("Figure 5: every pair of layers", [maps]),
        Section(
            "Figure 6: each CNN's best layer with every ViT layer",
            [Plot("figure-6", _slices(grids, best, settings["vits"]), 3)],
        ),
    ]
    lead = (
        counts(next(iter(runs.values())).record())
        + " Each sweep and fusion has its own report, in runs/ and fusions/."
    )
    notices = list(row_notices([row for found in rows.values() for row in found]))
    return Page("Layer-sweep study", lead, notices, sections, record_facts(record)).write(home)
