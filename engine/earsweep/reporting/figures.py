"""Turn plots into files for a paper, one column wide, and into SVG for a page."""

import html
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from earsweep.store.atomic import atomic_write

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#D55E00", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000")
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "earsweep",
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.parse_math": False,
    "font.size": 8,
    "axes.prop_cycle": f"cycler(linestyle=['-', '--', ':']) * cycler(color={list(PALETTE)})",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8,
    "grid.color": "#e6e6e6",
    "legend.fontsize": 7,
    "legend.handlelength": 1.4,
    "legend.labelspacing": 0.3,
    "legend.framealpha": 0.85,
    "legend.edgecolor": "none",
    "lines.linewidth": 1.2,
}
COLUMN_WIDTH, PANEL_HEIGHT = 3.48, 2.5  # inches; a column of IEEEtran is 252 TeX points, or 3.487
PANELS_PER_FILE = 3  # more would not fit a page
PAGE_WIDTH, PAGE_ROW_HEIGHT = 8.4, 3.2
_TIP = "tip:"  # matplotlib writes no SVG tooltips, so each is drawn as a link and then rewritten
_LINK = re.compile(rf'<a xlink:href="{_TIP}([^"]*)"[^>]*>(.*?)</a>', re.DOTALL)

Draw = Callable[[Axes], object]


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    panels: Sequence[Draw]
    columns: int = 2  # on a page


def add_tips(axes: Axes, x: Sequence[float], y: Sequence[float], texts: Sequence[str]) -> None:
    """Have a page show each text when the pointer is on its point."""
    urls = [_TIP + quote(text, safe="") for text in texts]
    axes.scatter(x, y, 40, "black", alpha=0.002, zorder=10, urls=urls, gid=_TIP)


def _figure(panels: Sequence[Draw], columns: int, width: float, height: float) -> Figure:
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    for number, draw in enumerate(panels, 1):
        draw(figure.add_subplot(rows, columns, number))
    return figure


def _save_for_paper(panels: Sequence[Draw], stem: Path) -> None:
    figure = _figure(panels, 1, COLUMN_WIDTH, PANEL_HEIGHT)
    for tips in [each for axes in figure.axes for each in axes.collections if each.get_gid() == _TIP]:
        tips.remove()
    for kind, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
        with atomic_write(stem.with_name(f"{stem.name}.{kind}"), durable=False) as file:
            figure.savefig(file, format=kind, dpi=300, metadata=metadata)
        figure.set_layout_engine("none")  # laying out once is enough


def render(plot: Plot, folder: Path) -> str:
    """Save a plot as PDF and PNG, with its panels below each other, and return it as SVG for a page.

    Further panels go to `name-2` and so on.
    """
    with matplotlib.rc_context(_STYLE):
        for number, start in enumerate(range(0, len(plot.panels), PANELS_PER_FILE), 1):
            name = plot.name if number == 1 else f"{plot.name}-{number}"
            _save_for_paper(plot.panels[start : start + PANELS_PER_FILE], folder / name)
        figure = _figure(plot.panels, min(plot.columns, len(plot.panels)), PAGE_WIDTH, PAGE_ROW_HEIGHT)
        no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", dpi=200, metadata=no_metadata)
    svg = "<svg" + text.getvalue().partition("<svg")[2].replace(f' id="{_TIP}"', "")
    return _LINK.sub(lambda m: f'<g class="point"><title>{html.escape(unquote(m[1]))}</title>{m[2]}</g>', svg)
