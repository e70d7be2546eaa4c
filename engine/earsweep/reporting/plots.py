"""Plots. Each function draws on one pair of axes, so that a page can arrange them in panels."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from earsweep.core.norms import NORMS
from earsweep.reporting.figures import PALETTE, Plot, add_tips
from earsweep.store.rows import Row, SystemMetrics, best_rows

COLOURS = dict(zip(NORMS, PALETTE, strict=False))
MAX_LABEL = 44  # characters
MAX_STAGE_NAMES = 6
_DET_TICKS = np.array([0.001, 0.01, 0.1, 1, 5, 20, 50, 80, 95, 99])  # per cent

Curves = Mapping[str, Sequence[Any]]  # by label, the FMR and the FNMR, as arrays or lists


def _legend(axes: Axes) -> None:
    """Label the curves. A long label loses its middle, so that it fits a column."""
    handles, labels, half = [], [], MAX_LABEL // 2
    for artist in (*axes.lines, *axes.patches):
        if (text := str(artist.get_label() or "")) and not text.startswith("_child"):
            if len(text) > MAX_LABEL:
                text = f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"
            handles.append(artist)
            labels.append(" " * text.startswith("_") + text)  # matplotlib would drop such a user's name
    if handles:
        axes.legend(handles, labels).set_in_layout(False)


def _log_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")


def _integer_axis(axes: Axes, label: str = "Depth (layers in execution order)") -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def stage_names(layers: Sequence[str]) -> list[str]:
    """Name each layer's stage: its path up to the first number, such as `layer3` or `blocks.5`.

    Layers in no such module are the stem, the head, or part of the stage before them.
    """
    found = [re.match(r"(?:[^.\d]+\.)*(?:[^.\d]*\d+(?=\.)|\d+$)", layer) for layer in layers]
    last = max((index for index, match in enumerate(found) if match), default=len(layers))
    names = ["stem"]
    for index, match in enumerate(found):
        names.append(".".join(match[0].split(".")[-2:]) if match else "head" if index > last else names[-1])
    return names[1:]


def _mark_stages(rows: Sequence[Row], axes: Axes) -> None:
    """Shade every other stage, and name the stages above the plot."""
    depths, layers = zip(*sorted({row.depth: row.layer for row in rows}.items()), strict=True)
    runs = groupby(zip(stage_names(layers), depths, strict=True), lambda each: each[0])
    stages = [(name, [depth for _, depth in own]) for name, own in runs]
    if len(stages) == 1 and stages[0][0] == "stem":
        return
    for _, own in stages[1::2]:
        axes.axvspan(own[0] - 0.5, own[-1] + 0.5, color="#f0f0f0", lw=0, zorder=0)
    top = axes.secondary_xaxis("top")
    shown = stages[:: -(-len(stages) // 16)]
    is_crowded = len(shown) > MAX_STAGE_NAMES or max(len(name) for name, _ in shown) > 7
    style: dict[str, Any] = {"rotation": 45, "ha": "left", "rotation_mode": "anchor"} if is_crowded else {}
    middles = [(own[0] + own[-1]) / 2 for _, own in shown]
    top.set_xticks(middles, [name for name, _ in shown], fontsize=7, **style)
    top.tick_params(length=0)
    top.spines["top"].set_visible(False)


def eer_against_depth(rows: Sequence[Row], axes: Axes, title: str = "") -> None:
    """Draw one line per norm, with a ring on its best layer. An estimate is a hollow dot."""
    for norm in dict.fromkeys(row.norm for row in rows):
        if line := [row for row in rows if row.norm == norm and not row.flat]:
            (best,) = best_rows(line, 1)
            colour = COLOURS.get(norm, PALETTE[-1])
            depths, eers = [row.depth for row in line], [100 * row.eer for row in line]
            axes.plot(depths, eers, ".-", c=colour, ms=3, label=f"{norm}: {best.eer:.2%} at {best.layer}")
            if estimates := [(row.depth, 100 * row.eer) for row in line if not row.exact]:
                axes.plot(*zip(*estimates, strict=True), "o", c=colour, ms=3.5, mfc="white", mew=0.8)
            axes.plot(best.depth, 100 * best.eer, "o", c=colour, ms=9, mfc="none", mew=1.5)
            add_tips(axes, depths, eers, [f"{row.layer}, {norm}: EER {row.eer:.2%}" for row in line])
    _mark_stages(rows, axes)
    axes.set(ylabel="EER (%)", title=title)
    _integer_axis(axes)
    _legend(axes)


def learnables_against_depth(models: Mapping[str, Sequence[Row]], axes: Axes) -> None:
    for name, rows in models.items():
        points = sorted({(row.depth, row.learnables / 1e6) for row in rows})
        axes.plot(*zip(*points, strict=True), ".-", drawstyle="steps-post", ms=2, label=name)
    axes.set_ylabel("Learnables (millions)")
    _integer_axis(axes)
    _legend(axes)


def pareto_front(learnables: np.ndarray, eer: np.ndarray) -> np.ndarray:
    """Return the indices of the points that no smaller model beats in EER, the smallest first."""
    order = np.lexsort((eer, learnables))
    return order[eer[order] < np.r_[np.inf, np.minimum.accumulate(eer[order])[:-1]]]


def eer_against_learnables(learnables: np.ndarray, eer: np.ndarray, axes: Axes) -> None:
    best = pareto_front(learnables, eer)
    millions = learnables / 1e6
    axes.plot(millions, 100 * eer, ".", c="#b8b8b8", ms=3, rasterized=len(eer) > 1000)
    axes.plot(millions[best], 100 * eer[best], "o-", drawstyle="steps-post", ms=4, label="Pareto front")
    if len(eer) and millions.max() > 100 * millions.min() > 0:
        _log_axis(axes)
    axes.set(xlabel="Learnables (millions)", ylabel="EER (%)")
    _legend(axes)


def eer_against_size(
    lines: Sequence[SystemMetrics], sizes: Sequence[float | None], label: str, axes: Axes
) -> None:
    """Draw each system that has a size as a point with its interval."""
    for number, (line, size) in enumerate(zip(lines, sizes, strict=True)):
        if size:
            colour, marker = PALETTE[number % len(PALETTE)], "osD"[number // len(PALETTE) % 3]
            axes.plot(size, 100 * line.eer, marker, c=colour, ms=4, label=line.system)
            if line.eer_low is not None and line.eer_high is not None:
                axes.plot([size, size], [100 * line.eer_low, 100 * line.eer_high], "-", c=colour, lw=0.8)
    known = list(filter(None, sizes))
    if max(known) > 30 * min(known):
        _log_axis(axes)
    axes.set(xlabel=label, ylabel="EER (%)")
    _legend(axes)


def roc_curves(curves: Curves, axes: Axes) -> None:
    """Draw the share of genuine pairs that match against the FMR, on a logarithmic axis."""
    rates = {label: np.array(curve) for label, curve in curves.items()}
    lowest = max(min(0.01, *(fmr[fmr > 0].min() for fmr, _ in rates.values())), 1e-6)
    for label, (fmr, fnmr) in rates.items():
        axes.plot(100 * fmr.clip(lowest / 10), 100 * (1 - fnmr), label=label)
    _log_axis(axes)
    axes.set(xlabel="FMR (%)", ylabel="1 - FNMR (%)", xlim=(100 * lowest, 100), ylim=(0, 101), title="ROC")
    _legend(axes)


def det_curves(curves: Curves, axes: Axes) -> None:
    """Draw FNMR against FMR, both on a normal deviate scale."""
    lowest = np.array([0.01, 0.05])
    for label, rates in curves.items():
        axes.plot(*ndtri(np.clip(rates, 1e-9, 1 - 1e-9)), label=label)
        lowest = np.minimum(lowest, [rate[rate > 0].min() for rate in np.array(rates)])
    lowest = np.maximum(lowest, [1e-5, 1e-4])
    for axis, low in zip((axes.xaxis, axes.yaxis), lowest, strict=True):
        ticks = _DET_TICKS[100 * low <= _DET_TICKS]
        crowded = 0.01 if len(ticks) == len(_DET_TICKS) else None  # its label would touch the next
        axis.set_ticks(ndtri(ticks / 100), ["" if tick == crowded else f"{tick:g}" for tick in ticks])
    low, high = ndtri(lowest), ndtri(0.995)
    axes.axline((0, 0), slope=1, c="#b8b8b8", lw=0.8)
    axes.set(xlabel="FMR (%)", ylabel="FNMR (%)", xlim=(low[0], high), ylim=(low[1], high), title="DET")
    _legend(axes)


def roc_and_det(curves: Curves) -> Plot:
    return Plot("roc-det", [partial(roc_curves, curves), partial(det_curves, curves)])


def fnir_against_fpir(points: Sequence[Mapping[str, float]], axes: Axes) -> None:
    shown = [(100 * point["fpir"], 100 * point["fnir"]) for point in points if point["fpir"]]
    axes.plot(*zip(*shown, strict=True), ".-", ms=2, drawstyle="steps-pre")
    _log_axis(axes)
    axes.set(xlabel="FPIR (%)", ylabel="FNIR (%)", ylim=(0, None), title="Open-set identification")


def histograms(bins: Mapping[str, Sequence[float]], label: str, axes: Axes) -> None:
    for name in ("impostor", "genuine"):
        axes.stairs(bins[name], bins["edges"], fill=True, alpha=0.55, label=name)
    axes.set(xlabel=textwrap.fill(label, MAX_LABEL), ylabel="Share of the class (%)", title="Scores")
    _legend(axes)


def lines(series: Mapping[str, tuple[Any, Any]], across: str, up: str, axes: Axes, title: str = "") -> None:
    """Draw labelled lines over whole numbers, such as ranks or epochs. `across` and `up` label the axes."""
    for label, (x, y) in series.items():
        axes.plot(x, y, marker=".", ms=3, label=label if len(x) else None)
    axes.set(ylabel=up, title=title)
    _integer_axis(axes, across)
    _legend(axes)


def cmc_curves(curves: Mapping[str, Any], axes: Axes) -> None:
    """Draw each label's shares of probes within rank 1, 2 and so on."""
    series = {label: (np.arange(len(cmc)) + 1, 100 * np.array(cmc)) for label, cmc in curves.items()}
    lines(series, "Rank", "Identified (%)", axes, "CMC")


