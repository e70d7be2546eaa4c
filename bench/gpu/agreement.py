"""How far the figures of one sweep lie from those of another, such as a GPU's from a CPU's. Prints JSON.

Rows that are flat in the first run are left out. Exits with 1 if any other row is beyond the limits.
"""

import argparse
import csv
import json
import sys
from pathlib import Path
from typing import Any

LIMITS = {"eer": 0.001, "rank1": 0.005}


def _rows(run: Path) -> dict[str, dict[str, str]]:
    with (run / "results.csv").open(encoding="utf-8", newline="") as file:
        return {f"{row['layer']}:{row['norm']}": row for row in csv.DictReader(file)}


def distance(reference: Path, other: Path) -> dict[str, Any]:
    expected, found = _rows(reference), _rows(other)
    if unknown := found.keys() - expected.keys():
        sys.exit(f"{reference} lacks rows of {other}, such as {min(unknown)}.")
    names = [name for name in found if expected[name]["flat"] == "False"]
    gaps = {
        key: {name: abs(float(found[name][key] or 0) - float(expected[name][key] or 0)) for name in names}
        for key in ("eer", "auc", "rank1")
    }
    return {
        "rows": len(names),
        "flat_rows": len(found) - len(names),
        "largest": {key: max(own.values()) for key, own in gaps.items()},
        "largest_at": {key: max(own, key=own.__getitem__) for key, own in gaps.items()},
        "beyond": [name for name in names if any(gaps[key][name] > most for key, most in LIMITS.items())],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("other", type=Path)
    found = distance(**vars(parser.parse_args()))
    print(json.dumps(found, indent=1))
    sys.exit(bool(found["beyond"]))


if __name__ == "__main__":
    main()
