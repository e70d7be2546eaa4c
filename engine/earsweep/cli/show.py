"""Prints each command's result to standard output, as text or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from functools import singledispatch
from pathlib import Path
from typing import Any

from earsweep.cli.printing import print_lines, print_list, print_skipped, print_table
from earsweep.cli.terminal import duration
from earsweep.core.memory import format_bytes
from earsweep.core.size import format_size, height_width, stored_size
from earsweep.jobs import results
from earsweep.reporting.tables import format_cell, format_number, heading
from earsweep.store.rows import Skipped, best_rows


def _jsonable(value: Any) -> Any:
    if is_dataclass(value):
        return {entry.name: _jsonable(getattr(value, entry.name)) for entry in fields(value)}
    if isinstance(value, Skipped):
        return value._asdict()
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    return str(value) if isinstance(value, Path) else value


def show_json(result: Any) -> None:
    print(json.dumps(_jsonable(result), indent=1))


def _print_groups(groups: Sequence[results.Group]) -> None:
    if groups:
        print_lines(groups, ("column", "group", "genuine", "impostor", "eer", "fmr", "fnmr"))


def _print_training(overlap: results.TrainingOverlap) -> None:
    for notice in overlap.notices():
        print(notice)


@singledispatch
def show(result: object) -> None:
    """Print a result for people to read. Each class of result registers its own form below."""
    print(result)


@show.register
def _(result: results.SweepResult) -> None:
    (first,) = best_rows(result.rows, 1)
    weights = " on RANDOM weights" * first.random_weights + ", centred on these images" * first.centre
    pairs = f"{first.genuine:,} genuine and {first.impostor:,} impostor pairs"
    print(f"\n{first.model}{weights}: {result.images:,} images, {pairs}\n")
    lines = []
    for row in best_rows(result.rows, 10):
        norm = row.norm + " (flat)" * row.flat + " (estimate)" * (not row.exact)
        lines.append((row.layer, norm, f"{row.eer:.2%}", f"{row.auc:.4f}", row.learnables))
    print_table(("Layer", "Norm", ">EER", ">AUC", ">Learnables"), lines)
    if result.eer_nested is not None and len(result.rows) > 1:
        print(f"\nNested EER, with the row chosen on other people: {result.eer_nested:.2%}")
    _print_groups(result.groups)
    _print_training(result.training)
    print(f"\n{len(result.rows)} row(s) in {duration(result.seconds['total'])}: {result.out / 'results.csv'}")
    if result.skipped:
        print(f"{len(result.skipped)} skipped file(s): {result.out / 'skipped.csv'}")
    print(f"Report: {result.out / 'report.html'}")


@show.register
def _(result: results.FusionResult) -> None:
    lines = []
    for row in result.top[:10]:
        in_sample = f"{row.eer_in_sample:.2%}" if row.exact else f"~{row.eer_in_sample:.2%}"
        lines.append((row.layers, row.learnables, in_sample, format_cell("eer", row.eer)))
    print_table(("Layers", ">Learnables", ">EER in-sample", ">EER, others' weights"), lines)
    if not all(row.exact for row in result.top[:10]):
        print("~ on the trial list, which is a sample of the pairs")
    print(f"\nNested EER, on people that the choice never saw: {format_cell('eer', result.eer_nested)}")
    if result.eer_nested_single is not None:
        print(f"The same for the best single row: {result.eer_nested_single:.2%}")
    print(f"In-sample EER of the best of {result.combinations:,}: {result.eer_in_sample:.2%}")
    print(f"Report: {result.out / 'report.html'}")


@show.register
def _(result: results.Evaluation) -> None:
    shown = (name for name in vars(result) if name not in ("groups", "skipped", "training"))
    cells = {name: format_cell(name, getattr(result, name)) for name in shown}
    cells["threshold_at_eer"] = f"{result.threshold_at_eer:.9g}"  # in the user's scale, and no rate
    print_table(("", ""), ((heading(name), cell) for name, cell in cells.items() if cell))
    _print_groups(result.groups)
    _print_training(result.training)
    print_skipped(result.skipped)


@show.register
def _(result: results.UercEvaluation) -> None:
    print_lines(result.groups, [entry.name for entry in fields(results.UercGroup)])
    if result.ranking is not None:
        print(f"\nGini coefficient of the EERs: {result.gini:.2%}. Ranking score: {result.ranking:.2%}")
    _print_training(result.training)
    print_skipped(result.skipped)


@show.register
def _(result: results.Comparison) -> None:
    print_lines(result.systems, ("system", "eer", "eer_low", "eer_high", "eer_nested", "auc", "rank1"))
    print_lines(result.differences, ("a", "b", "difference", "low", "high", "p", "p_holm"))
    if any(each.eer_nested is not None for each in result.systems):
        print("A system with a nested EER counts with that, against the other on the same folds of people.")
    print(f"\nReport: {result.out / 'report.html'}")


@show.register
def _(result: results.Audit) -> None:
    print(f"{result.images:,} images of {result.subjects:,} subjects\n")
    eers = [(f"EER, {name.replace('_', ' ')}", format_cell("eer", eer)) for name, eer in result.eer.items()]
    print_table(("", ">"), [*((heading(name), count) for name, count in result.counts.items()), *eers])
    print_skipped(result.skipped)
    print(f"\nBefore you use the {result.kept:,} images of cleaned.csv, look at {result.out / 'report.html'}")


@show.register
def _(result: results.Identification) -> None:
    shown = (name for name in vars(result) if name not in ("cmc", "skipped", "training"))
    cells = ((heading(name), format_cell(name, getattr(result, name)) or "too few probes") for name in shown)
    print_table(("", ""), cells)
    _print_training(result.training)
    print_skipped(result.skipped)


@show.register
def _(result: results.Calibration) -> None:
    lines = []
    for name, thresholds in (("FMR", result.fmr), (f"FPIR among {result.gallery_size:,}", result.fpir)):
        for rate, found in thresholds.items():
            cells = ("too few people", "", "")
            if found:
                interval = f"{found.low:.4f} to {found.high:.4f}"
                cells = (f"{found.threshold:.4f}", interval, format_cell("fnmr", found.fnmr))
            lines.append((name, rate, *cells))
    print_table(("Measure", ">Rate", ">Threshold", ">95% interval", ">FNMR"), lines)
    print(f"\nMeasured on {result.images:,} images of {result.people:,} people: {result.out}")
    _print_training(result.training)


@show.register
def _(result: results.EnrolResult) -> None:
    contents = f"{result.entries:,} entries of {result.subjects:,} subjects"
    print(f"Added {result.added:,} and removed {result.removed:,}. {result.gallery} has {contents}.")
    print_skipped(result.skipped)


@show.register
def _(result: results.FitResult) -> None:
    from earsweep.encoder.card import accept_rate_lines, fine_tuning_text

    labels = f"of {result.subjects:,} subjects" if result.subjects else "without labels"
    data = f"{result.images:,} images {labels}"
    took = duration(result.seconds["total"])
    print(f"An encoder of {result.values:,} values, from {data}, in {took}: {result.out}")
    if not result.subjects:
        print(
            "It has no metrics and no thresholds. `earsweep calibrate` measures some on labelled templates."
        )
    if metrics := result.held_out:
        print(f"On {metrics['on']}: EER {metrics['eer']:.2%}, AUC {metrics['auc']:.4f}")
        for name, text in accept_rate_lines(metrics).items():
            print(f"{name}: {text}")
    if result.fine_tuning:
        print(f"Fine-tuning {fine_tuning_text(result.fine_tuning)}.")
    if card := result.card:
        each = f"{card['operations'] / 1e9:.3g} billion operations and {card['latency_ms']:.3g} ms per image"
        print(f"{card['parameters']:,} parameters, {each}: {result.out / 'card.md'}")
    for fmr, threshold in result.thresholds.items():
        value = "too few pairs" if threshold is None else f"{threshold:.4f}"
        print(f"Threshold for an FMR of {fmr}: {value}")


@show.register
def _(result: results.EmbedResult) -> None:
    took = duration(result.seconds["total"])
    print(f"{result.images:,} template(s) of {result.bytes:,} bytes in {took}: {result.out}")
    counts = f"{result.images_reused:,} reused, {result.images_dropped:,} dropped"
    print(f"Computed in {result.precision}; {counts}.")
    print_skipped(result.skipped)
    if result.images_per_second:
        limit = f"; the bottleneck is {result.bottleneck}" if result.bottleneck else ""
        print(f"{format_number(result.images_per_second)} images/s{limit}.")


@show.register
def _(result: results.ExportResult) -> None:
    inputs = " and ".join("[batch, {}, {}, 3]".format(*height_width(size)) for size in result.sizes)
    print(f"{result.out}: {format_bytes(result.bytes)}, from uint8 {inputs}")
    print(f"The minimum cosine of onnxruntime's templates with ours is {result.cosine:.6f}.")


@show.register
def _(result: results.TrainResult) -> None:
    lines = [
        (each.model, each.seed, each.epoch, format_cell("eer", each.eer), format_cell("auc", each.auc))
        for each in result.trainings
    ]
    print_table(("Model", ">Seed", ">Best epoch", ">EER, held out", ">AUC"), lines)
    print(f"\nTrained in {duration(result.seconds['total'])}. Report: {result.out / 'report.html'}")
    for encoder in filter(None, (each.encoder for each in result.trainings)):
        show(encoder)
    if not result.trainings[0].encoder:
        print("An encoder tells people apart better than the checkpoint. For one, run this again with --fit.")


@show.register
def _(result: results.LandmarkResult) -> None:
    took = duration(result.seconds["total"])
    print(f"Learned {result.points} landmarks from {result.images:,} images in {took}: {result.model}")
    if result.error is not None:
        error = f"a mean error of {result.error:.2%} of the ear's diagonal"
        print(f"On {result.held_out:,} held-out images: {error}, and a map IoU of {result.iou:.3f}")


@show.register
def _(result: results.LocateResult) -> None:
    from earsweep.store.locations import OTHERS
    from earsweep.store.pictures import SHEET

    found = f"{result.found:,} {result.find} in {result.images:,} photographs"
    print(f"{found}, in {duration(result.seconds['total'])}: {result.manifest}")
    if result.others:
        print(f"{result.others:,} more are of other people than the largest: {result.out / OTHERS}")
    if result.skipped:
        print(f"{len(result.skipped):,} photographs gave none: {result.out / 'skipped.csv'}")
    print(f"Look at {result.out / SHEET}")


@show.register
def _(result: results.ExtractResult) -> None:
    stored = f"{len(result.layers)} layer(s) of {result.images:,} images, {format_bytes(result.bytes)}"
    print(f"{stored}, in {duration(result.seconds['total'])}: {result.out}")
    print_skipped(result.skipped)


@show.register
def _(result: results.PictureResult) -> None:
    from earsweep.store.pictures import SHEET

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
    lines: list[tuple[str, object]] = [("Images", result.images)]
    lines.append(("Layers", result.layers) if result.layers else ("Trainings", result.trainings))
    if result.pairs:
        lines.append(("Rows to score", f"{result.rows:,}, of which {result.split_rows} are split"))
        lines.append(("Pairs", result.pairs))
    budgeted = f"{format_bytes(result.memory_peak)} of {format_bytes(result.memory_budget)}"
    lines += [
        ("Passes" if result.layers else "Epochs", f"{result.passes:,}, in batches of {result.batch}"),
        ("Peak memory", f"about {format_bytes(result.memory_total)}"),
        *[("  budgeted", budgeted)] * bool(result.layers),
        ("  pixels", format_bytes(result.memory_pixels)),
        ("Disk", format_bytes(result.disk)),
        ("Time", f"about {duration(result.seconds['total'])} ({stages})"),
    ]
    print_table(("", ""), lines)


@show.register
def _(result: results.Inspection) -> None:
    spread = "{least:,} to {most:,}, median {median:,}".format_map
    lines = [
        ("Layout", result.layout),
        ("Images", result.images),
        ("Subjects", result.subjects),
        ("Images per subject", spread(result.images_per_subject)),
        ("Width", spread(result.width)),
        ("Height", spread(result.height)),
        ("Columns", ", ".join(result.columns)),
        ("Genuine pairs", result.genuine),
        ("Impostor pairs", result.impostor),
        ("Skipped files", len(result.skipped)),
        ("Duplicate groups", len(result.duplicates)),
    ]
    print_table(("", ""), lines)
    if result.two_sided_subjects:
        print(
            f"\n{result.two_sided_subjects:,} subject(s) hold two sides, so a left and a right image count "
            "as a genuine pair. Keep one with --where side=L, mirror with --orient labels, or give each side "
            "its own subject in a manifest."
        )
    print_skipped(result.skipped)
    mixed = {paths[0] for paths in result.duplicates_across}
    within = [" = ".join(paths) for paths in result.duplicates if paths[0] not in mixed]
    across = [" = ".join(paths) for paths in result.duplicates_across]
    print_list("Duplicates within a subject (kept)", within)
    print_list("Duplicates ACROSS subjects (kept; check their labels)", across)
    print(f"\nLook at {result.sheet}" if result.sheet else "\nAdd --sheet FILE.jpg for a contact sheet.")


@show.register(list)
def _(result: list[Any]) -> None:
    lines: list[Sequence[object]] = []
    if result and isinstance(result[0], results.Match):
        for match in result:
            if not match.candidates:
                lines.append((match.probe, "skipped", "", ""))
            decision = (match.decision or "") + " (tie)" * match.tied
            for rank, found in enumerate(match.candidates):
                probe = ("", "") if rank else (match.probe, decision.strip())
                lines.append((*probe, f"{found.score:.4f}", found.path))
        return print_table(("Probe", "Decision", ">Score", "Gallery entry"), lines)
    for row in result:
        lines.append((row.depth, row.name, row.kind, " x ".join(map(str, row.shape)), row.learnables))
    print_table((">Depth", "Name", "Kind", "Shape", ">Learnables"), lines)


def _hardware(facts: dict[str, Any]) -> str:
    return ", ".join(filter(None, (facts.get("gpu"), facts["cpu"], f"{facts['threads']} threads")))


@show.register
def _(result: results.Diagnosis) -> None:
    print(f"{result.device}: {_hardware(result.hardware)}\n")
    states = {True: "ok", False: "FAILED", None: "present"}
    lines = [(c.name, states[c.ok] if c.present else "absent", c.detail) for c in result.checks]
    print_table(("Back end", "State", "Detail"), lines)


def _print_bench_lines(lines: Sequence[results.BenchLine]) -> None:
    """Print one model's lines as tables that each fit 80 columns."""
    print(f"\n`embed` with {lines[0].model} at {lines[0].size} px")
    rates = {">Images/s": "images_per_second", ">Spread": "spread", "Bottleneck": "bottleneck"}
    rates |= {">Network": "network_images_per_second", ">Plain": "plain_images_per_second"}
    costs = {">p50 ms": "latency_ms_p50", ">p99 ms": "latency_ms_p99", ">MB": "peak_memory"}
    costs[">Cosine"] = "cosine"
    ratios = {">Ratio": "ratio", ">Noise": "noise", "Beyond the noise": "beyond_noise"}
    ran, matched = [line for line in lines if line.status == "ok"], [line for line in lines if line.ratio]
    for columns, shown in ((rates, lines), (costs, ran), (ratios, matched)):
        rows = []
        for line in shown:
            values = vars(line) | {"bottleneck": line.bottleneck or line.status}
            rows.append([line.label, *(format_cell(key, values[key]) for key in columns.values())])
        if rows:
            print()
            print_table(("Settings", *columns), rows)


