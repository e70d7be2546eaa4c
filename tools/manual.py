"""MkDocs hooks that add the README and the changelog to the site, and write the command reference."""

import re
from collections.abc import Iterator
from inspect import cleandoc
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from typer.main import get_group

from earsweep.cli.app import app

ROOT = Path(__file__).parent.parent
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
MARKER = "<!-- commands -->"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages that lie outside docs/, with their links as seen from inside it."""
    for source, page in ROOT_PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        for old, new in ROOT_PAGES.items():
            text = text.replace(f"]({old}", f"]({new}")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Put the command reference in the place of its marker."""
    return markdown.replace(MARKER, "\n\n".join(command_reference())) if MARKER in markdown else markdown


def command_reference() -> Iterator[str]:
    """Yield blocks of Markdown with all that `--help` shows, in the same groups and order."""
    tasks = by_panel(list(get_group(app).commands.values()))
    for task, commands in tasks.items():
        yield f"- **{task}:** " + ", ".join(f"[{each.name}](#{each.name})" for each in commands)
    for task, commands in tasks.items():
        yield f"## {task}"
        for command in commands:
            description, example = cleandoc(command.help).split("Example: ")
            yield f"### {command.name}"
            yield as_markdown(description)
            yield f"```sh\n{example}\n```"
            shown = [parameter for parameter in command.params if not parameter.hidden]
            for topic, parameters in by_panel(shown).items():
                lines = (f"| {usage(each)} | {as_markdown(each.help or '')} |" for each in parameters)
                yield "\n".join([f"| {topic} | |", "|---|---|", *lines])


def by_panel(items: list[Any]) -> dict[str, list[Any]]:
    """Group commands or parameters by their heading in `--help`."""
    groups: dict[str, list[Any]] = {}
    for item in items:
        groups.setdefault(item.rich_help_panel or "Arguments", []).append(item)
    return groups


def usage(parameter: Any) -> str:
    """Return an argument, or a flag with its placeholder, as it is typed."""
    flags = parameter.opts if parameter.param_type_name == "option" else []
    return f"`{' '.join([*flags, parameter.metavar or '']).strip()}`"


def as_markdown(text: str) -> str:
    """Mark the flags in a help text as code."""
    return re.sub(r"`[^`]*`|(--[a-z][a-z-]*)", lambda found: f"`{found[1]}`" if found[1] else found[0], text)
