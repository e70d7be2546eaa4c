"""The part of a report on image quality: errors against discarded images, and the worst images."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from earsweep.reporting import plots
from earsweep.reporting.figures import Plot
from earsweep.reporting.page import Gallery, Section
from earsweep.reporting.pairs import pictures
from earsweep.reporting.tables import Table

SHOWN = 24


def quality_section(
    curve: Sequence[Mapping[str, float]], quality: np.ndarray, paths: Sequence[str], data: Path | None
) -> Section:
    """Show the error-versus-discard curve, and the worst images as far as they are found in `data`."""
    discarded = [100 * point["discarded"] for point in curve]
    series = {
        "lowest quality first": (discarded, [100 * point["fnmr"] for point in curve]),
        "at random, on average": (discarded, [100 * curve[0]["fnmr"]] * len(curve)),
    }
    plot = Plot("discard", [partial(plots.lines, series, "Images discarded (%)", "FNMR (%)")])
    note = "The threshold stays at that of the EER. `embed --min-quality` takes the limits of this table."
    worst = np.argsort(quality, kind="stable")[:SHOWN].tolist()
    found = pictures(data, [paths[row] for row in worst], None) if data else {}
    tiles = [(f"{quality[row]:.3f}\n{paths[row]}", found[paths[row]]) for row in worst if paths[row] in found]
    shown = [Gallery("Lowest quality", tiles)] if tiles else []
    return Section("Quality", [plot, note, Table("discard", curve), *shown])
