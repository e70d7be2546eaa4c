"""Tables and lists on standard output."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from earsweep.reporting.tables import format_cell, heading
from earsweep.store.rows import Skipped

MAX_LISTED = 20
MAX_DRAWN = 500  # lines of a table; rich takes a second for every 2,500


def _print_plain(header: Sequence[str], lines: list[list[str]]) -> None:
    lines = [[name.lstrip(">") for name in header], *lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = [">" if name.startswith(">") else "<" for name in header]
    layout = "   ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    print(*(layout.format(*line).rstrip() for line in lines), sep="\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A heading that starts with > aligns its column right; empty headings are not shown."""
    lines = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    if len(lines) > MAX_DRAWN:
        return _print_plain(header, lines)
    has_header = any(name.lstrip(">") for name in header)
    table = Table(box=box.SIMPLE_HEAD if has_header else None, show_header=has_header, show_edge=False)
    for name in header:
        justify: Any = "right" if name.startswith(">") else "left"
        table.add_column(name.lstrip(">"), justify=justify, overflow="fold")
    for line in lines:
        table.add_row(*line)
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 240  # a pipe wants whole lines
    console.print(table)


def print_list(title: str, lines: Sequence[str]) -> None:
    if lines:
        print(f"\n{title}:", *lines[:MAX_LISTED], sep="\n  ")
    if len(lines) > MAX_LISTED:
        print(f"  and {len(lines) - MAX_LISTED:,} more; --json lists all")


def print_skipped(skipped: Sequence[Skipped]) -> None:
    print_list("Skipped", [f"{path}: {reason}" for path, reason in skipped])


def print_lines(lines: Sequence[Any], keys: Sequence[str]) -> None:
    """Print some fields of dataclasses, with numbers on the right."""
    header = [">" * (not isinstance(getattr(lines[0], key), str)) + heading(key) for key in keys]
    print()
    print_table(header, ([format_cell(key, getattr(line, key)) for key in keys] for line in lines))
