"""The report of `evaluate` with a gallery."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from earsweep.reporting import plots
from earsweep.reporting.figures import Draw, Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.scores_page import left_out_notices
from earsweep.reporting.tables import Table
from earsweep.store.summaries import EvaluationFolder


def write_identification_report(
    folder: EvaluationFolder, curve: Sequence[Mapping[str, float]], notices: Sequence[str]
) -> Path:
    """Write a `report.html` with the CMC curve and FNIR against FPIR, and return its path."""
    record = folder.record()
    metrics = record["figures"]
    keys = [key for key in metrics if key not in ("cmc", "skipped")]
    note = (
        "A subject's score is that of its best entry, and a tie counts against the probe. "
        "An FNIR is given where the FPIR allows ten strangers."
    )
    panels: list[Draw] = []
    tables = []
    if cmc := metrics["cmc"]:
        series = {"mated probes": (range(1, len(cmc) + 1), [100 * share for share in cmc])}
        panels.append(partial(plots.lines, series, "Rank", "Identified (%)", title="CMC"))
        tables.append(Table("cmc", [{"k": k, "rank_k": share} for k, share in enumerate(cmc, 1)]))
    if curve:
        panels.append(partial(plots.fnir_against_fpir, curve))
        tables.append(Table("fnir", curve))
    sections = [Section("Metrics", [Table("figures", [metrics], keys), note])]
    if panels:
        sections += [
            Section("Curves", [Plot("curves", panels)]),
            Section("Points", tables, folded=True),
        ]
    lead = (
        f"There are {metrics['mated']:,} mated and {metrics['non_mated']:,} non-mated probes, "
        f"against {metrics['entries']:,} entries of {metrics['subjects']:,} subjects."
    )
    if cmc:
        lead = f"{cmc[0]:.2%} of the mated probes find their own subject first. {lead}"
    notices = [*notices, *left_out_notices(folder, metrics)]
    return Page("Identification", lead, notices, sections, record_facts(record)).write(folder.path)
