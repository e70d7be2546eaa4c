"""The report of `bench`: its answer, each combination's figures, and plots of rate and of time by stage."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from earsweep.encoder.stages import STAGES
from earsweep.reporting import plots
from earsweep.reporting.bench_answer import bench_answer, bench_notices
from earsweep.reporting.figures import Plot
from earsweep.reporting.page import Page, Section, record_facts
from earsweep.reporting.tables import Table
from earsweep.store.benchmark import BenchFolder
from earsweep.store.folder import Record
from earsweep.store.rows import BenchLine

BARS_PER_PANEL = 6  # combinations

_SETTINGS = ("model", "size", "batch", "precision", "decoder")
_RATE_KEYS = (
    "images_per_second",
    "spread",
    "bottleneck",
    "network_images_per_second",
    "plain_images_per_second",
)
_RATES = (
    "Images/s runs from files to a written template file, through the code of `embed`. It is the median of "
    "the repeats, and the spread is their standard deviation. The network alone gets pixels on the device. "
    "The plain loop is the unchanged model behind a DataLoader, with the same batch and precision."
)
_COSTS = (
    "Latency is that of one batch through the network. The cosine is the least between a template and fp32's."
)
_RATIOS = "The ratio is this rate over the earlier one. The noise is how far two runs may differ by chance."
_STAGES = "The stages overlap, so the longest limits the rate. Reading and decoding add up, as one stage."


def _table(name: str, lines: Sequence[BenchLine], *keys: str) -> Table:
    return Table(name, [*map(asdict, lines)], (*_SETTINGS, *keys), len(_SETTINGS))


def _plots(lines: Sequence[BenchLine]) -> list[Section]:
    rates, stages = [], []
    for model in dict.fromkeys(line.model for line in lines):
        own = [line for line in lines if line.model == model]
        series: dict[str, list[tuple[int, float, float]]] = {}
        for line in sorted(own, key=lambda line: line.batch):
            point = line.batch, line.images_per_second or 0, line.spread or 0
            series.setdefault(f"{line.precision}, {line.decoder}", []).append(point)
        rates.append(partial(plots.rate_against_batch, series, model))
        for start in range(0, len(own), BARS_PER_PANEL):
            some = own[start : start + BARS_PER_PANEL]
            times = {stage: [getattr(line, f"{stage}_ms") for line in some] for stage in STAGES}
            stages.append(partial(plots.time_by_stage, [line.label for line in some], times, model))
    return [
        Section("Rate against batch", [Plot("rate-against-batch", rates)]),
        Section("Time by stage", [Plot("time-by-stage", stages), _STAGES]),
    ]


def _sweep_section(record: Record) -> Section:
    used, scoring = record["stages"]["settings"], record["scoring"]
    rates = [
        {"stage": name, "images_per_second": rate}
        for name, rate in record["stages"]["images_per_second"].items()
    ]
    about = (
        f"The stages run {used['model']} with {used['layers']} layer(s) in {used['precision']}. Scoring "
        f"compares {used['images']:,} templates of {used['values']:,} values."
    )
    return Section("A sweep's stages", [Table("stages", rates), Table("scoring", [scoring]), about])


def write_bench_report(folder: BenchFolder) -> Path:
    """Write a benchmark's `report.html` from its record, and return its path."""
    lines, record = folder.result()
    ran = [line for line in lines if line.status == "ok"]
    status = ["status"] * (len(ran) < len(lines))
    sections = [Section("Rates", [_table("rates", lines, *_RATE_KEYS, *status), _RATES])]
    if matched := [line for line in ran if line.ratio]:
        ratios = _table("against", matched, "images_per_second", "ratio", "noise", "beyond_noise")
        sections.append(Section("Against the earlier result", [ratios, _RATIOS]))
    if ran:
        costs = _table("costs", ran, "latency_ms_p50", "latency_ms_p99", "peak_memory", "cosine")
        sections += [*_plots(ran), Section("Latency, memory and agreement", [costs, _COSTS])]
    sections.append(_sweep_section(record))
    hardware = record["hardware"]
    title = f"Benchmark on {hardware.get('gpu') or hardware['cpu']}, {record['date'][:10]}"
    lead, notices = " ".join(bench_answer(lines, record)), bench_notices(lines, record)
    return Page(title, lead, notices, sections, record_facts(record), [*record["models"]]).write(folder.path)
