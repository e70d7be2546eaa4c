"""Results, on standard output."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from functools import singledispatch
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from earsweep.cli.terminal import duration
from earsweep.core.memory import format_bytes
from earsweep.jobs import results
from earsweep.reporting.tables import format_cell, heading
from earsweep.store.pictures import SHEET
from earsweep.store.rows import Skipped, best_rows

MAX_LISTED = 20


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {entry.name: _plain(getattr(value, entry.name)) for entry in fields(value)}
    if isinstance(value, Skipped):
        return value._asdict()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def show_json(result: Any) -> None:
    print(json.dumps(_plain(result), indent=1))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with > is set to the right. Empty headings give a plain list."""
    table = Table(box=box.SIMPLE_HEAD if any(header) else None, show_header=any(header), show_edge=False)
    for name in header:
        table.add_column(
            name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 240  # a pipe wants whole lines
    console.print(table)


def _some(title: str, lines: Sequence[str]) -> None:
    if lines:
        print(f"\n{title}:", *lines[:MAX_LISTED], sep="\n  ")
    if len(lines) > MAX_LISTED:
        print(f"  and {len(lines) - MAX_LISTED:,} more; --json lists all")


@singledispatch
def show(result: object) -> None:
    print(result)


@show.register
def _(result: results.SweepResult) -> None:
    (first,) = best_rows(result.rows, 1)
    weights = " on RANDOM weights" * first.random_weights + ", centred on these images" * first.centre
    print(
        f"\n{first.model}{weights}: {result.images:,} images, "
        f"{first.genuine:,} genuine and {first.impostor:,} impostor pairs\n"
    )
    _table(
        ("Layer", "Norm", ">EER", ">AUC", ">Learnables"),
        (
            (
                row.layer,
                row.norm + " (flat)" * row.flat + " (estimate)" * (not row.exact),
                f"{row.eer:.2%}",
                f"{row.auc:.4f}",
                row.learnables,
            )
            for row in best_rows(result.rows, 10)
        ),
    )
    print(f"\n{len(result.rows)} row(s) in {duration(result.seconds['total'])}: {result.out / 'results.csv'}")
    if result.skipped:
        print(f"{len(result.skipped)} skipped file(s): {result.out / 'skipped.csv'}")
    print(f"Report: {result.out / 'report.html'}")


@show.register
def _(result: results.FusionResult) -> None:
    _table(
        ("Layers", ">Learnables", ">EER in-sample", ">EER, others' weights"),
        (
            (
                row.layers,
                row.learnables,
                f"{row.eer_in_sample:.2%}" if row.exact else f"~{row.eer_in_sample:.2%}",
                format_cell("eer", row.eer),
            )
            for row in result.top[:10]
        ),
    )
    if not all(row.exact for row in result.top[:10]):
        print("~ on the trial list, which is a sample of the pairs")
    print(f"\nNested EER, on people that the choice never saw: {format_cell('eer', result.eer_nested)}")
    print(f"In-sample EER of the best of {result.combinations:,}: {result.eer_in_sample:.2%}")
    print(f"Report: {result.out / 'report.html'}")


@show.register
def _(result: results.Evaluation) -> None:
    metrics = {name: value for name, value in vars(result).items() if value is not None}
    _table(("", ""), ((heading(name), format_cell(name, value)) for name, value in metrics.items()))


@show.register
def _(result: results.FitResult) -> None:
    print(
        f"An encoder of {result.values:,} values, "
        f"from {result.images:,} images of {result.subjects:,} subjects, "
        f"in {duration(result.seconds['total'])}: {result.out}"
    )
    if metrics := result.held_out:
        print(f"On {metrics['on']}: EER {metrics['eer']:.2%}, AUC {metrics['auc']:.4f}")
    for fmr, threshold in result.thresholds.items():
        print(
            f"Threshold for an FMR of {fmr}: "
            + ("too few pairs" if threshold is None else f"{threshold:.4f}")
        )


@show.register
def _(result: results.EmbedResult) -> None:
    print(
        f"{result.images:,} template(s) of {result.bytes:,} bytes in "
        f"{duration(result.seconds['total'])}: {result.out}"
    )
    _some("Skipped", [f"{path}: {reason}" for path, reason in result.skipped])


@show.register
def _(result: results.ExportResult) -> None:
    inputs = " and ".join(f"[batch, {size}, {size}, 3]" for size in result.sizes)
    print(f"{result.out}: {format_bytes(result.bytes)}, from uint8 {inputs}")
    print(f"The least cosine of onnxruntime's templates with ours is {result.cosine:.6f}.")


@show.register
def _(result: results.TrainResult) -> None:
    _table(
        ("Model", ">Seed", ">Best epoch", ">EER, held out", ">AUC"),
        (
            (each.model, each.seed, each.epoch, format_cell("eer", each.eer), format_cell("auc", each.auc))
            for each in result.trainings
        ),
    )
    print(f"\nTrained in {duration(result.seconds['total'])}. Report: {result.out / 'report.html'}")


@show.register
def _(result: results.ExtractResult) -> None:
    print(
        f"{len(result.layers)} layer(s) of {result.images:,} images, {format_bytes(result.bytes)}, "
        f"in {duration(result.seconds['total'])}: {result.out}"
    )
    _some("Skipped", [f"{path}: {reason}" for path, reason in result.skipped])


@show.register
def _(result: results.PictureResult) -> None:
    print(f"{result.images:,} {result.kind} in {duration(result.seconds['total'])}: {result.out}")
    if result.held_out_hull_iou is not None:
        print(f"Distilled against teacher, hull IoU on held-out images: {result.held_out_hull_iou:.3f}")
    for name, entries in (("skipped", result.skipped), ("fallbacks", result.fallbacks)):
        if entries:
            print(f"{len(entries):,} {name}: {result.out / name}.csv")
    print(f"Look at {result.out / SHEET}")


@show.register
def _(result: results.Estimate) -> None:
    stages = ", ".join(f"{name} {duration(took)}" for name, took in result.seconds.items() if name != "total")
    scoring = [
        ("Rows to score", f"{result.rows:,}, of which {result.split_rows} are split"),
        ("Pairs", result.pairs),
    ]
    _table(
        ("", ""),
        [
            ("Images", result.images),
            ("Layers", result.layers),
            *(scoring if result.pairs else []),
            ("Passes", f"{result.passes:,}, in batches of {result.batch}"),
            ("Peak memory", f"about {format_bytes(result.memory_total)}"),
            ("  budgeted", f"{format_bytes(result.memory_peak)} of {format_bytes(result.memory_budget)}"),
            ("  pixels", format_bytes(result.memory_pixels)),
            ("Disk", format_bytes(result.disk)),
            ("Time", f"about {duration(result.seconds['total'])} ({stages})"),
        ],
    )


@show.register
def _(result: results.Inspection) -> None:
    _table(
        ("", ""),
        [
            ("Layout", result.layout),
            ("Images", result.images),
            ("Subjects", result.subjects),
            *(
                (heading(name), "{least:,} to {most:,}, median {median:,}".format(**getattr(result, name)))
                for name in ("images_per_subject", "width", "height")
            ),
            ("Columns", ", ".join(result.columns)),
            ("Genuine pairs", result.genuine),
            ("Impostor pairs", result.impostor),
            ("Skipped files", len(result.skipped)),
            ("Duplicate groups", len(result.duplicates)),
        ],
    )
    _some("Skipped", [f"{path}: {reason}" for path, reason in result.skipped])
    across = {paths[0] for paths in result.duplicates_across}
    _some(
        "Duplicates within a subject (kept)", [" = ".join(p) for p in result.duplicates if p[0] not in across]
    )
    _some(
        "Duplicates ACROSS subjects (kept; check their labels)",
        [" = ".join(p) for p in result.duplicates_across],
    )
    print(f"\nLook at {result.sheet}" if result.sheet else "\nAdd --sheet FILE.jpg for a contact sheet.")


@show.register(list)
def _(result: list[Any]) -> None:
    if result and isinstance(result[0], results.Match):
        return _table(
            ("Probe", "Decision", ">Score", "Gallery entry"),
            (
                (
                    "" if rank else each.probe,
                    "" if rank else each.decision or "",
                    f"{found.score:.4f}",
                    found.path,
                )
                for each in result
                for rank, found in enumerate(each.candidates)
            ),
        )
    _table(
        (">Depth", "Name", "Kind", "Shape", ">Learnables"),
        ((row.depth, row.name, row.kind, " x ".join(map(str, row.shape)), row.learnables) for row in result),
    )


def _hardware(facts: dict[str, Any]) -> str:
    return ", ".join(filter(None, (facts.get("gpu"), facts["cpu"], f"{facts['threads']} threads")))


@show.register
def _(result: results.Diagnosis) -> None:
    print(f"{result.device}: {_hardware(result.hardware)}\n")
    states = {True: "ok", False: "FAILED", None: "present"}
    _table(
        ("Back end", "State", "Detail"),
        (
            (check.name, states[check.ok] if check.present else "absent", check.detail)
            for check in result.checks
        ),
    )


@show.register
def _(result: results.Benchmark) -> None:
    used = result.settings
    print(
        f"{_hardware(result.hardware)}; " + ", ".join(f"{op} {name}" for op, name in result.backends.items())
    )
    print(f"{used['model']} at {used['size']} px, {used['layers']} layers, on {used['data']}")
    print(f"Scoring {used['images']:,} templates of {used['values']:,} values\n")
    share = result.scoring_tflops / result.dense_tflops
    _table(
        ("Stage", "Speed"),
        [
            *((stage, f"{rate:,.0f} images/s") for stage, rate in result.images_per_second.items()),
            ("scoring", f"{result.pairs_per_second:,.0f} pairs/s, {result.scoring_tflops:.3g} TFLOP/s"),
            ("dense product", f"{result.dense_tflops:.3g} TFLOP/s; scoring reaches {share:.0%} of it"),
        ],
    )
    print(
        "\nPeak memory: " + ", ".join(f"{where} {format_bytes(n)}" for where, n in result.peak_memory.items())
    )
