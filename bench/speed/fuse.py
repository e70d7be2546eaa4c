"""Time the whole `fuse` command against a scikit-learn loop over the same pairs of rows. Prints JSON.

The loop is timed on a sample. With --whole it runs in full, and the two winners are compared.
"""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path
from time import perf_counter

import numpy as np
from _timing import timed
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve

from earsweep.store.run import RunFolder

SAMPLE = 200


def plain_eer(scores: np.ndarray, genuine: np.ndarray) -> float:
    standard = (scores - scores.mean(0)) / scores.std(0).clip(1e-12)
    fused = LogisticRegression(class_weight="balanced").fit(standard, genuine).decision_function(standard)
    fmr, hits, _ = roc_curve(genuine, fused)
    return float(np.interp(0, fmr - (1 - hits), fmr))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2, type=Path)
    parser.add_argument("--whole", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        seconds, ours = timed("-m", "earsweep", "fuse", *args.runs, "--quick", "--out", scratch, "--json")
    runs = [RunFolder(path) for path in args.runs]
    pairs, genuine = list(product(*(run.all_rows() for run in runs))), runs[0].trials().genuine
    tried = range(len(pairs)) if args.whole else np.random.default_rng(0).permutation(len(pairs))[:SAMPLE]
    start = perf_counter()
    eers = [
        plain_eer(np.stack([kept.trial_scores for _, kept in pairs[i]], 1).astype(float), genuine)
        for i in tried
    ]
    loop = (perf_counter() - start) / len(tried) * len(pairs)

    summary = {
        "combinations": len(pairs),
        "trials": len(genuine),
        "loop": loop,
        "fuse": seconds,
        "stages": ours["timings"],
    }
    summary |= {"speed_up": loop / seconds, "winner": [ours["top"][0]["layers"], ours["eer_in_sample"]]}
    if args.whole:
        summary["loop_winner"] = ["+".join(row.label for row, _ in pairs[np.argmin(eers)]), min(eers)]
    print(json.dumps(summary, indent=1))
    sys.exit(loop < 10 * seconds or (args.whole and abs(min(eers) - ours["eer_in_sample"]) > 0.001))


if __name__ == "__main__":
    main()
