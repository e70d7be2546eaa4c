"""Plots. Each function draws on one pair of axes, so that a page can arrange them in panels."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from earsweep.scoring.norms import NORMS
from earsweep.store.atomic import atomic_write
from earsweep.store.rows import Row, best_rows

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#D55E00", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000")
COLOURS = dict(zip(NORMS, PALETTE, strict=False))
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "earsweep",
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.parse_math": False,
    "font.size": 9,
    "axes.prop_cycle": f"cycler(color={list(PALETTE)})",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 8,
    "legend.framealpha": 0.85,
    "legend.edgecolor": "none",
    "lines.linewidth": 1.2,
}
_DET_TICKS = np.array([0.001, 0.01, 0.1, 1, 5, 20, 50, 80, 95, 99])  # per cent

Draw = Callable[[Axes], object]
Curves = Mapping[str, tuple[np.ndarray, np.ndarray]]  # label -> FMR and FNMR


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    panels: Sequence[Draw]
    columns: int = 2
    height: float = 3.7  # of a row of panels, in inches


def render(plot: Plot, folder: Path) -> str:
    """Save a plot as PDF and PNG, and return it as SVG that goes straight into a page."""
    columns = min(plot.columns, len(plot.panels))
    rows = -(-len(plot.panels) // columns)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9.5, plot.height * rows), layout="constrained")
        for number, draw in enumerate(plot.panels, 1):
            draw(figure.add_subplot(rows, columns, number))
        for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
            with atomic_write(folder / f"{plot.name}.{kind}", durable=False) as file:
                figure.savefig(file, format=kind, dpi=200, metadata=metadata)
            figure.set_layout_engine("none")  # laying out once is enough
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _legend(axes: Axes, **options: Any) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(**options)


def _depth_axis(axes: Axes, label: str = "Depth (layers in execution order)") -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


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
    axes.set(ylabel="EER (%)", title=title)
    _depth_axis(axes)
    _legend(axes)


def learnables_against_depth(models: Mapping[str, Sequence[Row]], axes: Axes) -> None:
    for name, rows in models.items():
        points = sorted({(row.depth, row.learnables / 1e6) for row in rows})
        axes.plot(*zip(*points, strict=True), ".-", drawstyle="steps-post", ms=2, label=name)
    axes.set_ylabel("Learnables (millions)")
    _depth_axis(axes)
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
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Learnables (millions)", ylabel="EER (%)")
    _legend(axes)


def roc_curves(curves: Curves, axes: Axes) -> None:
    for label, (fmr, fnmr) in curves.items():
        axes.plot(100 * fmr, 100 * (1 - fnmr), label=label)
    axes.set(xlabel="FMR (%)", ylabel="1 - FNMR (%)", xlim=(-1, 100), ylim=(0, 101), title="ROC")
    _legend(axes, loc="lower right")


def det_curves(curves: Curves, axes: Axes) -> None:
    """Draw FNMR against FMR, both on a normal deviate scale."""
    lowest = np.array([0.01, 0.05])
    for rates in curves.values():
        axes.plot(*ndtri(np.clip(rates, 1e-9, 1 - 1e-9)))
        lowest = np.minimum(lowest, [rate[rate > 0].min() for rate in rates])
    lowest = np.maximum(lowest, [1e-5, 1e-4])
    for axis, low in zip((axes.xaxis, axes.yaxis), lowest, strict=True):
        ticks = _DET_TICKS[100 * low <= _DET_TICKS]
        crowded = 0.01 if len(ticks) == len(_DET_TICKS) else None  # its label would touch the next
        axis.set_ticks(ndtri(ticks / 100), ["" if tick == crowded else f"{tick:g}" for tick in ticks])
    low, high = ndtri(lowest), ndtri(0.995)
    axes.axline((0, 0), slope=1, c="#b8b8b8", lw=0.8)
    axes.set(xlabel="FMR (%)", ylabel="FNMR (%)", xlim=(low[0], high), ylim=(low[1], high), title="DET")


def fnir_against_fpir(points: Sequence[Mapping[str, float]], axes: Axes) -> None:
    shown = [(100 * point["fpir"], 100 * point["fnir"]) for point in points if point["fpir"]]
    axes.plot(*zip(*shown, strict=True), ".-", ms=2, drawstyle="steps-pre")
    axes.set(
        xscale="log", xlabel="FPIR (%)", ylabel="FNIR (%)", ylim=(0, None), title="Open-set identification"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")


def histograms(scores: np.ndarray, genuine: np.ndarray, label: str, axes: Axes) -> None:
    ends = [np.quantile(scores[mask].astype(float), [0.0005, 0.9995]) for mask in (genuine, ~genuine)]
    edges = np.linspace(np.min(ends), max(np.max(ends), np.min(ends) + 1e-6), 61)
    for name, mask in (("impostor", ~genuine), ("genuine", genuine)):
        shares = 100 * np.histogram(scores[mask], edges)[0] / mask.sum()
        axes.stairs(shares, edges, fill=True, alpha=0.55, label=name)
    axes.set(xlabel=label, ylabel="Share of the class (%)", title="Scores")
    _legend(axes)


def lines(series: Mapping[str, tuple[Any, Any]], across: str, up: str, axes: Axes, title: str = "") -> None:
    """Draw labelled lines over whole numbers, such as ranks or epochs. `across` and `up` label the axes."""
    for label, (x, y) in series.items():
        axes.plot(x, y, ".-", ms=3, label=label)
    axes.set(ylabel=up, title=title)
    _depth_axis(axes, across)
    _legend(axes)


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
