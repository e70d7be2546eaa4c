"""The report of `evaluate`, in its three forms: verification, identification and UERC 2023."""

from functools import partial
from pathlib import Path

from earsweep.evaluation.intervals import WITH_INTERVALS
from earsweep.reporting import plots
from earsweep.reporting.figures import Draw, Plot
from earsweep.reporting.groups_section import group_sections
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.pairs import stored_galleries
from earsweep.reporting.sweep_page import MORE_METRICS
from earsweep.reporting.tables import Table
from earsweep.store.folder import Record
from earsweep.store.measurements import EvaluationFolder
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import Group


def _left_out(metrics: Record) -> list[str]:
    """Say what is in no figure, without naming a sample."""
    notices = TrainingOverlap.of([metrics]).notices()
    if skipped := len(metrics["skipped"]):
        notices.append(f"{skipped:,} template(s) are in no figure. skipped.csv lists them, with the reasons.")
    return notices


def _answer(metrics: Record) -> str:
    text = f"The EER is {metrics['eer']:.2%}"
    if metrics["eer_low"] is not None:
        text += f" (95% interval: {metrics['eer_low']:.2%} to {metrics['eer_high']:.2%})"
    text += f", on {metrics['genuine']:,} genuine and {metrics['impostor']:,} impostor comparisons."
    for power, share in ((3, "0.1%"), (2, "1%")):
        if (fnmr := metrics[f"fnmr_at_1e_{power}"]) is not None:
            return f"{text} At an FMR of {share}, {fnmr:.2%} of the genuine pairs are missed."
    return text


def _quality_section(curve: list[Record], worst: list[Record], folder: Path) -> Section:
    """Show the error-versus-discard curve, and the worst images."""
    discarded = [100 * point["discarded"] for point in curve]
    series = {
        "lowest quality first": (discarded, [100 * point["fnmr"] for point in curve]),
        "at random, on average": (discarded, [100 * curve[0]["fnmr"]] * len(curve)),
    }
    plot = Plot("discard", [partial(plots.lines, series, "Images discarded (%)", "FNMR (%)")])
    note = "The threshold stays at that of the EER. `embed --min-quality` takes the limits of this table."
    entries = [(f"{image['quality']:.3f}\n{image['name']}", [image["file"]]) for image in worst]
    galleries = stored_galleries(folder, {"Lowest quality": entries})
    return Section("Quality", [plot, note, Table("discard", curve), *galleries])


def _verification_page(record: Record, data: Record, folder: Path, pictures: bool) -> Page:
    metrics = record["figures"]
    note = (
        f"The threshold at the EER is {metrics['threshold_at_eer']:.9g}. "
        "Cllr reads the scores as natural-log likelihood ratios."
    )
    histograms = Plot("scores", [partial(plots.histograms, data["histograms"], "Score")])
    groups = [Group(**line) for line in data.get("groups", ())]
    sections = [
        Section("Curves", [plots.roc_and_det({"scores": data["roc"]}), histograms]),
        Section("Metrics", [Table("figures", [metrics], (*WITH_INTERVALS, *MORE_METRICS)), note]),
        *group_sections(groups, record["settings"]["fmr"], "Error rates"),
    ]
    if "discard" in data:
        sections.append(_quality_section(data["discard"], data["worst"] if pictures else [], folder))
    notices = _left_out(metrics)
    if metrics["failed"]:
        notices.append(
            f"{metrics['failed']:,} comparison(s) have no score. They count as non-matches, and are drawn "
            "at the worst score."
        )
    return Page("Evaluation of scores", _answer(metrics), notices, sections, record_facts(record))


def _identification_page(record: Record, data: Record) -> Page:
    metrics = record["figures"]
    keys = [key for key in metrics if key not in ("cmc", "skipped")]
    note = (
        "A subject's score is that of its best entry, and a tie counts against the probe. "
        "An FNIR is given where the FPIR allows ten strangers."
    )
    panels: list[Draw] = []
    tables = []
    if cmc := metrics["cmc"]:
        panels.append(partial(plots.cmc_curves, {"mated probes": cmc}))
        tables.append(Table("cmc", [{"k": k, "rank_k": share} for k, share in enumerate(cmc, 1)]))
    if curve := data["fnir"]:
        panels.append(partial(plots.fnir_against_fpir, curve))
        tables.append(Table("fnir", curve))
    sections = [Section("Metrics", [Table("figures", [metrics], keys), note])]
    if panels:
        sections += [Section("Curves", [Plot("curves", panels)]), Section("Points", tables, folded=True)]
    lead = (
        f"There are {metrics['mated']:,} mated and {metrics['non_mated']:,} non-mated probes, "
        f"against {metrics['entries']:,} entries of {metrics['subjects']:,} subjects."
    )
    if cmc:
        lead = f"{cmc[0]:.2%} of the mated probes find their own subject first. {lead}"
    return Page("Identification", lead, data["notices"] + _left_out(metrics), sections, record_facts(record))


def _uerc_page(record: Record) -> Page:
    metrics = record["figures"]
    parts = [Table("uerc", metrics["groups"])]
    if metrics["gini"] is not None:
        parts.append(Table("ranking", [metrics], ("gini", "ranking")))
    lead = (
        f"The EER is {metrics['eer']:.2%} and rank-1 is {metrics['rank1']:.2%}, as the challenge's kit "
        "defines them: each image against each subject's best other image, and one ROC per subject. They "
        "look far better than figures of all pairs, and do not compare with those."
    )
    sections = [Section("Metrics", parts)]
    return Page("UERC 2023's figures", lead, _left_out(metrics), sections, record_facts(record))


def write_evaluation_report(folder: EvaluationFolder, pictures: bool = True) -> Path:
    """Write the `report.html` of `evaluate` and the `skipped.csv` that it cites. Returns the page's path."""
    record = folder.record()
    if "gini" in record["figures"]:
        page = _uerc_page(record)
    elif "cmc" in record["figures"]:
        page = _identification_page(record, folder.report_data())
    else:
        page = _verification_page(record, folder.report_data(), folder.path, pictures)
    folder.save_skipped()
    return page.write(folder.path)
