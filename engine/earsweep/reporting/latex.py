"""Lay a table out in LaTeX so that it fits one column of an IEEE paper, in 8 point Times.

Headings and long texts wrap. Columns that still do not fit continue in another `tabular` below, and so do
the lines of a long table, so that it can break between pages. It needs the booktabs package alone.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

WIDTH = 248.0  # points, of a column's 252
POINTS = 8
GAP = 6.0  # between two columns
MAX_TEXT = 92.0  # the width at which a text wraps, if not everything fits
MAX_LINES = 24  # of one `tabular`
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
    return rf"\parbox[{place}]{{{width:.1f}pt}}{{{side}\strut {broken}\strut}}"


def _widths(lines: Sequence[Sequence[str]], numeric: Sequence[bool]) -> list[float]:
    """Give each column the width of its content, or less if only wrapping makes them all fit."""
    columns = list(zip(*lines, strict=True))
    widths = [max(map(_width, column)) for column in columns]
    if sum(widths) + GAP * (len(widths) - 1) <= WIDTH:
        return widths
    widths = [max(map(_width, [*head.split(), *cells])) for head, *cells in columns]
    limit = max(
        MAX_TEXT,
        (WIDTH - sum(w + GAP for w, n in zip(widths, numeric, strict=True) if n))
        / max(1, numeric.count(False))
        - GAP,
    )
    return [
        min(width, WIDTH / 3 if is_numeric else limit)
        for width, is_numeric in zip(widths, numeric, strict=True)
    ]


def _column_groups(widths: Sequence[float], labels: int) -> Iterator[list[int]]:
    """Divide the columns into groups that fit. Each repeats the first `labels`, as far as there is room."""
    while labels and sum(widths[:labels]) + GAP * labels + max(widths[labels:], default=0) > WIDTH:
        labels -= 1
    group = list(range(labels))
    for column in range(labels, len(widths)):
        if sum(widths[each] + GAP for each in group) + widths[column] > WIDTH:
            yield group
            group = list(range(labels))
        group.append(column)
    yield group


def column_tables(lines: Sequence[Sequence[str]], numeric: Sequence[bool], labels: int) -> str:
    """Return the LaTeX of a table whose first line holds the headings."""
    widths = _widths(lines, numeric)
    labels = labels or len(list(takewhile(lambda is_numeric: not is_numeric, numeric[:2])))
    tables = []
    for start in range(1, max(len(lines), 2), MAX_LINES):
        for group in _column_groups(widths, labels):

            def text(line: Sequence[str], place: str = "t", group: list[int] = group) -> str:
                return " & ".join(_cell(line[k], widths[k], numeric[k], place) for k in group) + r" \\"

            layout = "".join("r" if numeric[column] else "l" for column in group)
            head = [
                rf"\begin{{tabular}}{{@{{}}{layout}@{{}}}}",
                r"\toprule",
                text(lines[0], "b"),
                r"\midrule",
            ]
            tables.append(
                "\n".join(
                    [*head, *map(text, lines[start : start + MAX_LINES]), r"\bottomrule", r"\end{tabular}"]
                )
            )
    style = rf"\footnotesize\centering\setlength{{\tabcolsep}}{{{GAP / 2:g}pt}}"
    return f"{{{style}\n" + "\\par\\medskip\n".join(tables) + "\\par}\n"
