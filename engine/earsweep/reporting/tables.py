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
    **{f"fnir_at_fpir_1e_{power}": f"FNIR at an FPIR of 1e-{power}" for power in range(1, 4)},
    "non_mated": "Non-mated",
}
_CAPITALS = {"vit": "ViT"} | {
    word: word.upper() for word in ("eer", "auc", "cnn", "fmr", "fnmr", "fpir", "fnir")
}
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
    """Format a value for people to read. Its key says whether a float is a rate, shown in per cent."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        is_rate = key.startswith("rank") or {"eer", "fnmr", "fnir", "fpir"} & {*key.split("_")}
        return f"{value:.2%}" if is_rate else f"{value:.4f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    rows: Sequence[Mapping[str, Any]]
    keys: Sequence[str] = ()  # by default, those of the first row

    @property
    def columns(self) -> list[str]:
        """The keys to show, without those that no row has a value for."""
        keys = self.keys or self.rows[0]
        return [key for key in keys if any(row.get(key) is not None for row in self.rows)]

    @property
    def numeric(self) -> list[bool]:
        return [not any(isinstance(row.get(key), str) for row in self.rows) for key in self.columns]

    @property
    def lines(self) -> list[list[str]]:
        """The formatted cells of each line, starting with the headings."""
        columns = self.columns
        body = [[format_cell(key, row.get(key)) for key in columns] for row in self.rows]
        return [[heading(key) for key in columns], *body]

    def latex(self) -> str:
        """Return the table as a `tabular` for the booktabs package."""
        head, *body = (" & ".join(cell.translate(_LATEX) for cell in line) + r" \\" for line in self.lines)
        layout = "".join("r" if numeric else "l" for numeric in self.numeric)
        lines = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", ""])

    def save(self, folder: Path) -> None:
        columns = self.columns
        write_csv(folder / f"{self.name}.csv", columns, (map(row.get, columns) for row in self.rows))
        write_text(folder / f"{self.name}.tex", self.latex())