def heat_map(eer: np.ndarray, depths: Sequence[Sequence[int]], names: Sequence[str], axes: Axes) -> None:
    """Draw the EER of each pair of layers. Dark is good, and the scale ends at the 90th percentile."""
    top = 100 * np.nanquantile(eer, 0.9)
    image = axes.imshow(100 * eer, "viridis", vmax=top, aspect="auto", interpolation="none", origin="lower")
    row, column = np.unravel_index(np.nanargmin(eer), eer.shape)
    axes.plot(column, row, "o", c=PALETTE[0], ms=9, mfc="none", mew=1.5)
    for axis, values, name in zip((axes.yaxis, axes.xaxis), depths, names, strict=True):
        places = np.unique(np.linspace(0, len(values) - 1, 7).round().astype(int))
        axis.set_ticks(places, [str(values[place]) for place in places])
        axis.set_label_text(f"Depth in {name}")
    axes.grid(False)
    axes.figure.colorbar(image, ax=axes, label="EER (%)", extend="max")


def rate_against_batch(series: Mapping[str, Sequence[Sequence[float]]], title: str, axes: Axes) -> None:
    """Draw each label's points, which are a batch size, a rate and its spread as a fraction."""
    for label, points in series.items():
        batches, rates, spreads = np.array(points).T
        (line,) = axes.plot(batches, rates, marker="o", ms=3, label=label)
        axes.vlines(batches, rates * (1 - spreads), rates * (1 + spreads), line.get_color(), lw=0.8)
    axes.set_xscale("log", base=2)
    ticks = sorted({int(point[0]) for points in series.values() for point in points})
    axes.set_xticks(ticks, [*map(str, ticks)])
    axes.minorticks_off()
    axes.set(xlabel="Batch (images)", ylabel="Images/s", title=textwrap.fill(title, MAX_LABEL))
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    _legend(axes)


def time_by_stage(
    labels: Sequence[str], times: Mapping[str, Sequence[float]], title: str, axes: Axes
) -> None:
    """Draw a group of bars for each label, with each stage's milliseconds per image."""
    height = 0.8 / len(times)
    for number, (stage, values) in enumerate(times.items()):
        places = np.arange(len(labels)) + height * (number + 0.5) - 0.4
        axes.barh(places, values, height, color=PALETTE[number], label=stage)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set(xlabel="Busy time per image (ms)")
    axes.set_title(textwrap.fill(title, MAX_LABEL), pad=18)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(times), borderaxespad=0, columnspacing=1)
