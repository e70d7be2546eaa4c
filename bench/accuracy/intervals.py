"""How often the 95% intervals cover the truth, over simulated sets. Prints JSON."""

import argparse
import json
import sys

import numpy as np

from earsweep.evaluation.intervals import Bootstrap, interval, with_intervals
from earsweep.evaluation.metrics import all_metrics
from earsweep.evaluation.rates import GAR_FMRS


def templates(random: np.random.Generator, people: int, images: int) -> np.ndarray:
    """[people, images, 16] unit vectors. People differ in how noisy their images are."""
    noise = random.lognormal(0, 0.35, (people, 1, 1)) * random.normal(size=(people, images, 16))
    values = random.normal(size=(people, 1, 16)) + noise
    return values / np.linalg.norm(values, axis=2, keepdims=True)


def simulated_set(random: np.random.Generator, people: int, images: int) -> tuple[np.ndarray, ...]:
    """The people, the class and the score of every pair."""
    values, pairs = templates(random, people, images).reshape(-1, 16), np.triu_indices(people * images, 1)
    owners = np.stack(pairs, 1) // images
    return owners, owners[:, 0] == owners[:, 1], (values @ values.T)[pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200, help="of each size")
    sets = parser.parse_args().sets
    random = np.random.default_rng(0)
    a, b = templates(random, 2_000_000, 2).transpose(1, 0, 2)
    truth, coverage = all_metrics((a * b).sum(1), [(a[1:] * b[:-1]).sum(1)])[1], {}
    for people, images in ((30, 8), (80, 4)):
        covered = dict.fromkeys(["eer", "auc", *GAR_FMRS], 0)
        for _ in range(sets):
            owners, genuine, scores = simulated_set(random, people, images)
            curve, metrics = all_metrics(scores[genuine], [scores[~genuine]])
            resampled = Bootstrap(owners, genuine)(scores)
            ends = with_intervals(curve.eer, curve.auc, resampled)
            for name in ("eer", "auc"):
                covered[name] += ends[f"{name}_low"] <= truth[name] <= ends[f"{name}_high"]
            for fmr in GAR_FMRS:
                name = f"fnmr_at_{fmr.replace('-', '_')}"
                low, high = interval(1 - metrics[name], resampled.gar[fmr])
                covered[fmr] += low <= 1 - truth[name] <= high
        coverage[f"{people} people x {images} images"] = {
            name: count / sets for name, count in covered.items()
        }
    print(json.dumps({"true_eer": truth["eer"], "coverage": coverage}))
    sys.exit(not all(0.9 <= found["eer"] <= 0.98 for found in coverage.values()))


if __name__ == "__main__":
    main()
