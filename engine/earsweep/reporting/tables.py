"""One table, as a page shows it, as CSV and as LaTeX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earsweep.reporting.latex import column_tables
from earsweep.store.atomic import write_csv, write_text

_HEADINGS = {  # those that are not just the key's words
    "eer_low": "EER from",
    "eer_high": "EER to",
    "eer_rocch": "ROCCH-EER",
    "eer_in_sample": "EER in-sample",
    "eer_nested_single": "EER nested, one row",
    "p": "p",
    "p_holm": "p, Holm",
    "auc_low": "AUC from",
    "auc_high": "AUC to",
    "min_cllr": "minCllr",
    "d_prime": "d'",
    "rank1": "Rank-1",
    "rank5": "Rank-5",
    **{f"fnmr_at_1e_{power}": f"FNMR at 1e-{power}" for power in range(2, 7)},
    **{f"fnir_at_fpir_1e_{power}": f"FNIR at an FPIR of 1e-{power}" for power in range(1, 4)},
    "non_mated": "Non-mated",
    "images_per_second": "Images/s",
    "network_images_per_second": "Network alone",
    "plain_images_per_second": "Plain loop",
    "pairs_per_second": "Pairs/s",
    "peak_memory": "Memory (MB)",
    **{f"latency_ms_{share}": f"Latency {share} (ms)" for share in ("p50", "p99")},
    **{f"{work}_tflops": f"{work.capitalize()} TFLOP/s" for work in ("scoring", "product", "dense")},
}
_FORMATS = {"spread": ".1%", "noise": ".0%", "ratio": ".2f", "cosine": ".6f"}
_CAPITALS = {"vit": "ViT"} | {
    word: word.upper() for word in ("eer", "auc", "cnn", "fmr", "fnmr", "fpir", "fnir")
}


def heading(key: str) -> str:
    if not key.isidentifier():  # it is a heading already
        return key
    words = " ".join(_CAPITALS.get(word, word) for word in key.split("_"))
    return _HEADINGS.get(key, words[0].upper() + words[1:])


def format_number(value: float) -> str:
    """Format a speed or a time: whole from 100 up, and otherwise to three digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def format_cell(key: str, value: Any) -> str:
    """Format a value for people to read. Its key says whether a float is a rate, shown in per cent."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if key == "peak_memory" and value is not None:
        return format_number(value / 1e6)
    if isinstance(value, float):
        if key.endswith(("_per_second", "_tflops")) or key.startswith("latency_ms_"):
            return format_number(value)
        if key in _FORMATS:
            return format(value, _FORMATS[key])
        if key == "fmr":  # often far below one per cent
            return f"{value:.2%}" if value >= 0.01 or not value else f"{100 * value:.2g}%"
        rates = {"eer", "fnmr", "fnir", "fpir", "difference", "low", "high", "gini"}
        is_rate = key.startswith("rank") or (rates & {*key.split("_")} and not key.startswith("auc"))
        return f"{value:.2%}" if is_rate else f"{value:.4f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    rows: Sequence[Mapping[str, Any]]
    keys: Sequence[str] = ()  # by default, those of the first row
    labels: int = 0  # first columns that name a line; by default those that hold text, up to two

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

    def save(self, folder: Path) -> None:
        columns = self.columns
        write_csv(folder / f"{self.name}.csv", columns, (map(row.get, columns) for row in self.rows))
        is_bound = [key.rpartition("_")[2] in ("low", "high") for key in columns]
        latex = column_tables(self.lines, self.numeric, self.labels, is_bound)
        write_text(folder / f"{self.name}.tex", latex)