@show.register
def _(result: results.Benchmark) -> None:
    used = result.settings
    backends = ", ".join(f"{op} {name}" for op, name in result.backends.items())
    print(f"{_hardware(result.hardware)}; {backends}")
    size = format_size(stored_size(used["size"]))
    print(f"A sweep of {used['model']} at {size} px, {used['layers']} layers, on {used['data']}")
    print(f"Scoring {used['images']:,} templates of {used['values']:,} values\n")
    share = result.scoring_tflops / result.dense_tflops
    lines = [
        *((stage, f"{rate:,.0f} images/s") for stage, rate in result.images_per_second.items()),
        ("scoring", f"{result.pairs_per_second:,.0f} pairs/s, {result.scoring_tflops:.3g} TFLOP/s"),
        ("dense product", f"{result.dense_tflops:.3g} TFLOP/s; scoring reaches {share:.0%} of it"),
    ]
    print_table(("Stage", "Speed"), lines)
    peaks = ", ".join(f"{where} {format_bytes(peak)}" for where, peak in result.peak_memory.items())
    print(f"\nPeak memory: {peaks}")
    for model in dict.fromkeys(line.model for line in result.lines):
        _print_bench_lines([line for line in result.lines if line.model == model])
    for paragraph in filter(None, ("\n".join(result.notices), *result.answer)):
        print(f"\n{paragraph}")
    if result.out:
        print(f"Report: {result.out / 'report.html'}")
