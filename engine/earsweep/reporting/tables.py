"""One table, as a page shows it, as CSV and as LaTeX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earsweep.store.atomic import write_csv, write_text

_HEADINGS = {
    "eer": "EER",
    "eer_low": "EER from",
    "eer_high": "EER to",
    "eer_rocch": "ROCCH-EER",
    "eer_in_sample": "EER in-sample",
    "eer_nested": "EER nested",
    "auc": "AUC",
    "auc_low": "AUC from",
    "auc_high": "AUC to",
    "cllr": "Cllr",
    "min_cllr": "minCllr",
    "d_prime": "d'",
    "rank1": "Rank-1",
    "rank5": "Rank-5",
    **{f"fnmr_at_1e_{power}": f"FNMR at 1e-{power}" for power in range(2, 6)},
}
_CAPITALS = {"eer": "EER", "auc": "AUC", "cnn": "CNN", "vit": "ViT", "fmr": "FMR", "fnmr": "FNMR"}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " ", "\r": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"\N{PLUS-MINUS SIGN}": r"$\pm$"}
)


def heading(key: str) -> str:
    if not key.isidentifier():  # it is a heading already
        return key
    words = " ".join(_CAPITALS.get(word, word) for word in key.split("_"))
    return _HEADINGS.get(key, words[0].upper() + words[1:])


def format_cell(key: str, value: Any) -> str:
    """A cell as people read it. Its key says whether a fraction is a rate."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return (
            f"{value:.2%}"
            if key.startswith("rank") or {"eer", "fnmr"} & {*key.split("_")}
            else f"{value:.4f}"
        )
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    rows: Sequence[Mapping[str, Any]]
    keys: Sequence[str] = ()  # by default, those of the first row

    @property
    def columns(self) -> list[str]:
        """A column with nothing in it is left out."""
        return [
            key for key in self.keys or self.rows[0] if any(row.get(key) is not None for row in self.rows)
        ]

    @property
    def numeric(self) -> list[bool]:
        return [not any(isinstance(row.get(key), str) for row in self.rows) for key in self.columns]

    @property
    def lines(self) -> list[list[str]]:
        """The headings first."""
        columns = self.columns
        return [
            [*map(heading, columns)],
            *([format_cell(key, row.get(key)) for key in columns] for row in self.rows),
        ]

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        head, *body = (" & ".join(cell.translate(_LATEX) for cell in line) + r" \\" for line in self.lines)
        layout = "".join("r" if numeric else "l" for numeric in self.numeric)
        lines = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", ""])

    def save(self, folder: Path) -> None:
        columns = self.columns
        write_csv(folder / f"{self.name}.csv", columns, (map(row.get, columns) for row in self.rows))
        write_text(folder / f"{self.name}.tex", self.latex())
