"""The report of a study: the layer-sweep paper's Tables II and III, and its Figures 3 to 6."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from earsweep.core.norms import NORMS
from earsweep.reporting import plots
from earsweep.reporting.figures import Draw, Plot
from earsweep.reporting.fusion_page import Grid, short_names
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.sweep_page import counts, row_notices
from earsweep.reporting.tables import Table
from earsweep.store.folder import Record
from earsweep.store.rows import Row, best_rows
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder, StudyFolder


def _fusion_line(root: Path, entry: Record, names: Mapping[str, str]) -> dict[str, Any]:
    """Make the line of Table III for one CNN and one ViT."""
    alone = FusionFolder(root / entry["alone"]).record()
    cnn, vit = (Row(**alone["candidates"][index]) for index in alone["best"]["rows"])
    line: dict[str, Any] = {"cnn": names[entry["models"][0]], "vit": names[entry["models"][1]]}
    line |= {"cnn_layer": cnn.layer, "vit_layer": vit.layer, "learnables": alone["best"]["learnables"]}
    line |= {"cnn_eer": cnn.eer, "vit_eer": vit.eer}
    line |= {"fused_eer": alone["eer_in_sample"], "fused_eer_nested": alone["eer_nested"]}
    exact = alone["exact"]
    if "joined" in entry:
        joined = FusionFolder(root / entry["joined"]).record()
        line["with_handcrafted_eer"] = joined["eer_in_sample"]
        line["with_handcrafted_eer_nested"] = joined["eer_nested"]
        exact = exact and joined["exact"]
    return line | {"exact": exact}


def _fused_with_each_layer(
    vit: str, grids: Mapping[tuple[str, str], Grid], best: Mapping[str, Row], names: Mapping[str, str]
) -> Draw:
    """Make a ViT's panel: the EER of each CNN's best layer when fused with each of that ViT's layers."""
    series = {}
    for (cnn, other), grid in grids.items():
        if other == vit:
            eer = 100 * grid.eer[grid.axes[0].index(best[cnn])]
            series[f"{names[cnn]} {best[cnn].layer}"] = ([row.depth for row in grid.axes[1]], eer)
    return partial(plots.lines, series, f"Depth in {names[vit]}", "EER (%)")


def _answer(singles: Sequence[Mapping[str, Any]], fusions: Sequence[Mapping[str, Any]]) -> str:
    """Name the best layer and the best fusion, and say what the fusions are worth on new people."""
    single = min((line for line in singles if "layer" in line), key=lambda line: line["eer"])
    fusion = min(fusions, key=lambda line: line["fused_eer"])
    answer = (
        f"The best single layer is {single['layer']} of {single['system']}, with an in-sample EER of "
        f"{single['eer']:.2%}. The best fusion joins {fusion['cnn_layer']} of {fusion['cnn']} and "
        f"{fusion['vit_layer']} of {fusion['vit']}, with {fusion['fused_eer']:.2%}. "
    )
    if fusion["fused_eer_nested"] is None:
        return answer + "There are too few people to say what either is worth on new ones."
    answer += f"On new people, a fusion of these two networks has an EER of {fusion['fused_eer_nested']:.2%}"
    if len(fusions) == 1:
        return answer + "."
    nested = [line["fused_eer_nested"] for line in fusions]
    return f"{answer}, and all {len(fusions)} pairs range from {min(nested):.2%} to {max(nested):.2%}."


def write_study_report(folder: StudyFolder) -> Path:
    """Write a study's `report.html` from the folders of its sweeps and fusions, and return its path."""
    record = folder.record()
    root = folder.path
    settings = record["settings"]
    runs = {model: RunFolder(root / out) for model, out in record["runs"].items()}
    rows = {model: [row for row, _ in run.all_rows()] for model, run in runs.items()}
    networks = {model: rows[model] for model in (*settings["cnns"], *settings["vits"])}
    names = short_names(runs)
    best = {}
    singles: list[dict[str, Any]] = []
    for model, found in rows.items():
        fusable = [row for row in found if row.norm == settings["fuse_norm"] or row.norm not in NORMS]
        best[model] = row = best_rows(fusable, 1)[0]
        singles.append({"system": names[model], "eer": row.eer, "exact": row.exact})
        if model in networks:
            singles[-1] |= {"layer": row.layer, "depth": row.depth, "learnables": row.learnables}
    if record["handcrafted"]:
        together = FusionFolder(root / record["handcrafted"]).record()
        line = {"system": "handcrafted, fused", "eer": together["eer_in_sample"], "exact": together["exact"]}
        singles.insert(len(rows) - len(networks), line | {"eer_nested": together["eer_nested"]})

    keys = ("system", "eer", "eer_nested", "layer", "depth", "learnables", "exact")
    title = f"Table II: each system's best layer under {settings['fuse_norm']}"
    first_run = next(iter(runs.values())).record()
    about = f"{counts(first_run)} Each sweep and fusion has its own report, in runs/ and fusions/."
    sections = [Section(title, [Table("table-2", singles, keys), about])]
    note = "Nested EERs are on people that the choice never saw. The others are in-sample, as in the paper."
    for limit in dict.fromkeys(entry["limit"] for entry in record["fusions"]):
        lines = [_fusion_line(root, entry, names) for entry in record["fusions"] if entry["limit"] == limit]
        title = "Table III: the best fusions"
        if limit:
            title += " of early layers" if limit == "shallow" else f" of at most {limit:,} learnables"
        sections.append(Section(title, [Table("table-3-small" if limit else "table-3", lines), note]))

    unlimited = [entry for entry in record["fusions"] if not entry["limit"]]
    grids = {tuple(entry["models"]): Grid.of(FusionFolder(root / entry["alone"])) for entry in unlimited}
    depth = [partial(plots.eer_against_depth, rows[model], title=names[model]) for model in networks]
    families = [{names[model]: rows[model] for model in settings[key]} for key in ("cnns", "vits")]
    sizes = [partial(plots.learnables_against_depth, family) for family in families]
    by_vit = Plot(
        "figure-6", [_fused_with_each_layer(vit, grids, best, names) for vit in settings["vits"]], 3
    )
    maps = Plot("figure-5", [grid.panel for grid in grids.values()], len(settings["vits"]))
    sections += [
        Section("Figure 3: EER against depth", [Plot("figure-3", depth)]),
        Section("Figure 4: learnables against depth", [Plot("figure-4", sizes)]),
        Section("Figure 5: every pair of layers", [maps]),
        Section("Figure 6: each CNN's best layer with every ViT layer", [by_vit]),
    ]
    lead = _answer(singles, [_fusion_line(root, entry, names) for entry in unlimited])
    swept = (run.record() for run in runs.values())
    notices = list(row_notices([row for found in rows.values() for row in found], swept))
    return Page("Layer-sweep study", lead, notices, sections, record_facts(record)).write(root)
