"""A `report.html`: one file that needs no network, with its plots and tables saved beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from earsweep.reporting import figures
from earsweep.reporting.figures import Plot
from earsweep.reporting.tables import Table
from earsweep.store.atomic import write_text


@dataclass(frozen=True)
class Gallery:
    title: str
    entries: Sequence[tuple[str, ...]]  # a caption, and the data URLs of one image or two


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Table | Plot | Gallery]
    folded: bool = False


@dataclass(frozen=True)
class Page:
    title: str
    lead: str
    notices: Sequence[str]
    sections: Sequence[Section]
    facts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def write(self, folder: Path) -> Path:
        """Write `report.html` into the folder, with its `tables/` and `figures/`, and return its path."""
        drawn = {}
        for part in (part for section in self.sections for part in section.parts):
            if isinstance(part, Table):
                part.save(folder / "tables")
            elif isinstance(part, Plot):
                drawn[part.name] = figures.render(part, folder / "figures")
        loader = PackageLoader("earsweep.reporting", ".")
        pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
        pages.filters["kind"] = lambda part: type(part).__name__
        write_text(folder / "report.html", pages.get_template("page.html").render(page=self, drawn=drawn))
        return folder / "report.html"


def record_facts(record: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Pick the settings, timings, versions and hardware from a folder's record, for the end of its page."""
    machine = record.get("backends", {}) | record.get("hardware", {})
    titles = {"Settings": "settings", "Seconds per stage": "timings", "Versions": "versions"}
    return {title: record.get(key, {}) for title, key in titles.items()} | {"Back ends and hardware": machine}
