"""A `report.html`: one file that needs no network, with its plots, tables and pictures saved beside it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from earsweep.reporting import figures, privacy
from earsweep.reporting.figures import Plot
from earsweep.reporting.tables import Table
from earsweep.store.atomic import write_text

PICTURES = "pictures.html"
_SAMPLE_LISTS = ("skipped.csv", "skipped.tex", "worst.csv", "worst.tex")


@dataclass(frozen=True)
class Gallery:
    title: str
    entries: Sequence[tuple[str, ...]]  # a caption, and the data URLs of one image or two


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[str | Table | Plot | Gallery]
    folded: bool = False

    @property
    def galleries(self) -> list[Gallery]:
        return [part for part in self.parts if isinstance(part, Gallery)]


@dataclass(frozen=True)
class Page:
    title: str
    lead: str  # the answer, in two or three sentences
    notices: Sequence[str]
    sections: Sequence[Section]
    facts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    models: Sequence[str] = ()  # those that the page names and its settings do not

    def write(self, folder: Path) -> Path:
        """Write `report.html` into the folder, with its `tables/` and `figures/`, and return its path.

        These hold no local path and no sample's name. The galleries go to `pictures.html`.
        """
        loader = PackageLoader("earsweep.reporting", ".")
        pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
        pages.filters["kind"] = lambda part: type(part).__name__
        template = pages.get_template("page.html")
        hide = privacy.path_hider([*self.facts.get("Settings", {}).items(), ("model", list(self.models))])
        if pictured := [_for_pictures(section, hide) for section in self.sections if section.galleries]:
            lead = "This page shows people and names their files. Leave it out when you share the report."
            pictures = Page(f"{hide(self.title)}: pictures", lead, (), pictured)
            write_text(folder / PICTURES, template.render(page=pictures, is_report=False))
        else:
            (folder / PICTURES).unlink(missing_ok=True)

        page = self._shareable(hide)
        for name in _SAMPLE_LISTS:  # an earlier report in this folder may have saved them
            (folder / "tables" / name).unlink(missing_ok=True)
        drawn = {}
        for part in (part for section in page.sections for part in section.parts):
            if isinstance(part, Table):
                part.save(folder / "tables")
            elif isinstance(part, Plot):
                drawn[part.name] = figures.render(part, folder / "figures")
        write_text(folder / "report.html", template.render(page=page, is_report=True, drawn=drawn))
        return folder / "report.html"

    def _shareable(self, hide: Callable[[str], str]) -> "Page":
        """Return the page as it may be handed on. A section's galleries become one link."""
        sections = []
        for section in self.sections:
            parts = [part for part in section.parts if not isinstance(part, Gallery)]
            sections.append(replace(section, parts=[*parts, *[Gallery("", ())] * bool(section.galleries)]))
        settings = privacy.shared_settings(self.facts.get("Settings", {}))
        notices = [privacy.without_example(notice) for notice in self.notices]
        page = replace(self, notices=notices, sections=sections, facts={**self.facts, "Settings": settings})
        page = privacy.map_texts(hide, page)
        if pattern := settings.get("subject_pattern"):  # its slashes are no path's
            page.facts["Settings"]["subject_pattern"] = pattern
        return page


def _for_pictures(section: Section, hide: Callable[[str], str]) -> Section:
    """Keep a section's texts and galleries."""
    parts: list[str | Gallery] = [hide(part) for part in section.parts if isinstance(part, str)]
    for gallery in section.galleries:
        captions = privacy.without_shared_folder([entry[0] for entry in gallery.entries])
        entries = [(text, *entry[1:]) for text, entry in zip(captions, gallery.entries, strict=True)]
        parts.append(Gallery(gallery.title, entries))
    return Section(section.title, parts)


def record_facts(record: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Pick the settings, timings, versions and hardware from a folder's record, for the end of its page."""
    machine = record.get("backends", {}) | record.get("hardware", {})
    titles = {"Settings": "settings", "Seconds per stage": "timings", "Versions": "versions"}
    return {title: record.get(key, {}) for title, key in titles.items()} | {"Back ends and hardware": machine}
