"""Lay a table out in LaTeX so that it fits one column of an IEEE paper, in 8 point Times.

Headings and long texts wrap. Columns that still do not fit continue in another `tabular` below, and so do
the lines of a long table, so that it can break between pages. It needs the booktabs package alone.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

WIDTH = 248.0  # points, of a column's 252
POINTS = 8
GAP = 6.0  # between two columns
TEXT_WIDTHS = (170, 130, 100, 75, 55)  # at which a text may wrap, if not everything fits
MAX_LINES = 24  # of one `tabular`
# Upper bounds of Times' widths. Measured in matplotlib's Times-like STIX font, a text is up to 5% too narrow.
_EMS = dict.fromkeys("fijlrt.,:;!'/()[]- ", 0.34) | dict.fromkeys("0123456789abcdeghknopqsuvxyz_$#*", 0.5)
_EMS |= dict.fromkeys("ABCDEFGHIJKLNOPQRSTUVXYZw", 0.73) | {"m": 0.78, "%": 0.84}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " ", "\r": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"\N{PLUS-MINUS SIGN}": r"$\pm$"}
)


def _width(text: str) -> float:
    """Estimate a text's width in points, never too low."""
    return POINTS * sum(_EMS.get(character, 1) for character in text)


def _cell(text: str, width: float, is_numeric: bool, place: str = "t") -> str:
    if _width(text) <= width:
        return text.translate(_LATEX)
    pieces = re.findall(r"[^\s._/:+]{1,10}[._/:+]?\s*|.", text, re.DOTALL)  # a path has no spaces to break at
    side = r"\raggedleft" if is_numeric else r"\raggedright"
    broken = r"\allowbreak{}".join(piece.translate(_LATEX) for piece in pieces)
    broken = broken.replace(r" \allowbreak{}", " ")
    return rf"\parbox[{place}]{{{width:.1f}pt}}{{{side}\strut {broken}\strut}}"


def _layouts(lines: Sequence[Sequence[str]], numeric: Sequence[bool]) -> Iterator[list[float]]:
    """Yield the columns' widths with no wrapping, and then with more and more."""
    columns = list(zip(*lines, strict=True))
    if sum(whole := [max(map(_width, column)) for column in columns]) + GAP * len(columns) <= WIDTH:
        yield whole
    widths = [max(map(_width, [*head.split(), *cells])) for head, *cells in columns]
    for limit in TEXT_WIDTHS:
        yield [min(width, WIDTH / 4 if kind else limit) for width, kind in zip(widths, numeric, strict=True)]


def _column_groups(widths: Sequence[float], labels: int, is_bound: Sequence[bool]) -> Iterator[list[int]]:
    """Divide the columns into groups that fit. Each repeats the first `labels`, as far as there is room."""
    starts = [column for column in range(len(widths)) if not column or not is_bound[column]]
    units = [list(range(*ends)) for ends in pairwise([*starts, len(widths)])]

    def fits(columns: list[int]) -> bool:
        return sum(widths[column] + GAP for column in columns) - GAP <= WIDTH

    while labels and not all(fits([*range(labels), *unit]) for unit in units[labels:]):
        labels -= 1
    group = list(range(labels))
    for unit in units[labels:]:
        if group and not fits(group + unit):
            yield group
            group = list(range(labels))
        group += unit
    yield group


def column_tables(
    lines: Sequence[Sequence[str]], numeric: Sequence[bool], labels: int, is_bound: Sequence[bool]
) -> str:
    """Return the LaTeX of a table whose first line holds the headings.

    A column that `is_bound`, such as an end of an interval, stays beside the one before it.
    """
    if len(lines) > 2:
        labels = labels or max(1, len(list(takewhile(lambda is_numeric: not is_numeric, numeric[:2]))))

    def faults(widths: list[float]) -> tuple[int, int]:
        groups = list(_column_groups(widths, labels, is_bound))
        unlabelled = sum(group[:labels] != groups[0][:labels] or len(group) < labels for group in groups)
        return unlabelled, len(groups)

    widths = min(_layouts(lines, numeric), key=faults)

    def tabular(body: Sequence[Sequence[str]], group: list[int]) -> str:
        def text(line: Sequence[str], place: str = "t") -> str:
            return " & ".join(_cell(line[k], widths[k], numeric[k], place) for k in group) + r" \\"

        layout = "".join("r" if numeric[column] else "l" for column in group)
        head = [rf"\begin{{tabular}}{{@{{}}{layout}@{{}}}}", r"\toprule", text(lines[0], "b"), r"\midrule"]
        return "\n".join([*head, *map(text, body), r"\bottomrule", r"\end{tabular}"])

    tables = [
        tabular(lines[start : start + MAX_LINES], group)
        for start in range(1, max(len(lines), 2), MAX_LINES)
        for group in _column_groups(widths, labels, is_bound)
    ]
    style = rf"\footnotesize\centering\setlength{{\tabcolsep}}{{{GAP / 2:g}pt}}"
    return f"{{{style}\n" + "\\par\\medskip\n".join(tables) + "\\par}\n"
